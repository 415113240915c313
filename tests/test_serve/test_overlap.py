"""Launching a step before the last has been read changes no output. The CPU backend shows that bit for bit."""

import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from models import TOKENS
from serve import LLM, SamplingParams
from serve.engine import readout

GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=2)
PENALISED = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.3}
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4  # layers, keys and values, tokens, heads, head_dim, float32
CRAMPED = {"kv_cache_memory_bytes": 8 * BLOCK_BYTES, "max_model_len": 80, "max_num_batched_tokens": 24}


def engine_of(llm):
    """With the frontend that makes its generations, which `run` needs."""
    llm._engine.frontend = llm._frontend
    return llm._engine


def load(folder, overlap, **settings):
    engine = engine_of(LLM(folder, backend="cpu", speculative_config=None, **settings))
    engine.overlap = overlap
    return engine


def run(engine, requests):
    """Requests are (prompt, params, the step of arrival, the tokens after which the client leaves)."""
    generations = [engine.frontend.generations(prompt, params)[0] for prompt, params, *_ in requests]
    seen, clock = defaultdict(list), 0
    while engine.busy or clock <= max(request[2] for request in requests):
        for generation, (_, _, arrives, leaves) in zip(generations, requests, strict=True):
            if arrives == clock:
                engine.add(generation)
            if leaves == len(seen[generation]):
                engine.abort(generation)
        for update in engine.step():
            seen[update.generation].append(update[1:])
        clock += 1
    assert engine.scheduler.cache.used == 0
    return [(seen[generation], generation.prompt_logprobs) for generation in generations]


def endings(results):
    return [updates[-1][3] or updates[-1][4] for updates, _ in results]


def test_stops_end_tokens_disconnects_and_preemptions_that_arrive_a_step_late(tiny, quantized):
    out, rng, requests = quantized(tiny()), random.Random(0), []
    plain = load(out, False)
    for index in range(40):
        prompt = TOKENS[rng.choice([0, 0, 7]) :][: rng.randint(1, 33)]
        params = replace(GREEDY, max_tokens=rng.randint(20, 40), prompt_logprobs=rng.choice([None, None, 1]))
        params = replace(params, temperature=index % 2, seed=index, top_p=0.9, **PENALISED if index % 3 else {})
        ((whole, _),) = run(plain, [(prompt, params, 0, None)])
        texts, tokens = ([update[column] for update in whole[2:-1]] for column in (0, 1))
        stop, leaves = "".join(texts)[-2:], rng.randint(1, 10) if index % 5 == 2 else None
        ending = [{"stop": stop}, {"stop_token_ids": [rng.choice(tokens)]}, {}, {}, {"max_tokens": index // 5 % 3}]
        requests.append((prompt, replace(params, **ending[index % 5]), rng.randint(0, 60), leaves))
    expected = [run(plain, [request])[0] for request in requests]
    assert endings(expected) == ["stop", "stop", None, "length", "length"] * 8

    engine, late = load(out, True, **CRAMPED), []
    preempt = engine.scheduler.preempt
    engine.scheduler.preempt = lambda generation: (late.append(generation.pending), preempt(generation))
    assert run(engine, requests) == expected
    assert sum(late) >= 3  # preempted while a token was on its way
    assert run(load(out, True), requests) == expected


def test_the_next_step_is_launched_before_the_last_is_detokenized(tiny):
    engine, order = load(tiny(), True), []
    (generation,) = engine.frontend.generations(TOKENS, replace(GREEDY, max_tokens=3))
    launch, push = engine.runner.run, generation.text.push
    engine.runner.run = lambda chunks: order.append("launch") or launch(chunks)
    generation.text.push = lambda *arguments: order.append("text") or push(*arguments)
    engine.add(generation)
    while engine.busy:
        engine.step()
    assert order == ["launch", "launch", "text", "launch", "text", "text"]  # and none beyond the limit


def test_longrope_changes_its_rotations_at_the_same_token(tiny):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    folder = tiny("phi3", original_max_position_embeddings=20, rope_parameters={"rope_type": "longrope"} | factors)
    requests = [(TOKENS[:length], GREEDY, 0, None) for length in (15, 20, 21)]
    engine = load(folder, True)
    assert run(engine, requests) == run(load(folder, False), requests)
    assert engine.scheduler.preemptions == 2


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("fault", ["exception", "nan"])
@pytest.mark.parametrize("start", [0, 5])
def test_a_failing_forward_pass_ends_only_its_own_request(tiny, overlap, fault, start):
    engine = load(tiny(), overlap)
    params = replace(GREEDY, temperature=1, seed=1, top_p=0.9, **PENALISED)
    requests, compute = [([7, 7, 7], params, 2, None), (TOKENS, params, 0, None)], engine.runner.run
    expected = run(engine, requests)

    def failing(chunks):
        logits, poisoned = compute(chunks), [len(chunk.blocks) == 1 and chunk.start >= start for chunk in chunks]
        if fault == "exception" and any(poisoned):
            raise RuntimeError("planted")
        return logits.masked_fill(torch.tensor(poisoned)[:, None], torch.nan)

    engine.runner.run = failing
    ((*before, failure), _), good = run(engine, requests)
    assert good == expected[1] and before == expected[0][0][: max(start - 2, 0)]
    assert ("planted" if fault == "exception" else "not finite") in failure[4]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_fails_after_its_draw_is_retried_without_a_trace(tiny, monkeypatch, overlap):
    engine, params = load(tiny(), overlap), replace(GREEDY, frequency_penalty=0.05, logit_bias={9: 3})
    requests = [(TOKENS[:length], params, 0, None) for length in (3, 9)]
    expected, logprobs = run(engine, requests), readout._logprobs
    monkeypatch.setattr(readout, "_logprobs", lambda rows, *rest: logprobs(rows, *rest) if len(rows) == 1 else 1 / 0)
    assert run(engine, requests) == expected


@pytest.mark.slow
def test_other_ranks_get_the_tokens_that_the_host_has_not_read(tiny):
    requests = [(TOKENS, GREEDY, 0, None), (TOKENS[:3], replace(GREEDY, max_tokens=9), 2, None)]
    engine = load(tiny(), False, tensor_parallel_size=2, max_num_batched_tokens=16)
    try:
        expected, engine.overlap = run(engine, requests), True
        assert run(engine, requests) == expected
    finally:
        engine.runner.close()
