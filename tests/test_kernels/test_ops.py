"""Every op of a step against the reference: each CPU instruction set, and Triton as each kind of GPU.

Without a GPU, Triton is interpreted with every load and store checked against its tensors' bounds.
"""

import itertools
import random
from dataclasses import replace

import pytest
import torch

from bounds import checked_bounds
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.target import Target
from fp8_kernels.operands import ACTIVATIONS, FP8, PAGE, Attention, Norm, Quantizer, Router
from fp8_kernels.reference import Reference
from models import DEVICE, FP8_GEMM_TOLERANCE, assert_tight
from serve.runtime.batches import make_batch
from serve.runtime.sequence import Chunk

TRITON = ["triton", "triton-bfloat16"] + ["triton-sm_80", "triton-sm_89", "triton-gfx942"] * (DEVICE.type == "cpu")


class Pair:
    """A backend and the reference that computes in the same types."""

    def __init__(self, name):
        variant = name.partition("-")[2]
        self.dtype = torch.bfloat16 if variant == "bfloat16" else torch.float32
        target = Target(variant) if variant.startswith(("sm", "gfx")) else None
        self.ops = TritonBackend(DEVICE, self.dtype, target) if name.startswith("triton") else CpuBackend(name)
        self.reference = Reference(self.ops.device, self.dtype)
        self.both = (self.ops, self.reference)
        self.tolerance = 2e-5 if self.dtype == torch.float32 else 2**-7

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.ops.device, dtype or self.dtype)

    def norm(self, width, bias=False):
        return Norm(
            1 + 0.2 * self.randn(width, dtype=torch.float32),
            self.randn(width, dtype=torch.float32) if bias else None,
            1e-5,
        )

    def quantizers(self):
        static = Quantizer(scale=torch.tensor([0.005], device=self.ops.device))
        return [
            None,
            *[Quantizer(), static, Quantizer(128), Quantizer(16), Quantizer(limit=1.5)] * self.ops.fp8_arithmetic,
        ]

    def assert_same_activations(self, actual, expected):
        if expected.scale is None:
            return assert_tight(actual.values, expected.values, self.tolerance)
        assert_tight(actual.scale, expected.scale * self.ops.fp8_gain)
        self.assert_same_codes(actual.values, expected.values)

    def assert_same_codes(self, actual, expected):
        """A value that lands on a tie may round either way: rarely, and by one step."""
        actual, expected = actual.float() * self.ops.fp8_gain, expected.float()
        assert (actual != expected).sum() <= 1 + 0.002 * expected.numel()
        assert ((actual - expected).abs() <= (expected.abs() / 7).clamp(min=2**-9)).all()


@pytest.fixture(params=[*usable_isas(), *TRITON])
def pair(request):
    if request.param == "triton-gfx942":
        pytest.importorskip("triton", "3.7", reason="older interpreters have no e4m3fnuz")
    with checked_bounds():
        yield Pair(request.param)


@pytest.mark.parametrize("experts", [1, 5])
def test_scaled_mm_with_every_weight_type_on_ragged_shapes(pair, experts):
    rng = random.Random(experts)
    kinds = [(FP8, quantizer) for quantizer in pair.quantizers()] + [
        (each, None) for each in (torch.bfloat16, torch.float16, torch.float32)
    ]
    for (dtype, quantizer), rows in zip(kinds, itertools.cycle([1, 17, 0, 2, 40, 70, 300 // experts]), strict=False):
        n, k = rng.randint(1, 100), rng.randint(1, 150)
        group = quantizer.group if quantizer else rng.choice([0, 64])
        scale = torch.rand(experts, n, -(-k // group) if group else 1) + 0.1
        stored = (
            torch.randn(experts, n, k).bfloat16().to(dtype),
            scale,
            rng.choice([torch.randn(n), torch.randn(experts, n), None]),
            group,
        )
        logits = pair.randn(rows, experts)
        logits[:, 1:2] = -100  # an expert that gets no token
        routing = pair.reference.route(logits, Router(2, True)) if experts > 1 else None
        x = pair.randn(rows * rng.choice([1, 2] if routing else [1]), k)  # a row per token, or per pair
        actual, expected = (ops.scaled_mm(ops.quantize(x, quantizer), ops.pack(*stored), routing) for ops in pair.both)
        assert_tight(actual, expected, max(pair.tolerance, FP8_GEMM_TOLERANCE if quantizer else 0))


def test_scaled_mm_keeps_long_sums_of_one_sign(pair):
    """FP8 tensor cores alone would be several percent off here."""
    x, weight = pair.randn(16, 4096).abs(), torch.randn(1, 64, 4096).abs().to(FP8)
    quantizer = Quantizer() if pair.ops.fp8_arithmetic else None
    actual, expected = (
        ops.scaled_mm(ops.quantize(x, quantizer), ops.pack(weight, torch.ones(1, 64, 1)), dtype=torch.float32)
        for ops in pair.both
    )
    assert_tight(actual, expected, FP8_GEMM_TOLERANCE)


def test_add_norm(pair):
    for index, quantizer in enumerate(pair.quantizers() * 2):
        rows, width = [(3, 173), (1, 64), (0, 8), (2, 577), (2, 5)][index % 5]
        residual, delta, norm = (
            pair.randn(rows, width) + 0.5,
            pair.randn(rows, width) if index % 3 else None,
            pair.norm(width, index % 2),
        )
        residuals = residual, residual.clone()
        pair.assert_same_activations(
            *(ops.add_norm(each, delta, norm, quantizer) for ops, each in zip(pair.both, residuals, strict=True))
        )
        assert torch.equal(*residuals)


@pytest.mark.parametrize("function", ACTIVATIONS)
def test_activate(pair, function):
    for index, quantizer in enumerate([None, *pair.quantizers()]):
        x = pair.randn(2, 2 * [173, 16, 8200][index % 3]) * 3
        x[0, :2] = torch.tensor([-200.0, 100.0])
        pair.assert_same_activations(*(ops.activate(x, function, bool(index % 2), quantizer) for ops in pair.both))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_embed(pair, dtype):
    table, ids = (
        torch.randn(1, 70, 37).to(dtype),
        torch.tensor([10, 79, 9, 80, 43], dtype=torch.int32, device=pair.ops.device),
    )
    actual, expected = (ops.embed(ids, ops.pack(table, torch.ones(1, 70, 1)), 1.5, 10) for ops in pair.both)
    assert torch.equal(actual, expected) and not actual[2:4].any()


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalise"),
    [(5, 8, 2, True), (1, 3, 3, False), (0, 4, 2, True), (40, 33, 27, False)],
)
def test_routing(pair, tokens, experts, top_k, renormalise):
    logits = pair.randn(tokens, experts).mul(4).round()  # with ties
    actual, expected = (ops.route(logits, Router(top_k, renormalise)) for ops in pair.both)
    assert torch.equal(actual.order, expected.order) and torch.equal(actual.starts, expected.starts)
    assert_tight(actual.weights, expected.weights)
    rows = pair.randn(tokens * top_k, 45)
    assert_tight(*(ops.combine(rows, expected) for ops in pair.both), pair.tolerance)
    lost = pair.ops.route(logits * torch.nan, Router(top_k, renormalise))
    assert sorted(lost.order.tolist()) == list(range(tokens * top_k))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "value_dim", "rotated", "window", "normed", "fp8"),
    [
        (6, 2, 64, 0, 64, 0, False, False),
        (2, 2, 24, 0, 12, 9, True, False),
        (7, 1, 80, 0, 0, 0, False, True),
        (4, 2, 16, 0, 16, 70, True, True),
        pytest.param(2, 2, 24, 10, 24, 0, True, False, marks=pytest.mark.slow),
        pytest.param(2, 2, 16, 35, 16, 9, True, True, marks=pytest.mark.slow),
    ],
)
def test_rope_and_attention(pair, heads, kv_heads, head_dim, value_dim, rotated, window, normed, fp8):
    rotary = pair.randn(200, rotated, dtype=torch.float32).sin() if rotated else None
    norms = (pair.norm(head_dim), pair.norm(head_dim)) if normed else (None, None)
    spec = Attention(heads, kv_heads, head_dim, 0.2, window, rotary, *norms, k_scale=0.02, v_scale=0.01)
    spec = replace(spec, value_dim=value_dim)
    caches = [ops.new_cache(30, spec, fp8) for ops in pair.both]
    for half in (*caches[0], *caches[1]):
        half.copy_(torch.full(half.shape, torch.nan))  # a slot that was never written must never count
    tables, lengths = torch.randperm(30).view(3, 10).tolist(), [0, 0, 0]
    for runs in ([70, 1, 16], [3, 1, 5], [1, 1, 1]):  # prefill, a mixed step, decode
        chunks = [
            Chunk([0] * run, done, table[: -(-(done + run) // PAGE)], 0)
            for run, done, table in zip(runs, lengths, tables, strict=True)
        ]
        lengths = [done + run for done, run in zip(lengths, runs, strict=True)]
        batch, _ = make_batch(chunks, 0, pair.ops.device)
        qkv = pair.randn(sum(runs), sum(spec.qkv_widths))
        copies = qkv, qkv.clone()
        for ops, copy, cache in zip(pair.both, copies, caches, strict=True):
            ops.rope_and_cache(copy, spec, cache, batch)
            padding = replace(batch, slots=torch.full_like(batch.slots, -1))
            ops.rope_and_cache(qkv.clone() + 1, spec, cache, padding)
        assert_tight(*(copy[:, : heads * head_dim] for copy in copies), pair.tolerance)
        for actual, expected in zip(*caches, strict=True):
            written = ~expected.float().isnan()
            assert torch.equal(~actual.float().isnan(), written)
            if fp8:
                pair.assert_same_codes(actual.float()[written], expected.float()[written])
            else:
                assert_tight(actual[written], expected[written], pair.tolerance)
            expected.copy_(actual.float() * (pair.ops.fp8_gain if fp8 else 1))
        assert_tight(
            *(ops.attention(qkv, spec, cache, batch) for ops, cache in zip(pair.both, caches, strict=True)),
            pair.tolerance,
        )
