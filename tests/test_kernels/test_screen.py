"""A screened head gives each row's highest logits bit for bit as the whole head does, and leaves most others out."""

import math

import pytest
import torch

from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.operands import MOST_LEADING, Activations


@pytest.fixture(params=usable_isas())
def ops(request):
    return CpuBackend(request.param)


def both_ways(ops, matrix, x, leading, bias=None, ceiling=math.inf):
    head = ops.pack(matrix[None], torch.full((1, len(matrix), 1), 0.25), bias)
    screened = ops.screened(head, torch.tensor([leading], dtype=torch.int32), ceiling)
    return ops.scaled_mm(Activations(x), head), ops.scaled_mm(Activations(x), screened)


def assert_leaders_are_kept(whole, screened, leading):
    computed = screened != -math.inf
    assert torch.equal(screened[computed], whole[computed])
    last = whole.topk(min(leading, whole.shape[1])).values[:, -1:]
    assert computed[whole >= last].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "columns", "leading"), [(1, 64, 1), (3, 77, 5), (8, 130, 1), (21, 33, MOST_LEADING)])
def test_the_highest_logits_keep_their_bits(ops, dtype, rows, columns, leading):
    matrix, bias = torch.randn(3001, columns).to(dtype), torch.randn(3001)
    whole, screened = both_ways(ops, matrix, torch.randn(rows, columns), leading, bias)
    assert_leaders_are_kept(whole, screened, leading)
    assert leading > 5 or screened.isfinite().float().mean() < 0.15


def test_with_no_count_every_logit_is_computed(ops):
    assert torch.equal(*both_ways(ops, torch.randn(1000, 40).bfloat16(), torch.randn(5, 40), 0))


def test_a_common_part_and_outlying_columns_do_not_loosen_the_bounds(ops):
    """GPT-2 has both."""
    matrix, x = torch.randn(3000, 96), torch.randn(4, 96)
    matrix[:, :2] /= 100
    x[:, :2] *= 100
    whole, screened = both_ways(ops, matrix + 30 * torch.randn(96), x, 1)
    assert_leaders_are_kept(whole, screened, 1)
    assert screened.isfinite().float().mean() < 0.15


def test_logits_closer_than_the_copy_can_tell_are_settled_by_the_head(ops):
    """Every panel has a row that the copy cannot tell from the best, so a bound that was too low would lose it."""
    matrix, favourite = torch.randn(4000, 128), torch.randn(128)
    matrix[::16] = favourite + 0.003 * torch.randn(250, 128)
    whole, screened = both_ways(ops, matrix, favourite + 3 * torch.randn(24, 128), 1)
    assert_leaders_are_kept(whole, screened, 1)


def test_equal_logits_are_all_kept(ops):
    matrix = torch.randn(2000, 64)
    matrix[[5, 900, 1999]] = 3 * matrix[5]
    whole, screened = both_ways(ops, matrix, matrix[5:6].clone(), 1)
    assert (screened == whole.max()).nonzero()[:, 1].tolist() == [5, 900, 1999]


def test_the_largest_sums_stay_within_32_bits(ops):
    matrix = torch.randn(256, 4096).sign()
    whole, screened = both_ways(ops, matrix, matrix[[7, 200]] * 1000, 1)
    assert_leaders_are_kept(whole, screened, 1)


@pytest.mark.parametrize("shift", [0, -100])
def test_logits_that_a_cap_would_make_equal_are_all_kept(ops, shift):
    matrix, x = torch.randn(3000, 64), 3 * torch.randn(2, 64)
    whole, screened = both_ways(ops, matrix, x, 1, torch.full((3000,), float(shift)), ceiling=4.0)
    assert torch.equal(screened.tanh().argmax(dim=1), whole.tanh().argmax(dim=1))
    assert torch.equal(screened[whole.abs() > 4].clamp(min=-4), whole[whole.abs() > 4].clamp(min=-4))


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, 1e30])
def test_a_row_that_cannot_be_bounded_is_computed_whole(ops, value):
    x = torch.randn(3, 48)
    x[1] = value
    whole, screened = both_ways(ops, torch.randn(700, 48), x, 1)
    torch.testing.assert_close(screened[1], whole[1], rtol=0, atol=0, equal_nan=True)
    assert_leaders_are_kept(whole[::2], screened[::2], 1)


def test_its_memory_is_as_stated(ops):
    head = ops.pack(torch.randn(1, 1001, 77).bfloat16(), torch.ones(1, 1001, 1))
    screen = ops.screened(head, torch.ones(1, dtype=torch.int32), math.inf).screen
    assert sum(part.nbytes for part in (screen.leading, *screen.copy.values())) == ops.screen_bytes(head)
