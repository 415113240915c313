"""Drives a real engine through all that its caches go through, and compares its answers with transformers by value."""

import random
from dataclasses import replace

import torch

from census import weights_in_transformers
from serve import LLM, SamplingParams
from serve.model.groups import peak_blocks

SAMPLED = SamplingParams(seed=0, max_tokens=36, ignore_eos=True, logprobs=5)
LIMITS = {"max_model_len": 128, "max_num_batched_tokens": 24, "max_num_seqs": 3}
TOLERANCE = 1e-3  # of a log-probability. Another prefix's state or block moves one by tenths


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def exact_llm(out, overlap=False, **settings):
    llm = LLM(out, **{"weight_only": True, "dtype": "float32", "speculative_config": None} | LIMITS | settings)
    llm._engine.overlap = overlap
    return llm


@torch.no_grad()
def assert_answers_match(llm, model, prompts, params=SAMPLED):
    """Each token's likeliest rivals too. Returns each prompt with its answer."""
    texts = []
    for result in llm.generate(prompts, params):
        for output in result.outputs:
            tokens = result.prompt_token_ids + output.token_ids
            logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
            expected = logits[len(result.prompt_token_ids) - 1 : -1].float().log_softmax(dim=1)
            assert len(output.token_ids) == params.max_tokens
            for token, scored, row in zip(output.token_ids, output.logprobs, expected, strict=True):
                actual = {**scored.top, token: scored.logprob}
                assert (torch.tensor([*actual.values()]) - row[[*actual]]).abs().max() < TOLERANCE
            texts.append(tokens)
    return texts


def assert_engine_matches(out, overlap=False, **settings):
    """Interleaved, chunked, preempted, with rows reused, and from reused prefixes. Returns the mode."""
    llm, model = exact_llm(out, overlap, **settings), weights_in_transformers(out)
    engine = llm._engine
    scheduler, pool = engine.scheduler, engine.scheduler.cache.pool
    try:
        # Five sequences take turns in three rows, and in the least cache that the limits allow.
        roomy = pool.total
        pool.total = peak_blocks(
            engine.spec.caches.groups, engine.max_length, scheduler.max_tokens, scheduler.cache.page
        )
        assert_answers_match(llm, model, [text(length, length) for length in (3, 9, 14, 53, 37)])
        assert scheduler.preemptions
        pool.total = roomy

        # One second turn repeats the answer, and the other only the prompt but for its end.
        (first,) = assert_answers_match(llm, model, [text(60)])
        before = scheduler.reused_tokens
        turns = [first + text(7, 1), first[:57] + text(30, 2)]
        assert_answers_match(llm, model, turns, replace(SAMPLED, max_tokens=6))
        assert scheduler.reused_tokens - before >= (80 + 48 if engine.spec.packed else 0)
        assert not pool.used
    finally:
        engine.runner.close()
    return engine.spec.mode
