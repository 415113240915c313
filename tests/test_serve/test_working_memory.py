"""What a per-sequence model's prefill costs on a CPU: memory beside its cache, and passes over the model."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from census_engine import text
from fp8_kernels import operands
from serve import LLM, SamplingParams
from serve.runtime import working_memory

ONE = SamplingParams(max_tokens=1)


def peak_bytes(action):
    """By the allocator's own events, so that what an op holds inside counts."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        action()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize(
    "kind",
    ["bloom", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("deepseek_v32", "deepseek_v4", "gpt_neo"))],
)
def test_a_long_prompt_stays_within_the_budget(census, monkeypatch, kind):
    monkeypatch.setattr(working_memory, "_LEAST_SCORE_BYTES", 0)  # as for a model with many more heads
    cache = 16 << 20
    llm = LLM(census(kind, max_position_embeddings=2048), backend="cpu", kv_cache_memory_bytes=cache)
    states, runner = llm._engine.runner.model.states, llm._engine.runner
    promised = cache // 4 + cache * 2000 // (runner.blocks * operands.PAGE)
    assert peak_bytes(lambda: llm.generate(text(2000), ONE)) <= promised
    states.narrowing = 1
    assert peak_bytes(lambda: llm.generate(text(2000), ONE)) > promised


@pytest.mark.parametrize("kind", ["xlstm", pytest.param("jamba", marks=pytest.mark.slow)])
def test_ten_times_the_tokens_take_ten_times_the_passes(census, monkeypatch, kind):
    monkeypatch.setattr(operands, "WIDEST_CONTEXT", 16)  # beyond which attention's pieces shrink
    llm = LLM(census(kind), backend="cpu", max_num_batched_tokens=25, enable_prefix_caching=False)
    monkeypatch.setattr(operands, "PIECE", 25)
    model, passes = llm._engine.runner.model, []
    forward = model.forward

    def counted(*args):
        logits = forward(*args)
        passes.append(len(model.states.runs) if model.states else 1)
        return logits

    model.forward = counted
    llm.generate(text(250), ONE)
    assert sum(passes) == 10
