"""What `make gpu-check` runs first: each kernel, then whole models, by value in bfloat16.

They run on the card, or on the simulated device where there is none. Compiling takes most of their time on a card, so
the kernels have Llama 3 8B's heads and the models take few tokens a step: both keep the variants few.
"""

import contextlib
import logging
from dataclasses import replace

import pytest
import torch

from attention_steps import assert_as_float64
from fp8_kernels.backends import create_backend
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.gemm.tiles import TABLE
from fp8_kernels.operands import FP8, PAGE, Attention, Norm, Quantizer, Router, ceil_div
from fp8_kernels.reference import Reference
from models import SMALL, TOKENS, assert_tight, dequantized, distance, runner_for, transformers_logits
from quantize import quantize
from recurrent_steps import CASES, NO_ROW, Run, check_step
from serve import LLM, SamplingParams
from serve.runtime import model_runner
from serve.runtime.batches import make_batch
from serve.runtime.sequence import Chunk
from simulated_cuda import CUDA, simulated_cuda

slow = pytest.mark.slow
ROUNDING = 2**-7  # of one result to bfloat16
TENSOR_CORES = 2e-3  # FP8 tensor cores sum 128 products in about 14 bits
WHOLE_MODEL = 0.015  # two layers in bfloat16, from float32; attention scores 5% too large go past it
STEP = 16  # tokens
SETTINGS = {"dtype": "bfloat16", "max_num_batched_tokens": STEP, "max_num_seqs": 2, "max_model_len": 32}


@pytest.fixture(autouse=True)
def ops():
    with contextlib.nullcontext() if torch.cuda.is_available() else simulated_cuda():
        yield create_backend("triton", CUDA, torch.bfloat16)


@pytest.fixture
def both(ops):
    return ops, Reference(CUDA, torch.bfloat16)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(CUDA, dtype)


def quantizer_for(ops, **options):
    """A card without FP8 arithmetic serves every checkpoint weight-only."""
    return Quantizer(**options) if ops.fp8_arithmetic else None


@slow
@pytest.mark.parametrize("rows", [*(most - 1 for most, _ in TABLE[:-1]), TABLE[-2][0] + 3])
@pytest.mark.parametrize("kind", ["fp8", "16-bit", "weight-only", "blocks", "experts"])
def test_each_gemm_tile(ops, both, kind, rows):
    """Sums of one sign, which FP8 tensor cores alone would get several percent wrong; long enough to be split."""
    experts, group, n, k = 4 if kind == "experts" else 1, 128 * (kind == "blocks"), 144, 2064
    scale = torch.rand(experts, n, ceil_div(k, group or k)) + 0.5
    scale = scale[:, torch.arange(n) // 128] if group else scale
    bias = torch.randn(experts, n) * 100 if kind == "experts" else None
    stored = torch.randn(experts, n, k).abs().to(torch.bfloat16 if kind == "16-bit" else FP8), scale, bias, group
    routing = both[1].route(randn(rows * 2, experts), Router(2, True)) if experts > 1 else None
    x = randn(rows * 2 if routing else rows, k).abs()
    quantizer = None if kind in ("16-bit", "weight-only") else quantizer_for(ops, group=group)
    actual, expected = (each.scaled_mm(each.quantize(x, quantizer), each.pack(*stored), routing) for each in both)
    assert_tight(actual, expected, ROUNDING)
    assert abs(float((actual.float() / expected.float()).mean()) - 1) < TENSOR_CORES  # rounding has no bias


@slow
@pytest.mark.parametrize("kind", ["dynamic", "static", "blocks"])
def test_norms_and_activations_quantize_as_the_reference_does(ops, both, kind):
    options = {"dynamic": {}, "static": {"scale": torch.tensor([0.005], device=CUDA)}, "blocks": {"group": 128}}
    quantizer, norm = quantizer_for(ops, **options[kind]), Norm(1 + randn(4096, dtype=torch.float32) / 5, None, 1e-5)
    residual, delta, hidden = randn(3, 4096), randn(3, 4096), randn(3, 2 * 14336)
    for actual, expected in (
        [each.add_norm(residual.clone(), delta, norm, quantizer) for each in both],
        [each.activate(hidden, "silu", True, quantizer) for each in both],
    ):
        if quantizer is None:
            assert_tight(actual.values, expected.values, ROUNDING)
        else:
            assert_tight(actual.scale, expected.scale * ops.fp8_gain)
            assert_same_codes(actual.values.float() * ops.fp8_gain, expected.values.float())


@slow
@pytest.mark.parametrize("grouped", [False, True])
def test_routers_choose_as_the_reference_does(both, grouped):
    bias, logits = randn(256, dtype=torch.float32) / 10, randn(3, 256, dtype=torch.float32)
    router = Router(8, True, "sigmoid", 2.5, bias, groups=8, top_groups=4) if grouped else Router(8, False)
    actual, expected = (ops.route(logits, router) for ops in both)
    assert torch.equal(actual.order, expected.order) and torch.equal(actual.starts, expected.starts)
    assert_tight(actual.weights, expected.weights)


def assert_same_codes(actual, expected):
    """A value that lands on a tie may round either way: rarely, and by one step."""
    assert (actual != expected).sum() <= 0.002 * expected.numel()
    assert ((actual - expected).abs() <= (expected.abs() / 7).clamp(min=2**-9)).all()


@slow
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8 cache, window, norms and interleaved pairs"])
def test_attention_in_prefill_mixed_and_decode_steps(ops, both, fp8):
    norm = Norm(1 + randn(128, dtype=torch.float32) / 5, None, 1e-5) if fp8 else None
    spec = Attention(32, 8, 128, 0.09, 130 * fp8, randn(160, 128, dtype=torch.float32).sin(), norm, norm, 0.02, 0.01)
    spec = replace(spec, interleaved=fp8)
    caches = [each.new_cache(20, spec, each.fp8 if fp8 else None) for each in both]
    for half in (*caches[0], *caches[1]):
        half.copy_(torch.full(half.shape, torch.nan))  # a slot that was never written must never count
    tables, lengths = torch.randperm(20).view(2, 10).tolist(), [0, 0]
    for runs in ([140, 1], [1, PAGE + 1], [1, 1]):
        chunks = [Chunk([0] * run, done, table, 0) for run, done, table in zip(runs, lengths, tables, strict=True)]
        lengths = [done + run for done, run in zip(lengths, runs, strict=True)]
        batch, qkv = make_batch(chunks, 0, CUDA)[0], randn(sum(runs), 48 * 128)
        copies = qkv, qkv.clone()
        for each, copy, cache in zip(both, copies, caches, strict=True):
            each.rope_and_cache(copy, spec, cache, batch)
        assert_tight(*(copy[:, :4096] for copy in copies), ROUNDING)
        for ours, theirs in zip(*caches, strict=True):
            actual, expected = ours.float() * (ops.fp8_gain if fp8 else 1), theirs.float()
            assert torch.equal(actual.isnan(), expected.isnan())
            pair = actual.nan_to_num(), expected.nan_to_num()
            assert_same_codes(*pair) if fp8 else assert_tight(*pair, ROUNDING)
            theirs.copy_(actual)
        results = (each.attention(qkv, spec, cache, batch) for each, cache in zip(both, caches, strict=True))
        assert_tight(*results, ROUNDING)


@slow
@pytest.mark.parametrize(
    ("spec", "cached"),
    [
        pytest.param(Attention(32, 1, 64, 0.05, value_dim=512), None, id="latent"),
        pytest.param(Attention(16, 1, 64, 0.05, value_dim=512), FP8, id="latent, fp8 cache"),
        pytest.param(Attention(32, 8, 128, 0.09, 200, chunked=True), torch.float16, id="chunks, float16 cache"),
        pytest.param(Attention(32, 8, 128, 0.09, 200), torch.float32, id="window, float32 cache"),
    ],
)
def test_attention_over_a_shared_pool_with_freed_blocks(ops, spec, cached):
    for runs in ([(1, 590), (1, 201)], [(1, 390), (5, 402)]):
        assert_as_float64(ops, spec, runs, cached, latent=spec.kv_heads == 1)


@slow
@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("real")])
def test_recurrent_ops_in_prefill_mixed_and_decode_steps(ops, name):
    state = torch.full((3, *CASES[name].state_shape), torch.nan)  # a new sequence must never read its row
    for runs in (
        [Run(2, 0, 18)],
        [Run(2, 18, 1), Run(0, 0, 2), Run(NO_ROW, 0, 0)],
        [Run(0, 2, 1), Run(2, 19, 1, state_row=-1)],
    ):
        state = check_step(ops, CASES[name], runs, state, padding=1, gap=16)


def on_the_card(source, folder, recipe, **options):
    """The checkpoint, and transformers' logits in float32 on its dequantized weights."""
    dialect = "fp8" if recipe == "block" else None  # so that a tiny model keeps its blocks
    out = quantize(source, folder / "fp8", recipe, format=dialect, device="cuda", **options)
    return out, transformers_logits(dequantized(out, folder / "plain"), TOKENS[:STEP])


def logits_of(folder, **settings):
    served = runner_for(folder, enforce_eager=True, **SETTINGS | settings)
    return served.run([Chunk(TOKENS[:STEP], 0, [0], STEP)]).cpu()


@pytest.fixture
def no_fallback(caplog):
    """A retired kernel or a dropped graph still gives the right answer, so only the log tells."""
    yield
    records = (record for record in caplog.get_records("call") if record.levelno >= logging.WARNING)
    assert not [
        record.message for record in records if record.name in ("serve.runtime.graphs", "fp8_kernels.gpu.verify")
    ]


@pytest.mark.parametrize(("family", "recipe"), [("llama", "dynamic"), pytest.param("mixtral", "block", marks=slow)])
def test_whole_models(ops, tiny, tmp_path, no_fallback, family, recipe):
    # Each token takes every expert: otherwise rounding could flip a choice, and right kernels would fail.
    experts = {"num_local_experts": 4, "num_experts_per_tok": 4} if family == "mixtral" else {}
    out, exact = on_the_card(tiny(family, **experts), tmp_path, recipe)
    assert_tight(logits_of(out, weight_only=True), exact, WHOLE_MODEL)
    apart = distance(logits_of(out), exact)
    assert WHOLE_MODEL < apart < 0.2 if ops.fp8_arithmetic else apart < WHOLE_MODEL


def test_a_slightly_wrong_kernel_would_fail_that_bound(tiny, tmp_path, monkeypatch):
    def wrong(ops, qkv, spec, *rest):
        return attention(ops, qkv, replace(spec, scale=spec.scale * 1.05), *rest)

    attention = TritonBackend.attention
    monkeypatch.setattr(TritonBackend, "attention", wrong)
    monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])
    out, exact = on_the_card(tiny(), tmp_path, "dynamic")
    assert WHOLE_MODEL < distance(logits_of(out, weight_only=True), exact) < 0.1


@slow
def test_generating_under_graphs(tiny, tmp_path, no_fallback):
    """The long prompt takes two steps, beside the other's decoding."""
    out, _ = on_the_card(tiny(), tmp_path, "dynamic")
    llm, prompts = LLM(out, weight_only=True, **SETTINGS), [TOKENS[:3], TOKENS[3:23]]
    params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, top_p=0.9, repetition_penalty=1.1, seed=0)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        (output,) = result.outputs
        logits = transformers_logits(tmp_path / "plain", prompt + output.token_ids[:-1])[-4:]
        exact = logits.log_softmax(1)[range(4), output.token_ids]
        errors = torch.tensor([each.logprob for each in output.logprobs]) - exact
        assert errors.abs().max() <= WHOLE_MODEL * logits.abs().max()


@slow
def test_calibrating_on_the_card_then_replaying_mixed_and_decode_steps(tiny, tmp_path, monkeypatch, no_fallback):
    def two_steps(a, b):
        """The last logits of each sequence, from a mixed step and then a decode step."""
        served.run([Chunk(a[:7], 0, [0], 1)])
        mixed = served.run([Chunk(a[7:8], 7, [0], 1), Chunk(b[:8], 0, [1], 1)]).cpu()
        decoded = served.run([Chunk(a[8:9], 8, [0], 1), Chunk(b[8:9], 8, [1], 1)]).cpu()
        return torch.stack([mixed, decoded], dim=1)

    out, _ = on_the_card(tiny(), tmp_path, "static", kv_cache=True, **SMALL)
    served, sequences = runner_for(out, **SETTINGS), (TOKENS[:9], TOKENS[9:18])
    assert served.caches.paged[0].keys.itemsize == 1
    two_steps(TOKENS[18:], TOKENS[27:])  # each graph is compared with an eager step when first used
    monkeypatch.setattr(served.model, "forward", None)  # from now on, only a replay can answer
    exact = torch.stack([transformers_logits(tmp_path / "plain", tokens)[7:] for tokens in sequences])
    assert WHOLE_MODEL < distance(two_steps(*sequences), exact) < 0.2
