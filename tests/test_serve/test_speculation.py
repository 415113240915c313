"""Guessing tokens changes nothing but the number of steps. The CPU backend shows that bit for bit."""

import math
import random
from dataclasses import replace

import pytest
from test_overlap import CRAMPED, GREEDY, PENALISED, endings, engine_of, run

from conftest import assert_one_line_error
from conftest import run as run_command
from fp8_format import Fp8KitError
from models import TOKENS
from serve import LLM, SamplingParams
from serve.api.metrics import Metrics
from serve.engine import readout, speculation
from serve.engine.speculation import Lookup, Speculator
from serve.settings import Settings, Speculation

NGRAM = {"method": "ngram"}
FEW = dict.fromkeys(range(40, 43), 30.0)  # a bias under which answers repeat themselves, but not always
REPEATING = replace(GREEDY, logit_bias={40: 100})


def load(folder, config, backend="cpu", **settings):
    return engine_of(LLM(folder, backend=backend, speculative_config=config, **settings))


@pytest.fixture
def reckless(monkeypatch):
    """Every guess is checked, however unlikely and whatever the batch."""
    monkeypatch.setattr(Speculator, "_least_chance", lambda *_: 0.0)
    monkeypatch.setattr(speculation, "_FIRST_GUESS_COST", 0.0)


def assert_some_right_and_some_wrong(engine, least=10):
    assert least <= engine.speculator.accepted <= engine.speculator.guessed - least


@pytest.mark.parametrize(
    "family", ["llama", *(pytest.param(each, marks=pytest.mark.slow) for each in ("mixtral", "gpt2"))]
)
def test_answers_are_identical_with_every_kind_of_request(tiny, quantized, reckless, family):
    out, rng, requests = quantized(tiny(family)), random.Random(0), []
    plain = load(out, None)
    for index in range(30):
        prompt = [*TOKENS[:5], 40, 41, 42, 40, *TOKENS[5:]][: rng.randint(1, 33)]
        params = replace(GREEDY, max_tokens=rng.randint(20, 40), prompt_logprobs=rng.choice([None, None, 1]))
        params = replace(params, temperature=index % 2, seed=index, top_p=0.9, logit_bias=FEW)
        params = replace(params, **PENALISED if index % 3 else {})
        ((whole, _),) = run(plain, [(prompt, params, 0, None)])
        ending = [
            {"stop": "".join(update[0] for update in whole[9:14])},
            {"stop_token_ids": [40, 41, 42], "min_tokens": 11},
            {"structured_outputs": {"regex": "(ab|abc){9}"}, "max_tokens": 40, "ignore_eos": False},
            {},
            {"max_tokens": index // 5 % 3},
        ]
        requests.append((prompt, replace(params, **ending[index % 5]), rng.randint(0, 40), None))
    expected = [run(plain, [request])[0] for request in requests]
    assert endings(expected) == ["stop", "stop", "stop", "length", "length"] * 6

    cramped = CRAMPED | {"kv_cache_memory_bytes": CRAMPED["kv_cache_memory_bytes"] * (2 if family == "gpt2" else 1)}
    for settings in ({}, cramped, {"enforce_eager": True}):
        engine = load(out, NGRAM, **settings)
        assert run(engine, requests) == expected
        assert run(engine, requests) == expected  # on the prefixes that the first run left
        assert_some_right_and_some_wrong(engine, 100)
        assert (engine.scheduler.preemptions > 0) == (settings is cramped)


def test_the_blocks_of_a_guessed_answer_can_be_reused(tiny, reckless):
    engine, params = load(tiny(), NGRAM), replace(GREEDY, logit_bias=FEW, temperature=1, seed=0, max_tokens=50)
    ((first, _),) = run(engine, [(TOKENS[:5], params, 0, None)])
    follow_up = [(TOKENS[:5] + [update[1] for update in first], GREEDY, 0, None)]
    assert run(engine, follow_up) == run(load(tiny(), None), follow_up)
    assert engine.scheduler.reused_tokens == 48
    assert_some_right_and_some_wrong(engine)


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "reference"},
        {"model_impl": "transformers"},
        {"tensor_parallel_size": 2},
        pytest.param({"backend": "triton", "dtype": "float32"}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_ways_to_run_a_model_guess_when_asked(tiny, reckless, settings):
    params = SamplingParams(logit_bias=FEW, seed=3, max_tokens=24, ignore_eos=True)
    requests = [(TOKENS[:length], params, 0, None) for length in (3, 14)]
    engine = load(tiny(), NGRAM, **settings)
    try:
        assert run(engine, requests) == run(load(tiny(), None), requests)
        assert_some_right_and_some_wrong(engine, 5)
    finally:
        engine.runner.close()


def test_longrope_changes_its_rotations_at_the_same_token(tiny):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    folder = tiny("phi3", original_max_position_embeddings=20, rope_parameters={"rope_type": "longrope"} | factors)
    engine = load(folder, NGRAM)
    for length in (9, 15, 20, 21):
        requests = [([40] * length, REPEATING, 0, None)]
        assert run(engine, requests) == run(load(folder, None), requests)
    assert engine.speculator.accepted > 80


@pytest.mark.parametrize("where", ["forward", "first draw", "later draw"])
def test_a_failure_while_guessing_leaves_no_trace(tiny, reckless, monkeypatch, caplog, where):
    params = replace(GREEDY, logit_bias=FEW, temperature=1, seed=1, **PENALISED)
    requests = [(TOKENS[:length], params, 0, None) for length in (3, 9)]
    engine, expected = load(tiny(), NGRAM), run(load(tiny(), None), requests)
    compute, logprobs, draws, failures = engine.runner.run, readout._logprobs, [], []

    def fail_if(condition):
        if condition:
            failures.append(where)
            raise RuntimeError("planted")

    def forward(chunks):
        logits, guessing = compute(chunks), any(chunk.logits > 1 for chunk in chunks)
        draws[:] = ["later draw", "first draw"] * guessing
        fail_if(guessing and where == "forward")
        return logits

    engine.runner.run = forward
    monkeypatch.setattr(
        readout, "_logprobs", lambda *given: fail_if(draws and draws.pop() == where) or logprobs(*given)
    )
    assert run(engine, requests) == expected
    assert 1 <= len(failures) == caplog.text.count("go on without: planted") <= len(requests)


def test_a_guess_that_is_not_finite_spoils_no_answer(tiny, reckless, monkeypatch, caplog):
    requests = [([40] * 9, REPEATING, 0, None)]
    engine, expected = load(tiny(), NGRAM, enforce_eager=True), run(load(tiny(), None), requests)
    embed = engine.runner.ops.embed
    monkeypatch.setattr(Lookup, "guess", lambda *_: 77)
    monkeypatch.setattr(
        engine.runner.ops, "embed", lambda *given: embed(*given).masked_fill_((given[0] == 77)[:, None], math.nan)
    )
    assert run(engine, requests) == expected and "go on without" in caplog.text


def test_a_right_guess_that_ends_the_answer_counts(tiny, reckless):
    engine = load(tiny(), NGRAM)
    ((answer, _),) = run(
        engine, [([40] * 9, replace(REPEATING, stop=engine.frontend.tokenizer.decode([40] * 5)), 0, None)]
    )
    assert len(answer) == 5 and engine.speculator.accepted == 4  # the first token came with the prompt


def test_guesses_follow_acceptance_and_the_batch_size(tiny):
    def guessed(params, streams):
        engine = load(tiny(), "auto")
        run(engine, [([40] * 20, replace(params, seed=seed, max_tokens=100), 0, None) for seed in range(streams)])
        return engine.speculator.guessed / streams, engine.speculator.accepted / streams, engine.speculator.drafts

    tokens, accepted, steps = guessed(REPEATING, 1)
    assert tokens == accepted > 75 and steps < 20
    assert guessed(replace(GREEDY, temperature=1, logit_bias=dict.fromkeys(range(40, 60), 100)), 1)[0] < 25
    assert guessed(REPEATING, 32)[0] == 0


def test_a_step_with_guesses_is_replayed_and_counted(tiny, monkeypatch):
    engine, requests = load(tiny(), NGRAM | {"num_speculative_tokens": 3}), [([40], REPEATING, 0, None)]
    expected = run(engine, requests)
    monkeypatch.setattr(engine.runner.model, "forward", None)
    assert run(engine, requests) == expected
    read = Metrics(engine).registry.get_sample_value
    drafts, guessed, accepted = (
        read(f"fp8kit_spec_decode_num_{name}_total") for name in ("drafts", "draft_tokens", "accepted_tokens")
    )
    assert 2 * drafts < accepted == guessed <= 3 * drafts and accepted + drafts <= 2 * 30


def test_the_longest_and_then_the_latest_match_is_followed():
    def guess(tokens, **settings):
        lookup = Lookup(Speculation(**settings))
        lookup.read(tokens)
        return [lookup.guess(tokens, depth) for depth in range(4)] if lookup.chance(0) else None

    assert guess([1, 2, 3, 9, 2, 4, 1, 2]) == [3, 9, 2, 4]
    assert guess([1, 2, 3, 9, 2, 4, 1, 2], prompt_lookup_max=1) == [4, 1, 2, 4]
    assert guess([1, 2, 3, 9, 2, 4, 1, 2], prompt_lookup_min=3) is None
    assert guess([0xD800, 2_000_000, 0xD800]) == [2_000_000, 0xD800] * 2
    assert guess([1, 2, 3]) is guess([1]) is None


def test_it_is_the_default_only_where_no_bit_can_change(tiny):
    assert load(tiny(), "auto").speculator and not load(tiny(), "null").speculator
    assert "speculation" in load(tiny(), "auto").description
    assert not load(tiny(), "auto", "reference").speculator
    assert not load(tiny(), "auto", model_impl="transformers").speculator


def test_a_model_with_a_state_goes_without(census, caplog):
    assert load(census("lfm2"), NGRAM).speculator is None and "speculation is off" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("off", "not JSON.*give null"),
        ({"num_speculative_tokens": 3}, '"method": "ngram"$'),
        ("[]", '"method": "ngram"'),
        ({"method": "eagle"}, "no draft models"),
        ({"model": "draft"}, "no draft models"),
        (NGRAM | {"tokens": 3}, "no key 'tokens'"),
        (NGRAM | {"num_speculative_tokens": 0}, "from 1 to 64"),
        (NGRAM | {"prompt_lookup_max": True}, "from 1 to 64"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 2}, "cannot be above"),
    ],
)
def test_a_bad_config_is_refused(config, cause):
    with pytest.raises(Fp8KitError, match=cause):
        Settings(model="out", speculative_config=config)


def test_the_flag_takes_vllms_json(tiny):
    given = '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 8}'
    assert Settings(model="out", speculative_config=given).speculation() == Speculation(5, 8, 8)
    assert Settings(model="out", speculative_config={"model": "ngram"}).speculation() == Speculation()
    assert_one_line_error(run_command("serve", "--model", tiny(), "--speculative-config", "{}"), "ngram")
