"""Every op of a step against the reference: each CPU instruction set, and Triton as each kind of GPU.

Without a GPU, Triton is interpreted with every load and store checked against its tensors' bounds.
"""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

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


def dense_weights(routing):
    """[tokens, experts], from all three parts of a routing."""
    (tokens, top_k), order, starts = routing.weights.shape, routing.order.cpu().long(), routing.starts.cpu()
    dense = torch.zeros(tokens, len(starts) - 1)
    dense[order // top_k, torch.repeat_interleave(starts.diff())] = routing.weights.cpu().flatten()[order]
    return dense


@pytest.mark.parametrize(
    "router",
    [
        Router(3, True, "sigmoid", 2.5, torch.linspace(-1, -0.7, 24), groups=4, top_groups=2),
        Router(6, False, "softmax", 16.0, groups=8, top_groups=3, group_top=1),
        Router(2, True, "softmax", bias=torch.linspace(0, 0.1, 24)),
        Router(1, False, "sigmoid"),
    ],
)
def test_routers(pair, router):
    router = replace(router, bias=None if router.bias is None else router.bias.to(pair.ops.device))
    logits = pair.randn(5, 24)
    logits[0], logits[1] = 0, -200  # ties between groups, and sigmoids that vanish
    for given in (logits, logits.float().T.contiguous().T):
        actual, expected = (ops.route(given, router) for ops in pair.both)
        assert torch.equal(actual.order, expected.order) and torch.equal(actual.starts, expected.starts)
        assert_tight(actual.weights, expected.weights)
    assert sorted(pair.ops.route(logits * torch.nan, router).order.tolist()) == list(range(5 * router.top_k))


def test_the_reference_routes_as_deepseek_v3_does():
    sizes = {"num_experts_per_tok": 4, "num_local_experts": 32, "hidden_size": 8, "n_group": 8, "topk_group": 3}
    theirs = DeepseekV3TopkRouter(SimpleNamespace(**sizes, routed_scaling_factor=2.5, norm_topk_prob=True))
    theirs.requires_grad_(False).weight.normal_(std=0.4)
    bias = theirs.e_score_correction_bias.normal_(std=0.1)
    logits, weights, chosen = theirs(torch.randn(50, 8))
    routing = Reference(torch.device("cpu")).route(logits, Router(4, True, "sigmoid", 2.5, bias, 8, 3))
    assert_tight(dense_weights(routing), torch.zeros(50, 32).scatter(1, chosen, weights))


@pytest.mark.parametrize(
    ("router", "words"),
    [
        (Router(2, True, "tanh"), "tanh"),
        (Router(9, True), "9 of 8"),
        (Router(3, True, groups=4), "3 of 2"),
        (Router(1, True, groups=3), "3 groups of 8"),
        (Router(1, True, groups=8), "best 2"),
        (Router(1, True, bias=torch.zeros(7)), "8 float32"),
    ],
)
def test_a_router_that_does_not_fit_its_experts_is_refused(router, words):
    for ops in (Reference(DEVICE), TritonBackend(DEVICE), *map(CpuBackend, usable_isas()[-1:])):
        with pytest.raises(ValueError, match=words):
            ops.route(torch.zeros(1, 8), router)


def test_sort_pairs(pair):
    weights, chosen = pair.randn(9, 6, dtype=torch.float32).topk(4)
    for ops in pair.both:
        routing = ops.sort_pairs(chosen.int()[:, :3], weights[:, :3], 7)
        assert torch.equal(
            dense_weights(routing), torch.zeros(9, 7).scatter(1, chosen[:, :3].cpu(), weights[:, :3].cpu())
        )
        assert torch.equal(routing.order.long(), chosen[:, :3].flatten().argsort(stable=True))


def test_each_expert_adds_its_own_bias(pair):
    bias, chosen = torch.randn(3, 37), torch.tensor([[2, 0], [1, 2]], dtype=torch.int32, device=pair.ops.device)
    for ops in pair.both:
        weight = ops.pack(torch.zeros(3, 37, 16, dtype=pair.dtype), torch.ones(3, 37, 1), bias)
        routing = ops.sort_pairs(chosen, chosen.float(), 3)
        actual = ops.scaled_mm(ops.quantize(pair.randn(2, 16), None), weight, routing, torch.float32)
        assert torch.equal(actual.cpu(), bias[[2, 0, 1, 2]])


@pytest.mark.parametrize(("rotated", "normed"), [(40, False), (12, True)])
def test_interleaved_rope_turns_neighbours_as_complex_numbers(pair, rotated, normed):
    angles, norm = pair.randn(3, rotated // 2, dtype=torch.float32), pair.norm(40) if normed else None
    spec = Attention(2, 1, 40, 1.0, 0, torch.cat([angles.cos(), angles.sin()], 1), norm, norm, interleaved=True)
    batch, qkv = make_batch([Chunk([0] * 3, 0, [0], 0)], 0, pair.ops.device)[0], pair.randn(3, 4, 40)
    expected = qkv[:, :3].float().clone()
    if normed:
        expected = torch.rms_norm(expected, (40,), norm.weight, norm.eps)
    torch.view_as_complex(expected[..., :rotated].unflatten(2, (-1, 2))).mul_((1j * angles[:, None]).exp())
    for ops in pair.both:
        cache, turned = ops.new_cache(1, spec), qkv.clone()
        ops.rope_and_cache(turned.flatten(1), spec, cache, batch)
        assert_tight(turned[:, :2], expected[:, :2], pair.tolerance)
        assert_tight(cache.keys[0, 0, :3], expected[:, 2], pair.tolerance)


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
    caches = [ops.new_cache(30, spec, ops.fp8 if fp8 else None) for ops in pair.both]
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
