"""transformers' forward on our kernels: the choice, the proof, states, dialects, the GPU's path and several ranks."""

import contextlib
import logging
from dataclasses import replace

import pytest
import torch

from bounds import checked_bounds
from census import weights_in_transformers
from census_serving import assert_served, plain_logits, stepped_logits
from foreign import DIALECTS, dialect
from fp8_format import Fp8KitError
from live import live_server
from models import DEVICE, SMALL, TOKENS, assert_tight, distance, runner_for, served_logits
from serve import LLM, SamplingParams
from serve.model.calls import Calls
from serve.model.forwards import packed, states
from simulated_cuda import simulated_cuda

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
PROMPTS = [TOKENS[:length] for length in (40, 3, 37, 17)]
THREE = [
    ("gemma3_text", "dynamic", "packed"),
    ("deepseek_v3", "block", "packed"),
    ("qwen3_5_moe_text", "dynamic", "packed"),
]


def ids(results):
    return [output.token_ids for result in results for output in result.outputs]


@torch.no_grad()
def greedy(out, prompt):
    model, tokens = weights_in_transformers(out), [*prompt]
    for _ in range(GREEDY.max_tokens):
        tokens.append(int(model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_the_start_up_line_says_how_a_model_runs_and_native_demands_a_replayed_trace(tiny, census, caplog):
    with caplog.at_level(logging.INFO), live_server(tiny()) as live:
        assert live.events(max_tokens=2)
    assert "with transformers' forward traced, packed" in caplog.text
    assert (
        runner_for(tiny(), model_impl="transformers").model.spec.description
        == "transformers' forward in Python, packed"
    )
    with pytest.raises(Fp8KitError, match=r"per-sequence.*drop --model-impl native"):
        LLM(census("bloom"), model_impl="native")


def test_a_context_in_which_requests_would_change_each_others_rotation_is_refused(tiny):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    source = tiny("phi3", rope_parameters=rope | {"partial_rotary_factor": 0.5}, original_max_position_embeddings=32)
    assert LLM(source, model_impl="transformers")._frontend.max_length == 32


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if "fp8 block" in name else pytest.mark.slow) for name in DIALECTS]
)
def test_every_dialect_gives_the_same_with_and_without_swaps(tiny, tmp_path, name):
    folder = dialect(tiny("mixtral", hidden_size=192), tmp_path, name)[0]
    exact = served_logits(folder, weight_only=True)
    assert_tight(served_logits(folder, weight_only=True, model_impl="transformers"), exact)
    native, generic = (distance(served_logits(folder, model_impl=each), exact) for each in ("native", "transformers"))
    assert generic == pytest.approx(native, rel=0.3, abs=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_16_bit_checkpoint_is_served_and_never_widened(census, backend):
    source = census("gemma2", dtype=torch.bfloat16)
    assert assert_served(source, backend=backend) == "packed"
    graph = runner_for(source, backend=backend).model._forward.graph
    assert {node.args[2].weight.data.dtype for node in graph.nodes if node.target is Calls.linear} == {torch.bfloat16}


def test_matrices_that_share_an_input_are_quantized_once_and_run_as_one(census, quantized, monkeypatch):
    runner, calls = runner_for(quantized(census("olmo2")), backend="reference"), []
    multiply = runner.ops.scaled_mm
    monkeypatch.setattr(
        runner.ops,
        "scaled_mm",
        lambda x, w, *a, **k: calls.append((w.rows, x.scale is not None)) or multiply(x, w, *a, **k),
    )
    stepped_logits(runner)
    assert calls[:9] == [(128, True), (64, True), (256, True), (64, True)] * 2 + [(512, False)]


def test_a_packed_model_reuses_prefixes_and_has_an_fp8_cache_with_its_scales(census, quantized):
    out = quantized(census("gemma4_text"), "static", kv_cache=True, **SMALL)
    llm = LLM(out, weight_only=True)
    first, runner = ids(llm.generate(PROMPTS, GREEDY)), llm._engine.runner
    assert ids(llm.generate(PROMPTS, GREEDY)) == first and llm._engine.scheduler.reused_tokens >= 80
    # Its last two layers read the keys of the first two, whose heads differ in size.
    assert [(cache.keys.itemsize, cache.keys.shape[-1]) for cache in runner.caches.paged] == [(1, 16), (1, 32)]
    assert all(0 < spec.k_scale < 0.1 for spec in runner.model.spec.caches.attentions)
    error = distance(stepped_logits(runner_for(out, weight_only=True)), plain_logits(weights_in_transformers(out)))
    assert 0.01 < error < 0.3


def test_a_planted_leak_between_sequences_is_caught_at_start_up(census, quantized, monkeypatch):
    """The recurrent mixers are left to run on the packed row, as they do with no error."""
    out = quantized(census("qwen3_5_text"))
    monkeypatch.setattr(packed, "recurring", lambda *_: contextlib.nullcontext())
    assert assert_served(out) == "per-sequence" and "since its logits are" in runner_for(out).model.spec.description
    monkeypatch.setattr(states.States, "begin", one_state_for_all(states.States.begin))
    with pytest.raises(Fp8KitError, match="'qwen3_5_text' cannot be served: its logits are"):
        runner_for(out)


def one_state_for_all(begin):
    def planted(self, batch):
        begin(self, batch)
        self.caches |= dict.fromkeys((0, 1), self.caches.get(0))

    return planted


@pytest.mark.parametrize(("kind", "mode"), [("qwen3_5_moe_text", "packed"), ("minimax", "per-sequence")])
def test_several_answers_each_have_their_own_state(census, quantized, kind, mode):
    out = quantized(census(kind))
    llm = LLM(out, weight_only=True, dtype="float32", max_num_batched_tokens=7)
    expected, model = [greedy(out, prompt) for prompt in PROMPTS], llm._engine.runner.model
    assert model.spec.mode == mode
    for _ in range(2):
        assert ids(llm.generate(PROMPTS, replace(GREEDY, n=2))) == [each for each in expected for _ in range(2)]
    assert bool(llm._engine.scheduler.reused_tokens) == model.spec.packed


def test_states_and_snapshots_count_against_the_cache_budget(census, quantized):
    out = quantized(census("qwen3_5_text"))
    state = runner_for(out).model.spec.state_bytes
    assert state > 4 * 16 * 16 * 4  # its recurrent state alone
    runner = runner_for(out, kv_cache_memory_bytes=13 * state, max_model_len=32)
    paged = sum(half.nbytes for cache in runner.caches.paged for half in cache)
    assert (runner.max_sequences, runner.snapshots) == (4, 2)
    assert runner.caches.rows.nbytes == 6 * state < paged <= 7 * state
    unshared = runner_for(out, kv_cache_memory_bytes=13 * state, max_model_len=32, enable_prefix_caching=False)
    assert (unshared.max_sequences, unshared.snapshots) == (6, 0)
    with pytest.raises(Fp8KitError, match="a sequence's state needs"):
        runner_for(out, kv_cache_memory_bytes=state)


def test_a_disconnect_frees_a_per_sequence_state(census, quantized):
    with live_server(quantized(census("bloom"))) as live:
        held = live.engine.runner.model.states
        body = {"prompt": "a", "stream": True, "ignore_eos": True, "max_tokens": 250, "n": 2}
        with live.http.stream("POST", "/v1/completions", json=body) as response:
            next(lines := response.iter_lines())
            assert lines and len(held.caches) == 2
        live.wait_until_idle()
        assert not held.caches and live.metric("generation_tokens_total") < 500


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "recipe", "mode"), [*THREE, ("gpt_oss", "dynamic", "packed")])
def test_on_the_triton_backend(census, quantized, kind, recipe, mode):
    with checked_bounds():
        assert assert_served(quantized(census(kind), recipe), backend="triton", enforce_eager=True) == mode


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU")
@pytest.mark.parametrize(("kind", "recipe", "mode"), THREE)
def test_on_the_simulated_device(census, quantized, kind, recipe, mode, caplog):
    out, limits = (
        quantized(census(kind), recipe),
        {"max_num_seqs": 2, "max_model_len": 32, "max_num_batched_tokens": 16},
    )
    prompts, params = [TOKENS[:13], [5]], replace(GREEDY, max_tokens=3)
    expected = [greedy(out, prompt)[:3] for prompt in prompts]
    with simulated_cuda() as gpu:
        llm = LLM(out, weight_only=True, dtype="float32", **limits)
        assert llm._engine.runner.model.spec.mode == mode and ids(llm.generate(prompts, params)) == expected
    assert bool(gpu.replays) == (mode == "packed") and "FAILED" not in caplog.text and "OFF" not in caplog.text


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_moe_text", "llama4_text"])
def test_16_bit_activations_pass_the_proof_in_the_same_mode(census, quantized, kind):
    exact, rounded = (
        runner_for(quantized(census(kind)), backend="reference", weight_only=True, dtype=each)
        for each in ("float32", "bfloat16")
    )
    assert rounded.model.spec.mode == exact.model.spec.mode
    assert 1e-3 < distance(stepped_logits(rounded), stepped_logits(exact)) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("deepseek_v3", "block"), *((kind, "dynamic") for kind in ("gemma3", "olmo2", "glm4_moe", "qwen3_5_moe"))],
)
def test_two_ranks_match_transformers(census, quantized, kind, recipe):
    assert assert_served(quantized(census(kind), recipe), tensor_parallel_size=2, backend="cpu") == "packed"


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("bloom", 2), ("gemma2", 4), ("gpt_oss", 2), ("llama4_text", 2)])
def test_a_model_needs_no_plan_to_be_split_and_may_have_fewer_kv_heads_than_ranks(census, quantized, kind, size):
    assert assert_served(quantized(census(kind)), tensor_parallel_size=size, backend="cpu")
