"""Recurrent, latent and windowed layers in the model: what they cache, how they split, and what a step launches."""

from dataclasses import replace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from benchmarks.random_model import llama, save_random_model
from census import weights_in_transformers
from census_serving import assert_rows_close, plain_logits, proved_runner, stepped_logits
from fp8_kernels.costs import GPU_COSTS
from fp8_kernels.operands import PAGE, Attention
from models import DEVICE, runner_for
from quantize import quantize
from serve import LLM
from serve.model.caches import CacheSpec, grouped
from serve.model.calls import Calls
from serve.model.groups import CacheGroup
from simulated_cuda import simulated_cuda


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def test_a_block_is_as_large_as_the_full_layers_need_and_local_ones_share_that_size():
    """Gemma 4 31B's layers."""
    local, full = Attention(32, 16, 256, 1.0, window=1024), Attention(32, 4, 512, 1.0)
    spec = CacheSpec(tuple(grouped(([local] * 5 + [full]) * 10, 32768)))
    assert sorted(spec.groups) == [CacheGroup()] + [CacheGroup(1024)] * 10
    assert all(spec.groups[layer.group].window == layer.window for layer in spec.attentions)
    assert CacheSpec(tuple(grouped([local, full], 1024))).groups == [CacheGroup()]  # no sequence passes the window


def test_latent_attention_caches_the_latent_alone(census, quantized):
    runner = proved_runner(quantized(census("deepseek_v3")), backend="reference")
    assert {(cache.keys.shape[1:], cache.values.shape[1:]) for cache in runner.caches.paged} == {
        ((1, PAGE, 16), (1, PAGE, 32))
    }
    layers = [node.args[2] for node in runner.model._forward.graph.nodes if node.target is Calls.attend]
    assert all(layer.own.rotary is not None for layer in layers)


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_llama_4_is_packed_and_right_past_its_chunks_and_temperature_steps(census, quantized, impl):
    """Both are 8 tokens long here, and the sequences up to 40."""
    spec = proved_runner(quantized(census("llama4_text", attn_scale=2.0)), model_impl=impl).model.spec
    assert spec.packed and sorted(spec.caches.groups) == [CacheGroup(), CacheGroup(8, chunked=True)]


def test_a_mixer_that_looks_along_the_tokens_in_its_own_way_runs_per_sequence(census, monkeypatch):
    stock = modeling_qwen3_5.causal_conv1d_fn
    mixer = modeling_qwen3_5.Qwen3_5GatedDeltaNet.forward

    def bypassing(*args, **kwargs):
        with monkeypatch.context() as patch:
            patch.setattr(modeling_qwen3_5, "causal_conv1d_fn", getattr(stock, "_theirs", stock))
            return mixer(*args, **kwargs)

    source = census("qwen3_5_text", rms_norm_eps=2e-6)  # a config that no other test has had watched
    monkeypatch.setattr(modeling_qwen3_5.Qwen3_5GatedDeltaNet, "forward", bypassing)
    runner = runner_for(source, max_model_len=64)
    assert not runner.model.spec.packed and "from the plain forward's" in runner.model.spec.description
    assert_rows_close(stepped_logits(runner), plain_logits(weights_in_transformers(source)))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen3_5_moe_text", {"num_key_value_heads": 1}),
        *(slow(kind, {}) for kind in ("gpt_oss", "llama4_text", "minimax_m2", "deepseek_v3", "nemotron_h", "jamba")),
    ],
)
def test_two_ranks_match_transformers_and_each_caches_its_own_heads(census, quantized, kind, overrides):
    out = quantized(census(kind, **overrides))
    whole = runner_for(out, max_model_len=64).model.spec
    half = proved_runner(out, tensor_parallel_size=2, backend="cpu").model.spec
    assert half.traced
    for own, layer in zip(half.caches.attentions, whole.caches.attentions, strict=True):
        assert (own.heads, own.kv_heads) == (layer.heads // 2, max(layer.kv_heads // 2, 1))
    recurrences = [(own, shape) for own, shape in zip(half.caches.states, whole.caches.states, strict=True) if own[2:]]
    assert all(2 * own[0] == shape[0] for own, shape in recurrences)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU")
def test_a_qwen3_5_step_is_one_graph_of_the_same_launches_for_1_and_32_sequences(tmp_path, monkeypatch):
    """At the 40 layers of Qwen3.5 35B."""
    linear = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    config = llama(64, 128, 40, 4, 2, 256) | linear | experts | {"linear_num_value_heads": 4, "head_dim": 16}
    config |= {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 32, "architectures": []}
    out = quantize(save_random_model(tmp_path / "source", config), tmp_path / "out", verify=False)
    with simulated_cuda() as gpu:
        gpu.compute = False
        graphs, begin = [], torch.cuda.CUDAGraph.capture_begin
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda *args: (graphs.append(args[0]), begin(*args)))
        monkeypatch.setattr("serve.runtime.model_runner.check_kernels", lambda *_: [])
        monkeypatch.setattr("fp8_kernels.interface.GPU_COSTS", replace(GPU_COSTS, decode_sizes=(1, 32), mixed_sizes=()))
        runner = LLM(out, max_num_seqs=32, max_num_batched_tokens=32, max_model_len=16)._engine.runner
        assert [bucket.shape.sequences for bucket in runner.graphs.buckets] == [1, 32]
        launches = [sum("empty" not in repr(getattr(op, "args", op)) for op, _ in graph.steps) for graph in graphs]
    assert launches == [1383, 1383]
