"""The trace: what it swaps, what it must leave alone, and that its program gives transformers' values."""

import operator
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral

from benchmarks.random_model import llama, save_random_model
from census import weights_in_transformers
from census_serving import assert_rows_close, plain_logits, stepped_logits, torch_ops_in_a_layer
from models import DEVICE, FAMILIES, TOKENS, assert_tight, runner_for, transformers_logits
from quantize import quantize
from serve import LLM
from serve.model.caches import spread
from serve.model.tracing import compiled
from serve.model.tracing.graph import is_torch, is_view, times
from serve.runtime.sequence import Chunk
from simulated_cuda import simulated_cuda


def calls_of(runner):
    """How often the program makes each of our calls. All that is left in torch counts as one kind."""
    nodes = (node for node in runner.model._forward.graph.nodes if node.op == "call_function" and not is_view(node))
    kinds = ("torch" if is_torch(node) else node.target.__name__ for node in nodes if node.target is not times)
    return Counter(kind for kind in kinds if kind != operator.getitem.__name__)


def traced(source, **settings):
    """On the reference backend, which has no kernels of its own for what stays in torch."""
    runner = runner_for(source, backend="reference", max_model_len=64, weight_only=True, **settings)
    assert runner.model.spec.traced, runner.model.spec.faults
    assert_rows_close(stepped_logits(runner), plain_logits(weights_in_transformers(source)))
    return runner


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt2", "gpt_bigcode"])
def test_a_dense_layer_is_four_gemms_two_norms_an_activation_and_attention(tiny, family):
    calls = calls_of(traced(tiny(family)))
    assert calls.pop("torch", 0) <= 2 and calls.pop("embed") <= 2  # once a step
    assert calls.pop("add_norm") + calls.pop("norm", 0) == 5
    assert calls == {"linear": 9, "attend": 2, "activate": 2}


@pytest.mark.parametrize("family", ["granite", "granitemoe"])
def test_a_constant_factor_after_a_gemm_goes_into_its_scales(tiny, family):
    graph = traced(tiny(family, residual_multiplier=0.25, logits_scaling=8.0)).model._forward.graph
    assert [node.kwargs["factor"] for node in graph.nodes if "factor" in node.kwargs] == [0.25] * 4 + [0.125]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss"])
def test_routers_are_found_by_value(census, kind):
    calls = calls_of(traced(census(kind)))
    assert calls["route"] == calls["combine"] > 0 and not calls["sort_pairs"]


@pytest.mark.parametrize(("kind", "interleaved", "normed"), [("gemma3_text", False, True), ("glm4", True, False)])
def test_the_cache_write_rotates_and_normalises(census, kind, interleaved, normed):
    runner = traced(census(kind))
    specs = [node.args[2].own for node in runner.model._forward.graph.nodes if node.target is compiled.Calls.attend]
    assert {(spec.interleaved, bool(spec.q_norm), spec.rotary is not None) for spec in specs} == {
        (interleaved, normed, True)
    }
    assert not calls_of(runner)["angles"]


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=900)) * self.up_proj(x))


def norm_of_magnitudes(self, x):
    return self.weight * x / (x.abs().mean(-1, keepdim=True) + self.variance_epsilon)


def rotated_backwards(x):
    low, high = x.chunk(2, dim=-1)
    return torch.cat([high, -low], dim=-1)


def squared_weights(stock, self, x):
    logits, weights, chosen = stock(self, x)
    return logits, weights * weights, chosen


@pytest.mark.parametrize(
    ("family", "owner", "name", "lookalike", "absent"),
    [
        ("llama", modeling_llama.LlamaMLP, "forward", clamped_mlp, "activate"),
        ("llama", modeling_llama.LlamaRMSNorm, "forward", norm_of_magnitudes, "add_norm"),
        ("llama", modeling_llama, "rotate_half", rotated_backwards, None),
        ("mixtral", modeling_mixtral.MixtralTopKRouter, "forward", squared_weights, "route"),
    ],
)
def test_what_only_looks_like_one_of_our_ops_is_left_in_torch(
    tiny, monkeypatch, family, owner, name, lookalike, absent
):
    """The clamp is far beyond any value that the start-up proof would meet."""
    source, stock = tiny(family), getattr(owner, name)
    planted = partial(lookalike, stock) if lookalike is squared_weights else lookalike
    monkeypatch.setattr(owner, name, lambda *args: planted(*args))
    calls = calls_of(traced(source))
    assert not calls[absent] if absent else calls["angles"] == 1


def test_a_residual_that_is_read_again_is_not_overwritten(tiny, monkeypatch):
    def reading_twice(self, hidden, **kwargs):
        mixed = self.self_attn(self.input_layernorm(hidden), **kwargs)[0]
        return self.mlp(self.post_attention_layernorm(hidden + mixed)) + hidden * 0.5 + mixed

    source = tiny()
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", reading_twice)
    traced(source)


def reads_a_value(self, x):
    return nn.functional.rms_norm(x, x.shape[-1:]) * (1 if x.abs().max() < 1e9 else 0)


def writes_through_a_view(self, x):
    x = x.clone()
    x.transpose(1, 2).mul_(0.5)
    return x


def counts_the_tokens(self, x):
    return x * 0.5 + x.new_zeros(x.shape[1] + 1)[0]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(reads_a_value, "on the host"), (writes_through_a_view, "through a view"), (counts_the_tokens, "no multiple")],
)
def test_a_forward_that_cannot_be_traced_runs_in_python(tiny, monkeypatch, forward, reason):
    source = tiny()
    monkeypatch.setattr(compiled.Norms, "__init__", lambda self, *_: setattr(self, "forwards", {}))
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", forward)
    runner = runner_for(source, max_model_len=64)
    assert not runner.model.spec.traced and reason in runner.model.spec.description
    assert_rows_close(stepped_logits(runner), plain_logits(weights_in_transformers(source)))


def test_a_wrong_swap_is_caught_by_the_proof(tiny, monkeypatch):
    monkeypatch.setattr("serve.model.tracing.swaps._activation", lambda *_: ("relu", True))
    runner = runner_for(tiny(), max_model_len=64)
    assert not runner.model.spec.traced and "from the plain forward's" in runner.model.spec.description
    assert_tight(runner.run([Chunk(TOKENS, 0, [0, 1, 2], 40)]), transformers_logits(tiny()))


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss", "falcon", "cohere", "llama4_text", "mamba2"])
def test_only_the_wanted_rows_go_on_after_the_last_attention(census, quantized, kind):
    runner = runner_for(quantized(census(kind)), weight_only=True, max_model_len=64)
    blocks = spread(range(3), runner.groups)
    everything = runner.run([Chunk(TOKENS, 0, blocks, 40)]).clone()
    assert_tight(runner.run([Chunk(TOKENS, 0, blocks, 3)]), everything[-3:])
    assert runner.run([Chunk(TOKENS, 0, blocks, 0)]).shape == (0, everything.shape[1])


@pytest.mark.parametrize(
    "kind", ["olmo2", "gemma3_text", "glm4_moe", "gpt_oss", "granitemoe", "deepseek_v3", "qwen3_5_text", "nemotron_h"]
)
def test_a_token_has_the_same_bits_in_a_prefill_and_in_a_replayed_batch(census, quantized, kind):
    runner = runner_for(quantized(census(kind)), backend="cpu", max_model_len=64)
    assert runner.model.spec.exact and torch_ops_in_a_layer(runner)[0] <= 1
    prefilled = runner.run([Chunk(TOKENS[:20], 0, spread([0, 1], runner.groups), 20)]).clone()
    for position in range(20):
        others = [Chunk([7 + row], 0, spread([4 + row], runner.groups), 1) for row in range(position % 4)]
        decoded = runner.run([*others, Chunk([TOKENS[position]], position, spread([2, 3], runner.groups), 1, row=5)])
        assert torch.equal(decoded[-1], prefilled[position])
    assert runner.graphs.buckets


def test_a_scale_that_starts_at_a_far_position_is_kept(census):
    """No short trial reaches it, so it must not be taken for part of the rotation."""
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "llama_4_scaling_beta": 5,
        "original_max_position_embeddings": 32,
    }
    config = llama(64, 128, 2, 4, 2, 512) | {"model_type": "ministral3", "head_dim": 16, "rope_parameters": rope}
    source = save_random_model(census("llama").parent / "ministral3-far", config | {"architectures": []})
    runner = runner_for(source, max_model_len=64)
    assert runner.model.spec.traced
    assert_tight(runner.run([Chunk(TOKENS, 0, [0, 1, 2], 40)]), transformers_logits(source), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_the_first_release_is_traced_replayed_and_exact(tiny, quantized, family):
    runner = runner_for(quantized(tiny(family)), backend="cpu", model_impl="native")
    assert runner.model.spec.exact and torch_ops_in_a_layer(runner)[0] == 0


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU")
@pytest.mark.parametrize(("kind", "layers", "launches"), [("llama", 32, 387), ("gemma3_text", 62, 872)])
def test_a_steps_launches_on_a_card_at_real_depth(tmp_path, monkeypatch, kind, layers, launches):
    """Llama 3 8B's, and Gemma 3 27B's."""
    config = llama(64, 128, layers, 4, 2, 256) | {"model_type": kind, "head_dim": 16}
    out = quantize(save_random_model(tmp_path / "source", config), tmp_path / "out", verify=False)
    with simulated_cuda() as gpu:
        gpu.compute = False
        graphs, begin = [], torch.cuda.CUDAGraph.capture_begin
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *args: (graphs.append(args[0]), begin(*args)))
        monkeypatch.setattr("serve.runtime.model_runner.check_kernels", lambda *_: [])
        LLM(out, max_num_seqs=1, max_num_batched_tokens=2, max_model_len=16)
        decode = graphs[-1].steps
        assert sum("empty" not in repr(getattr(function, "args", function)) for function, _ in decode) == launches


def test_a_clamp_on_queries_and_keys_is_kept(tmp_path):
    """OLMo's and DBRX's is 8, which neither ordinary random values nor the proof's few tokens need reach."""
    config = llama(64, 128, 2, 4, 2, 512) | {"model_type": "olmo", "clip_qkv": 8.0, "architectures": []}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
    with torch.no_grad():  # one token, which the proof does not use, has huge queries and keys
        table, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
        table[:, :2] = 0
        table[300, :2] = torch.tensor([1.0, -1.0])
        for projection in (attention.q_proj, attention.k_proj):
            projection.weight[:, 0] = 5 * torch.randn(len(projection.weight))
            projection.weight[:, 1] = -projection.weight[:, 0]
    source = save_random_model(tmp_path / "source", config)
    model.save_pretrained(source)
    tokens = [*TOKENS[:8], 300, *TOKENS[8:12], 300]
    runner = runner_for(source, max_model_len=64)
    assert runner.model.spec.traced
    expected = model(torch.tensor([tokens])).logits[0].detach()
    assert_tight(runner.run([Chunk(tokens, 0, [0], len(tokens))]), expected, 1e-4)
