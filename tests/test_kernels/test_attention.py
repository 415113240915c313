"""Triton's attention on the steps that a graph replays: mixed runs, empty runs, padding and split contexts."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_steps import TOLERANCES, graph_batch
from bounds import checked_bounds
from fp8_kernels.gpu.attention import tiles as attention_tiles
from fp8_kernels.gpu.attention.splits import SPLITS
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.target import Target
from fp8_kernels.operands import PAGE, Attention, ceil_div
from fp8_kernels.reference import Reference
from models import DEVICE, assert_tight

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


def random_step(ops, spec, runs, fp8=False, **padding):
    batch = graph_batch(runs, **padding)
    cache = ops.new_cache(sum(ceil_div(context, PAGE) for _, context in runs), spec, ops.fp8 if fp8 else None)
    for half in cache:
        values = torch.randn(half.shape) * (20 if fp8 else 1)
        for row, (_, context) in zip(batch.table_rows.tolist(), runs, strict=False):
            values[int(batch.tables[0, row, (context - 1) // PAGE]), :, (context - 1) % PAGE + 1 :] = torch.nan
        half.copy_(values)
    qkv = torch.randn(len(batch.tokens), sum(spec.qkv_widths)).to(DEVICE, ops.dtype)
    return qkv, replace(spec, k_scale=0.05, v_scale=0.02), cache, batch


def assert_as_reference(ops, step):
    actual, expected = ops.attention(*step), Reference.attention(ops, *step)
    ends = step[3].starts.tolist()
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
@pytest.mark.parametrize("latent", [False, True])
def test_queries_beyond_float16_with_an_fp8_cache(size, latent):
    ops = Watched(torch.bfloat16)
    qkv, spec, cache, batch = random_step(ops, Attention(2, 1, 32, 0.3 / size), [(4, 30)], fp8=True)
    qkv[0] = 0
    absorbed = (torch.randn(4, 64) * size).to(DEVICE, ops.dtype) if latent else None
    assert_as_reference(ops, (qkv * size, spec, cache, batch, absorbed))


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


def test_a_chunk_is_split_by_what_has_come_of_it():
    spec = replace(LLAMA_8B, window=8192, chunked=True)
    contexts = [8192, 8193, 3 * 8192 + 1000, 500]
    chunked = planned(spec, [(1, context) for context in contexts]).splits
    assert chunked == planned(LLAMA_8B, [(1, 8192), (1, 1), (1, 1000), (1, 500)]).splits
    assert chunked[0] > chunked[2] > chunked[1] == 1


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1, 2, 16, 17, 300]), st.integers(0, 9000)), min_size=1, max_size=12),
    st.sampled_from([(1, 1), (7, 1), (32, 8), (71, 1), (40, 40)]),
    st.sampled_from([(0, False), (30, False), (1000, False), (1000, True)]),
)
def test_any_plan_fits_the_grid_and_the_scratch(runs, heads, reach):
    spec = Attention(*heads, 16, 0.1, reach[0], chunked=reach[1])
    ops = planned(spec, [(tokens, tokens + cached) for tokens, cached in runs])
    (jobs, _, parts), launch = ops.plan[:3, -1].tolist(), ops.launches["attention_kernel"]
    assert jobs * spec.kv_heads <= launch["grid"][0] and parts <= len(launch["parts"])
