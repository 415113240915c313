"""Triton's attention on the steps that a graph replays: mixed runs, empty runs, padding and split contexts.

And every backend's soft cap, sinks and value width, against float64.
"""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bounds import checked_bounds
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.gpu.attention import tiles as attention_tiles
from fp8_kernels.gpu.attention.splits import SPLITS
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.target import Target
from fp8_kernels.gpu.verify import verifying
from fp8_kernels.operands import FP8, PAGE, Attention, Batch, ceil_div
from fp8_kernels.reference import Reference
from models import DEVICE, assert_tight

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}
LLAMA_8B = Attention(32, 8, 128, 0.1)


class Watched(TritonBackend):
    """Fills fresh memory with what no kernel may rely on, and keeps each kernel's last launch."""

    def __init__(self, dtype, target=None, plan_only=False):
        super().__init__(DEVICE, dtype, target)
        self.tuned, self.launches, self.plan_only = {}, {}, plan_only

    def empty(self, *shape, dtype=None):
        fresh = super().empty(*shape, dtype=dtype)
        if not fresh.is_floating_point():
            return fresh.fill_(2**30)
        return fresh if self.plan_only else fresh.fill_(torch.nan)

    def launch(self, kernel, grid, *args, **options):
        self.launches[kernel.__name__] = dict(zip(kernel.arg_names, args, strict=False)) | options | {"grid": grid}
        if kernel.__name__ == "plan_splits_kernel" or not self.plan_only:
            with checked_bounds():
                super().launch(kernel, grid, *args, **options)

    @property
    def plan(self):
        return self.launches["attention_kernel"]["plan"].cpu()

    @property
    def splits(self):
        return self.plan[SPLITS.value, :-1].tolist()


def graph_batch(runs, empty_runs=0, padding=0):
    """`runs` are (new tokens, context). Table rows are shuffled and strided, and unused entries are no block."""
    pages = [ceil_div(context, PAGE) for _, context in runs]
    rows = torch.randperm(len(runs) + empty_runs + 2)[:-2]
    tables = torch.full((len(rows) + 2, max(pages) + 3), 2**24, dtype=torch.int32)
    for row, blocks in zip(rows, torch.randperm(sum(pages)).split(pages), strict=False):
        tables[row, : len(blocks)] = blocks
    positions = [position for tokens, context in runs for position in range(context - tokens, context)] + [0] * padding
    starts = torch.tensor([0, *(tokens for tokens, _ in runs)] + [0] * empty_runs).cumsum(0)
    positions, starts, rows = (torch.as_tensor(values).int().to(DEVICE) for values in (positions, starts, rows))
    longest = 1 if all(tokens == 1 for tokens, _ in runs) else len(positions)
    return Batch(*[positions] * 4, starts, rows, tables.to(DEVICE)[:, :-3], longest)


def random_step(ops, spec, runs, fp8=False, **padding):
    batch = graph_batch(runs, **padding)
    cache = ops.new_cache(sum(ceil_div(context, PAGE) for _, context in runs), spec, fp8)
    for half in cache:
        values = torch.randn(half.shape) * (20 if fp8 else 1)
        for row, (_, context) in zip(batch.table_rows.tolist(), runs, strict=False):
            values[int(batch.tables[row, (context - 1) // PAGE]), :, (context - 1) % PAGE + 1 :] = torch.nan
        half.copy_(values)
    qkv = torch.randn(len(batch.tokens), sum(spec.qkv_widths)).to(DEVICE, ops.dtype)
    return qkv, replace(spec, k_scale=0.05, v_scale=0.02), cache, batch


def assert_as_reference(ops, step):
    actual, expected = ops.attention(*step), Reference.attention(ops, *step)
    ends = step[-1].starts.tolist()
    for start, end in zip(ends, [*ends[1:], len(expected)], strict=True):  # a long context gives small values
        assert_tight(actual[start:end], expected[start:end], TOLERANCES[ops.dtype])


def planned(spec, runs, **padding):
    ops, batch = Watched(torch.bfloat16, Target("sm_90"), plan_only=True), graph_batch(runs, **padding)
    qkv = ops.empty(len(batch.tokens), sum(spec.qkv_widths))
    ops.attention(qkv, spec, ops.new_cache(1, spec), batch)
    return ops


@pytest.mark.parametrize(
    ("dtype", "spec", "fp8"),
    [
        (torch.float32, Attention(6, 2, 24, 0.3), False),
        (torch.float32, Attention(2, 2, 16, 0.3, 200), True),
        (torch.bfloat16, Attention(4, 1, 80, 0.2), True),
        (torch.bfloat16, Attention(2, 1, 256, 0.1, 150), False),
        (torch.float16, Attention(71, 1, 16, 0.3), False),
    ],
    ids=["groups of 3", "window", "fp8 cache", "wide heads", "one large group"],
)
@pytest.mark.parametrize("runs", [[(1, 1100), (1, 1), (1, 140)], [(1, 270), (19, 19), (3, 1100), (1, 5)]], ids=str)
def test_a_padded_step_with_split_contexts(dtype, spec, fp8, runs):
    ops = Watched(dtype)
    assert_as_reference(ops, random_step(ops, spec, runs, fp8, empty_runs=3, padding=5))
    assert max(ops.splits) > 1 and ops.splits[1] == 1


def test_splits_in_which_rows_see_nothing():
    """The first tile has one step for two splits. Positions 122 to 127 of the next end before its second split."""
    ops = Watched(torch.float32)
    step = random_step(ops, Attention(1, 1, 16, 0.3), [(304, 410)])
    ops.tuned[attention_tiles.problem(*step).key] = attention_tiles.AttentionTile(16, 128, 8, 2)
    assert_as_reference(ops, step)
    assert ops.splits == [2]


def test_more_splits_and_runs_than_a_kernel_reads_at_a_time():
    ops, runs = Watched(torch.float32), [(1, 130)] + [(0, 1)] * 256 + [(1, 2300), (2, 3)]
    assert_as_reference(ops, random_step(ops, Attention(2, 1, 16, 0.5), runs, padding=70))
    assert ops.splits[-2] > ops.launches["merge_splits_kernel"]["BLOCK_S"]


def test_padding_changes_no_bit():
    ops = Watched(torch.float32)
    qkv, spec, cache, batch = random_step(ops, Attention(2, 1, 16, 0.3), [(1, 300), (5, 9)], empty_runs=4, padding=10)
    exact = replace(batch, positions=batch.positions[:6], starts=batch.starts[:3], table_rows=batch.table_rows[:2])
    assert torch.equal(ops.attention(qkv, spec, cache, batch)[:6], ops.attention(qkv[:6], spec, cache, exact))


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_queries_beyond_float16_with_an_fp8_cache(size):
    ops = Watched(torch.bfloat16)
    qkv, spec, cache, batch = random_step(ops, Attention(2, 1, 32, 0.3 / size), [(4, 30)], fp8=True)
    qkv[0] = 0
    assert_as_reference(ops, (qkv * size, spec, cache, batch))


@pytest.mark.parametrize("runs", [[(1, 260), (1, 7)], [(1, 260), (35, 40)]], ids=["decode", "mixed"])
def test_every_candidate_of_the_tuner(runs):
    ops = Watched(torch.bfloat16)
    step = random_step(ops, Attention(4, 1, 16, 0.3), runs, empty_runs=1, padding=1)
    problem = attention_tiles.problem(*step)
    for tile in attention_tiles.candidates(problem, ops.target):
        ops.tuned[problem.key] = tile
        assert_as_reference(ops, step)
        launch = ops.launches["attention_kernel"]
        assert (launch["BLOCK_M"], launch["BLOCK_N"], launch["num_warps"]) == (tile.m, tile.n, tile.warps)


@pytest.mark.parametrize(("spec", "context"), [(LLAMA_8B, 1024), (Attention(4, 1, 128, 0.1), 8192)])
def test_one_sequence_fills_the_card(spec, context):
    assert planned(spec, [(1, context)]).splits[0] * spec.kv_heads >= 128


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("prefills", [[(4000, 4000)], [(200, 200)] * 20])
def test_a_long_context_beside_prefills_is_split_in_bounded_memory(tokens, prefills):
    ops = planned(LLAMA_8B, [*prefills, (tokens, 30000)], empty_runs=230, padding=80)
    assert ops.splits[len(prefills)] * LLAMA_8B.kv_heads >= 128
    assert ops.splits[0] == 1
    assert ops.launches["attention_kernel"]["parts"].nbytes <= 2**23


def test_a_full_card_splits_only_a_context_that_would_finish_last():
    assert set(planned(LLAMA_8B, [(1, 2000)] * 64).splits) == {1}
    *short, long = planned(LLAMA_8B, [(1, 500)] * 63 + [(1, 60000)]).splits
    assert set(short) == {1} and long >= 16


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 16, 17, 300]), st.integers(0, 9000)), min_size=1, max_size=12),
    st.sampled_from([(1, 1), (7, 1), (32, 8), (71, 1), (40, 40)]),
    st.sampled_from([0, 30, 1000]),
)
def test_any_plan_fits_the_grid_and_the_scratch(runs, heads, window):
    spec = Attention(*heads, 16, 0.1, window)
    ops = planned(spec, [(tokens, tokens + cached) for tokens, cached in runs])
    (jobs, _, parts), launch = ops.plan[:3, -1].tolist(), ops.launches["attention_kernel"]
    assert jobs * spec.kv_heads <= launch["grid"][0] and parts <= len(launch["parts"])


def backend(name):
    if name.startswith("triton"):
        return Watched(getattr(torch, name.partition("-")[2]))
    return Reference(torch.device("cpu")) if name == "reference" else CpuBackend(name)


def in_float64(q, k, v, spec):
    """One token's queries [heads, width] over the keys and values [tokens, kv_heads, width] up to its own."""
    k, v = (half[-spec.window :].repeat_interleave(spec.heads // spec.kv_heads, 1) for half in (k, v))
    scores = spec.scale * (q * k).sum(2)
    weights = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores).exp()
    total = weights.sum(0) + (0 if spec.sinks is None else spec.sinks.cpu().double().exp())
    return ((weights / total)[..., None] * v).sum(0).flatten()


def assert_as_float64(ops, spec, runs, fp8):
    """The step's own keys and values reach the cache through `rope_and_cache`, and the older ones by a copy."""
    sinks = None if spec.sinks is None else spec.sinks.to(ops.device)
    spec = replace(spec, sinks=sinks, k_scale=2**-4, v_scale=2**-5)
    heads, kv_heads, value_width = spec.heads, spec.kv_heads, spec.value_dim or spec.head_dim
    batch = graph_batch(runs, empty_runs=2, padding=2)
    cache = ops.new_cache(sum(ceil_div(context, PAGE) for _, context in runs), spec, fp8)
    assert cache.values.shape[3] == value_width and cache.values.stride(2) < value_width + 16
    for half in cache:
        half.copy_(torch.full(half.shape, torch.nan))

    rows, slots, expected = [], [], []
    for (tokens, context), row in zip(runs, batch.table_rows.tolist(), strict=False):
        q = torch.randn(tokens, heads, spec.head_dim).to(ops.dtype).double()
        k, v = (torch.randn(context, kv_heads, width).to(FP8).double() for width in (spec.head_dim, value_width))
        old, position = context - tokens, torch.arange(context)
        blocks, offsets = batch.tables[row].cpu()[position // PAGE], position % PAGE
        for half, values, scale in zip(cache, (k, v), (spec.k_scale, spec.v_scale), strict=True):
            stored = (values / (scale * ops.fp8_gain) if fp8 else values).to(half.dtype).to(ops.device)
            bits = torch.uint8 if fp8 else half.dtype
            half.view(bits)[blocks[:old], :, offsets[:old]] = stored.view(bits)[:old]
        rows.append(torch.cat([part.flatten(1) for part in (q, k[old:], v[old:])], 1))
        slots += (blocks * PAGE + offsets)[old:].tolist()
        expected.append([in_float64(q[i], k[: old + i + 1], v[: old + i + 1], spec) for i in range(tokens)])

    qkv = torch.cat([*rows, torch.randn(2, rows[0].shape[1])]).to(ops.device, ops.dtype)
    batch = replace(batch, slots=torch.tensor([*slots, -1, -1], dtype=torch.int32))
    batch = replace(batch, **{name: each.to(ops.device) for name, each in vars(batch).items() if torch.is_tensor(each)})
    ops.rope_and_cache(qkv, spec, cache, batch)
    actual = ops.attention(qkv, spec, cache, batch)[:-2].split([tokens for tokens, _ in runs])
    for run, wanted in zip(actual, expected, strict=True):
        assert_tight(run, torch.stack(wanted), TOLERANCES[ops.dtype])
    return qkv, spec, cache, batch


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


def feature_cases():
    names = ["reference", *usable_isas(), "triton-float32", "triton-bfloat16", "triton-float16"]
    for case in itertools.product(names, FEATURES, (False, True)):
        if case[:2] != ("triton-float16", "sinks above every score"):  # float16 cannot hold so small a result
            yield pytest.param(*case, marks=[pytest.mark.slow] * ("triton" in case[0] and case not in QUICK))


@pytest.mark.parametrize(("name", "features", "fp8"), list(feature_cases()))
def test_a_soft_cap_sinks_and_a_value_width(name, features, fp8):
    ops = backend(name)
    assert_as_float64(ops, FEATURES[features], DECODE if fp8 else MIXED, fp8)
    assert not isinstance(ops, Watched) or ops.splits[0] > 1 == ops.splits[1]


@pytest.mark.slow
def test_a_sink_counts_where_the_first_split_sees_nothing():
    ops = Watched(torch.float32)
    step = random_step(ops, Attention(1, 1, 16, 0.3, sinks=SINKS[:1].to(DEVICE)), [(304, 410)])
    ops.tuned[attention_tiles.problem(*step).key] = attention_tiles.AttentionTile(16, 128, 8, 2)
    assert_as_reference(ops, step)
    assert ops.splits == [2]


@pytest.mark.parametrize("isa", usable_isas())
def test_these_features_give_a_cpu_the_same_bits_in_any_batch(isa):
    ops, threads = CpuBackend(isa), torch.get_num_threads()
    qkv, spec, cache, batch = assert_as_float64(ops, replace(FEATURES["all"], window=70), [(20, 140)], False)
    together, alone = ops.attention(qkv, spec, cache, batch).clone(), torch.tensor([0, 1, 1, 1], dtype=torch.int32)
    torch.set_num_threads(3)
    try:
        for token in range(20):
            one = replace(batch, positions=batch.positions[token:], starts=alone)
            assert torch.equal(ops.attention(qkv[token : token + 1], spec, cache, one)[0], together[token])
    finally:
        torch.set_num_threads(threads)


def test_the_start_up_check_covers_layers_that_differ_only_in_their_cap():
    ops = Watched(torch.float32)
    qkv, spec, cache, batch = assert_as_float64(ops, FEATURES["all"], [(16, 16)], False)
    with verifying(ops) as retired:
        ops.rope_and_cache(qkv, spec, cache, batch)
        ops.attention(qkv, spec, cache, batch)
        assert retired == []
        ops.launch = lambda *_, **__: None
        ops.attention(qkv, replace(spec, softcap=0.0), cache, batch)
    assert retired == ["attention"]
