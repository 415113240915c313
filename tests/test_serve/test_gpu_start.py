"""Start-up on the simulated device: forwards that cannot be captured, and memory at the longest context."""

import gc
from unittest.mock import Mock

import pytest
import torch

from fp8_kernels import operands
from fp8_kernels.backends import create_backend
from models import DEVICE, TOKENS, assert_tight, config_of, rewrite, runner_for, transformers_logits
from serve import LLM, SamplingParams
from serve.runtime import model_runner, working_memory
from serve.runtime.sequence import Chunk
from simulated_cuda import CUDA, simulated_cuda

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulated device needs a machine with no real one")
LIMITS = {"max_num_seqs": 1, "max_model_len": 16, "max_num_batched_tokens": 8}


@pytest.fixture(autouse=True)
def _no_start_up_check(monkeypatch):
    monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])  # slow when interpreted, and tested on its own


@pytest.fixture(params=["dynamic rope reads a position", "phimoe uploads"])
def source(request, tiny, census, tmp_path):
    """A model whose forward, as transformers has it, waits for the host."""
    if "phimoe" in request.param:
        return census("phimoe")
    rope = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
    return rewrite(tiny(), tmp_path, config=config_of(tiny()) | rope)


@pytest.mark.slow
def test_with_its_angles_in_a_table_such_a_forward_is_replayed(source, caplog):
    with simulated_cuda() as gpu:
        served = runner_for(source, **LIMITS)
        logits = served.run([Chunk(TOKENS[:8], 0, [0], 1)]).cpu()
    assert served.model.spec.traced, served.model.spec.description
    assert gpu.replays and not gpu.broken_captures and "GRAPHS ARE OFF" not in caplog.text
    assert_tight(logits, transformers_logits(source, TOKENS[:8])[-1:], 1e-4)


@pytest.mark.slow
def test_a_forward_that_waits_for_the_host_is_never_captured(source, caplog):
    with simulated_cuda() as gpu:
        served = runner_for(source, model_impl="transformers", **LIMITS)
        logits = served.run([Chunk(TOKENS[:8], 0, [0], 8)]).cpu()
    assert (gpu.broken_captures, gpu.replays, gpu.stream, gpu.sync_debug_mode) == (0, 0, "default", 0)
    assert "GRAPHS ARE OFF" in caplog.text
    assert_tight(logits, transformers_logits(source, TOKENS[:8]), 1e-4)


def test_a_wait_is_found_before_capture_and_any_other_failure_leaves_the_stream_as_it_was():
    with simulated_cuda() as gpu:
        ops, x = create_backend("triton", CUDA), torch.ones(2, device=CUDA)
        with pytest.raises(RuntimeError, match="synchronizing"):
            ops.capture(lambda: x * float(x[0]))
        assert not gpu.broken_captures
        with pytest.raises(RuntimeError, match="an upload is not permitted"):
            ops.capture(lambda: torch.ones(2).to(CUDA, non_blocking=True))
        assert (gpu.stream, gpu.sync_debug_mode) == ("default", 0)


def test_a_dropped_model_is_collected_before_the_next_is_sized_and_captured(tiny):
    def blocks():
        llm = LLM(folder, max_num_seqs=4, max_num_batched_tokens=4, model_impl="transformers", backend="reference")
        llm.cycle = llm
        return llm._engine.runner.blocks, gpu.allocated

    folder = tiny(num_hidden_layers=1)
    gc.disable()
    try:
        with simulated_cuda() as gpu:
            assert blocks() == blocks()
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bloom", "deepseek_v32", "llama"])
def test_the_longest_context_fits_the_memory_that_was_set_aside(census, monkeypatch, kind):
    """transformers' own attention, and the reference's. Pieces are scaled down, so that the test is short."""
    monkeypatch.setattr(working_memory, "_SLACK_BYTES", 0)
    monkeypatch.setattr(operands, "PIECE", 128)
    for module in (operands, working_memory):
        monkeypatch.setattr(module, "WIDEST_CONTEXT", 128)
    folder, memory = census(kind, max_position_embeddings=2048), 48 << 20
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": 128, "max_model_len": 2048, "backend": "reference"}
    budget, size = Mock(wraps=model_runner.gpu_budget), Mock(wraps=model_runner.size_cache)
    monkeypatch.setattr(model_runner, "gpu_budget", budget)
    monkeypatch.setattr(model_runner, "size_cache", size)
    with simulated_cuda(memory=memory) as gpu:
        llm = LLM(folder, dtype="float32", **settings)
        paged = sum(half.nbytes for cache in llm._engine.runner.caches.paged for half in cache)
        per_block, working = size.call_args.args[0].block_bytes, budget.call_args.args[2]
        promised = working + (per_block - paged // llm._engine.runner.blocks) * 2048 // operands.PAGE
        torch.cuda.reset_peak_memory_stats()
        before = gpu.allocated
        (result,) = llm.generate([[5] * 2046], SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 2
    assert promised / 4 < gpu.peak - before <= promised


@pytest.mark.parametrize("kind", ["bloom", "xlstm"])
def test_a_run_that_is_cut_into_pieces_gives_the_same_logits(census, monkeypatch, kind):
    """So transformers' own attention, or its scan, never sees a whole step."""
    served = runner_for(census(kind), backend="reference")
    chunks = [Chunk(TOKENS, 0, [0, 1, 2], len(TOKENS))]
    expected = served.run(chunks).clone()
    monkeypatch.setattr(operands, "PIECE", 16)
    served.model.states.narrowing = 1
    assert_tight(served.run(chunks), expected, 1e-4)
    assert [run.tokens.stop for run in served.model.states.runs] == [16, 32, 40]
