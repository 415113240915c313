"""Windows, latents and recurrent states through the real engine, by value against transformers."""

import itertools
from dataclasses import replace

import pytest
from transformers import CONFIG_MAPPING

from census import weights_in_transformers
from census_engine import SAMPLED, assert_answers_match, assert_engine_matches, exact_llm, text
from fp8_format import Fp8KitError
from fp8_kernels.operands import PAGE
from serve import LLM
from serve.engine import speculation
from serve.engine.cache.snapshots import Snapshots
from serve.runtime.cache_size import Footprint
from serve.settings import Settings

HYBRIDS = (
    "bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 mamba "
    "mamba2 nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next zamba zamba2"
)
# bailing_hybrid and kimi_linear have latents too.
LATENTS = "axk1 deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k25 longcat_flash minicpm3 youtu"
WINDOWED = "gemma3_text gpt_oss llama4_text mistral"
SHORT = replace(SAMPLED, max_tokens=6)


def kinds(names, quick):
    installed = [name for name in names.split() if name in CONFIG_MAPPING]
    return [pytest.param(name, marks=() if name in quick.split() else pytest.mark.slow) for name in installed]


@pytest.mark.parametrize(
    "kind", kinds(f"{HYBRIDS} {LATENTS} {WINDOWED}", "qwen3_5_text mamba2 deepseek_v3 gemma3_text")
)
def test_interleaved_chunked_preempted_and_from_a_reused_prefix(census, kind):
    assert assert_engine_matches(census(kind)) == "packed"


@pytest.mark.parametrize("kind", kinds("qwen3_5_text mamba2 llama4_text", "qwen3_5_text"))
def test_the_same_with_steps_launched_before_the_last_is_read(census, kind):
    assert_engine_matches(census(kind), overlap=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gemma3_text"])
def test_the_same_across_two_ranks(census, quantized, kind):
    assert_engine_matches(quantized(census(kind)), overlap=True, tensor_parallel_size=2, backend="cpu")


def test_the_same_one_sequence_at_a_time(census):
    assert assert_engine_matches(census("bloom")) == "per-sequence"


@pytest.mark.slow
def test_a_snapshot_that_is_not_restored_is_noticed(census, monkeypatch):
    monkeypatch.setattr(Snapshots, "restore", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_engine_matches(census("qwen3_5_text"))


@pytest.mark.parametrize("kind", kinds(WINDOWED, "llama4_text"))
def test_far_past_the_window_with_wrong_guesses_in_a_cache_too_small_for_the_prompt(census, monkeypatch, kind):
    monkeypatch.setattr(speculation.Speculator, "_least_chance", lambda *_: 0.0)
    monkeypatch.setattr(speculation, "_FIRST_GUESS_COST", 0.0)
    out, limits = census(kind), {"max_model_len": 256, "max_num_batched_tokens": 24}
    runner = exact_llm(out, **limits)._engine.runner
    footprint = Footprint.of(runner.model.spec, runner.ops, Settings(model="", **limits), runner.cache_dtype)
    least = footprint.sequence_bytes(256)
    with pytest.raises(Fp8KitError, match=f"256 tokens needs {least:,} bytes"):
        exact_llm(out, **limits, kv_cache_memory_bytes=least - 1)
    llm = exact_llm(out, **limits, kv_cache_memory_bytes=least, speculative_config={"method": "ngram"})
    engine, model = llm._engine, weights_in_transformers(out)
    assert engine.runner.blocks < 190 // PAGE * len(footprint.groups)

    repeating = replace(SAMPLED, max_tokens=50, temperature=2.0, logit_bias={40: 100.0, 41: 100.0})
    (first,) = assert_answers_match(llm, model, [text(190)], repeating)
    assert 5 < engine.speculator.accepted < engine.speculator.guessed - 5
    assert_answers_match(llm, model, [first + text(5)], SHORT)
    assert engine.scheduler.reused_tokens == 224


def test_a_hybrid_reuses_a_second_turn_and_a_system_prompt_but_not_in_another_scope(census):
    out = census("qwen3_5_text")
    llm, model = LLM(out, dtype="float32"), weights_in_transformers(out)
    scheduler = llm._engine.scheduler

    def reused(prompt):
        before = scheduler.reused_tokens
        assert_answers_match(llm, model, [prompt], SHORT)
        return scheduler.reused_tokens - before

    (first,) = assert_answers_match(llm, model, [text(160)], replace(SAMPLED, max_tokens=60))
    assert reused(first + text(8)) >= 0.9 * (len(first) + 8)
    assert [reused(text(100, 1) + text(60, question)) for question in range(2, 6)] == [0, 0, 96, 96]
    (stranger,) = llm._frontend.generations(first, SHORT)
    stranger.scope = b"another key"
    llm._engine.add(stranger)
    llm._engine.step()
    assert stranger.cached_tokens == 0


def plant_failure(engine, fails):
    """After the forward pass, so that states have moved and blocks have been written."""
    run = engine.runner.run

    def failing(chunks):
        logits = run(chunks)
        if fails(chunks):
            raise RuntimeError("planted")
        return logits

    engine.runner.run = failing


@pytest.mark.parametrize(
    ("kind", "overlap"),
    [("qwen3_5_text", True), *(pytest.param(kind, False, marks=pytest.mark.slow) for kind in ("mamba2", "bloom"))],
)
def test_failed_steps_spoil_no_state_block_or_snapshot(census, kind, overlap):
    out, steps = census(kind), itertools.count()
    llm, model = exact_llm(out, overlap), weights_in_transformers(out)
    plant_failure(llm._engine, lambda chunks: len(chunks) > 1 and next(steps) % 5 == 2)
    texts = assert_answers_match(llm, model, [text(70), text(70)[:50], text(20, 1)])
    assert llm._engine.scheduler.preemptions > 6
    assert_answers_match(llm, model, texts, SHORT)


def test_only_the_culprit_of_a_hybrids_failed_step_fails(census):
    llm = exact_llm(census("qwen3_5_text"))
    engine, prompts = llm._engine, [text(20), [*text(50, 1), 300], text(30, 2)]
    expected = [result.outputs[0].token_ids for result in llm.generate(prompts, SAMPLED)]
    plant_failure(
        engine, lambda chunks: any(chunk.start <= 50 and chunk.tokens[50 - chunk.start :] == [300] for chunk in chunks)
    )
    generations = [llm._frontend.generations(prompt, SAMPLED)[0] for prompt in prompts]
    for generation in generations:
        engine.add(generation)
    failed = []
    while engine.busy:
        failed += [update.generation for update in engine.step() if update.error]
    assert failed == [generations[1]] and not engine.scheduler.cache.used
    answers = [generation.tokens[len(generation.prompt) :] for generation in generations]
    assert answers == [expected[0], [], expected[2]]


def test_on_a_cpu_users_who_take_turns_keep_their_prefixes(tiny, monkeypatch):
    """The default cache holds few contexts, as a real model's does."""
    monkeypatch.setattr("serve.runtime.cache_size._CPU_DEFAULT_BYTES", 1 << 19)
    llm = LLM(tiny(), backend="cpu")
    for length in (200, 220):
        for user in range(3):
            llm.generate(text(length, user), SHORT)
    assert llm._engine.runner.blocks == 128 and llm._engine.scheduler.reused_tokens == 3 * 192
