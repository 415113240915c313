"""Every backend's soft cap, sinks, value width, latents, chunks and types of cache, against float64."""

import itertools
from dataclasses import replace

import pytest
import torch

from attention_steps import assert_as_float64, graph_batch
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.gpu.attention import tiles as attention_tiles
from fp8_kernels.gpu.verify import difference, verifying
from fp8_kernels.operands import FP8, Attention
from fp8_kernels.reference import Reference
from models import DEVICE
from test_attention import Watched, assert_as_reference, random_step

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
ON_A_CPU = ["reference", *usable_isas()]
BACKENDS = [*ON_A_CPU, "triton-float32", "triton-bfloat16", "triton-float16"]


def backend(name):
    if name.startswith("triton"):
        return Watched(getattr(torch, name.partition("-")[2]))
    return Reference(torch.device("cpu")) if name == "reference" else CpuBackend(name)


SINKS = torch.tensor([4.0, -torch.inf, 7.0, 0.0, -3.0, 2.0])
FEATURES = {
    "all": Attention(6, 2, 24, 0.3, 200, softcap=2.0, sinks=SINKS, value_dim=16),
    "wider values": Attention(2, 2, 16, 0.3, value_dim=40),
    "cap": Attention(2, 1, 80, 0.5, softcap=50.0),
    "distant cap": Attention(2, 1, 16, 0.3, softcap=1e5),
    "sinks": Attention(6, 1, 32, 0.2, sinks=SINKS),
    "sinks above every score": Attention(2, 1, 16, 0.3, sinks=torch.tensor([25.0, 200.0])),
    "192 and 128": Attention(2, 2, 192, 0.1, value_dim=128),
    "512": Attention(2, 1, 512, 0.05, softcap=30.0, sinks=SINKS[:2]),
}
MIXED, DECODE = [(2, 270), (5, 5)], [(1, 150), (1, 1)]
QUICK = {("triton-float32", name, False) for name in ("all", "wider values", "distant cap")}
QUICK |= {("triton-bfloat16", name, True) for name in ("all", "512")}


def cases(*axes, quick):
    """Each backend with each combination. Triton's interpreter is slow."""
    for case in itertools.product(BACKENDS, *axes):
        if case[:2] != ("triton-float16", "sinks above every score"):  # float16 cannot hold so small a result
            marks = [pytest.mark.slow] if "triton" in case[0] and case not in quick else []
            yield pytest.param(*case, marks=marks, id="-".join(map(str, case)))


@pytest.mark.parametrize(("name", "features", "fp8"), list(cases(FEATURES, (False, True), quick=QUICK)))
def test_a_soft_cap_sinks_and_a_value_width(name, features, fp8):
    ops = backend(name)
    assert_as_float64(ops, FEATURES[features], DECODE if fp8 else MIXED, FP8 if fp8 else None)
    assert not isinstance(ops, Watched) or ops.splits[0] > 1 == ops.splits[1]


LATENTS = {
    "DeepSeek's": Attention(17, 1, 64, 0.05, value_dim=512),
    "odd": Attention(5, 1, 6, 0.2, value_dim=35),
    "all": FEATURES["all"],
}
QUICK_LATENTS = {("triton-bfloat16", "DeepSeek's", True), ("triton-float32", "odd", False)}


@pytest.mark.parametrize(("name", "shape", "fp8"), list(cases(LATENTS, (False, True), quick=QUICK_LATENTS)))
def test_absorbed_queries_score_the_values(name, shape, fp8):
    ops = backend(name)
    runs = DECODE if fp8 else MIXED
    if shape == "DeepSeek's":  # with more heads, a split pays only later
        runs = [(tokens, 2 * context) for tokens, context in runs]
    assert_as_float64(ops, LATENTS[shape], runs, FP8 if fp8 else None, latent=True)
    assert not isinstance(ops, Watched) or ops.splits[0] > 1 == ops.splits[1]


# Windows, and steps that begin, end and cross a chunk of that length. Only the first run is long enough to be split.
REACHES = {
    "decode": (200, [(1, 600), (1, 401), (1, 200), (1, 7)]),
    "mixed": (300, [(2, 890), (7, 603), (3, 303)]),
    "within a page": (5, [(1, 100), (23, 77), (12, 12)]),
}
QUICK_REACHES = {("triton-float32", "decode", True), ("triton-bfloat16", "within a page", True)}
QUICK_REACHES |= {("triton-float32", "within a page", False)}


@pytest.mark.parametrize(("name", "reach", "chunked"), list(cases(REACHES, (False, True), quick=QUICK_REACHES)))
def test_nothing_behind_a_window_or_a_chunk_counts(name, reach, chunked):
    ops, (window, runs) = backend(name), REACHES[reach]
    assert_as_float64(ops, Attention(4, 2, 24, 0.3, window, chunked=chunked), runs)
    assert not isinstance(ops, Watched) or (ops.splits[0] > 1) == (window > 5)


@pytest.mark.parametrize(("name", "window"), list(cases((0, 9), quick={("triton-float32", 9)})))
def test_the_tokens_of_an_image_see_each_other_and_keep_their_own_windows(name, window):
    assert_as_float64(backend(name), Attention(4, 2, 24, 0.3, window), [(40, 70), (38, 38)], two_way=range(3, 37))


QUICK_TYPES = {("triton-bfloat16", torch.float16, True), ("triton-float32", torch.bfloat16, False)}


@pytest.mark.parametrize(("name", "dtype", "latent"), list(cases(FLOATS, (False, True), quick=QUICK_TYPES)))
def test_a_cache_of_any_float_type(name, dtype, latent):
    _, _, cache, _, _ = assert_as_float64(backend(name), FEATURES["all"], [(7, 40)], dtype, latent)
    assert cache.keys.dtype == cache.values.dtype == dtype


@pytest.mark.parametrize("name", [*ON_A_CPU, "triton-float32"])
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_16_bit_cache_rounds_to_nearest_even_and_float16_clips(name, dtype):
    ops, spec, largest = backend(name), Attention(1, 1, 256, 1.0), torch.finfo(torch.float16).max
    exact = (torch.randn(16, 256) * 2.0 ** torch.randint(-27, 13, (16, 256))).to(dtype)
    above = (exact.view(torch.int16) + 1).view(dtype)
    x = torch.lerp(exact.float(), above.float(), torch.randint(4, exact.shape) / 4)  # a quarter are ties
    x[0, :6] = torch.tensor([torch.nan, largest, 65520, -1e9, 0.0, 2**-25])
    cache, batch = ops.new_cache(1, spec, dtype), graph_batch([(16, 16)], device=ops.device)
    ops.rope_and_cache(x.repeat(1, 3).to(ops.device), spec, cache, batch)
    expected = (x.clamp(-largest, largest) if dtype == torch.float16 else x).to(dtype)
    for half in cache:
        torch.testing.assert_close(half[0, 0].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_the_start_up_check_allows_a_flipped_tie_in_a_cache_narrower_than_the_activations():
    expected = torch.ones(64, dtype=torch.bfloat16)
    flipped = expected.index_fill(0, torch.tensor(3), 1 + 2**-7)
    assert not difference(flipped, expected, torch.float32)
    assert difference(flipped.float(), expected.float(), torch.float32)


@pytest.mark.slow
def test_a_sink_counts_where_the_first_split_sees_nothing():
    ops = Watched(torch.float32)
    step = random_step(ops, Attention(1, 1, 16, 0.3, sinks=SINKS[:1].to(DEVICE)), [(304, 410)])
    ops.tuned[attention_tiles.problem(*step).key] = attention_tiles.AttentionTile(16, 128, 8, 2)
    assert_as_reference(ops, step)
    assert ops.splits == [2]


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("dtype", [*FLOATS, FP8], ids=str)
@pytest.mark.parametrize("latent", [False, True], ids=["window", "latent in chunks"])
def test_these_features_give_a_cpu_the_same_bits_in_any_batch(isa, dtype, latent):
    ops, threads = CpuBackend(isa), torch.get_num_threads()
    spec = replace(LATENTS["odd"], window=65, chunked=True) if latent else replace(FEATURES["all"], window=70)
    qkv, spec, cache, batch, absorbed = assert_as_float64(ops, spec, [(20, 140)], dtype, latent)
    together = ops.attention(qkv, spec, cache, batch, absorbed).clone()
    alone = torch.tensor([0, 1, 1, 1], dtype=torch.int32)
    torch.set_num_threads(3)
    try:
        for token in range(20):
            one = replace(batch, positions=batch.positions[token:], starts=alone)
            own = absorbed[token : token + 1] if latent else None
            assert torch.equal(ops.attention(qkv[token : token + 1], spec, cache, one, own)[0], together[token])
    finally:
        torch.set_num_threads(threads)


def test_the_start_up_check_covers_layers_that_differ_only_in_their_cap():
    ops = Watched(torch.float32)
    qkv, spec, cache, batch, _ = assert_as_float64(ops, FEATURES["all"], [(16, 16)])
    for half in cache:  # it compares whole caches
        half.nan_to_num_()
    with verifying(ops) as retired:
        ops.rope_and_cache(qkv, spec, cache, batch)
        ops.attention(qkv, spec, cache, batch)
        assert retired == []
        ops.launch = lambda *_, **__: None
        ops.attention(qkv, replace(spec, softcap=0.0), cache, batch)
    assert retired == ["attention"]
