import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp8_format.numerics import cast

GRID = torch.arange(127, dtype=torch.uint8).view(cast.FP8).double()  # every non-negative finite value
TILES = {"tensor": lambda x: tuple(x.shape), "channel": lambda x: (1, x.shape[1]), "block": lambda x: (128, 128)}


def round_trip(x, kind, dtype=torch.float32):
    tile = TILES[kind](x)
    scale = cast.scale_for(cast.absmax(x, tile), dtype)
    return cast.dequantize(cast.quantize(x, scale, tile), scale, tile), scale


@given(st.floats(width=32, allow_nan=False))
def test_cast_gives_the_nearest_value_and_saturates(value):
    result = float(cast.to_fp8(torch.tensor(value)))
    size = min(abs(value), 448)
    assert abs(abs(result) - size) == (GRID - size).abs().min()
    assert result * value >= 0


def test_ties_go_to_the_even_code():
    codes = cast.to_fp8(((GRID[1:] + GRID[:-1]) / 2).float()).view(torch.uint8)
    assert codes.tolist() == [code + code % 2 for code in range(126)]


@given(st.floats(0, 2.0**15, width=32), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_scales_are_positive_exact_in_their_dtype_and_never_clip(amax, dtype):
    scale = cast.scale_for(torch.tensor(amax), dtype)
    assert scale > 0 and scale == scale.to(dtype)
    assert amax / float(scale) <= 448 * (1 + 1e-6)
    assert amax < 0.1 or amax / float(scale) >= 448 * (1 - 2**-7)


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from(list(TILES)), st.integers(-20, 20))
def test_error_is_at_most_half_a_step(rows, columns, kind, exponent):
    x = torch.randn(rows, columns) * 2.0**exponent
    restored, scale = round_trip(x, kind)
    step = torch.maximum(x.abs() / 8, cast.spread(scale, TILES[kind](x), x.shape) * 2**-9)
    assert ((restored - x).abs() <= step / 2 * 1.001).all()


@pytest.mark.parametrize("kind", TILES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_zeros_come_back_as_zeros(kind, dtype):
    restored, scale = round_trip(torch.zeros(3, 5), kind, dtype)
    assert (restored == 0).all() and (scale > 0).all() and scale.isfinite().all()


def test_small_float16_values_do_not_become_nan():
    x = torch.tensor([[0, 0, 1e-3, 1e-3]], dtype=torch.float16)
    assert cast.quantize(x, cast.scale_for(cast.absmax(x, (1, 4))), (1, 4)).float().tolist() == [[0, 0, 448, 448]]


def test_an_outlier_in_a_partial_edge_block_changes_only_its_scale():
    x = torch.randn(192, 320)
    _, before = round_trip(x, "block")
    x[-1, -1] = 1000
    restored, after = round_trip(x, "block")
    assert restored.shape == (192, 320)
    assert (before != after).tolist() == [[False, False, False], [False, False, True]]


def test_all_finite_finds_both_nan_codes_and_infinity():
    codes = torch.arange(256, dtype=torch.uint8).view(cast.FP8)
    assert [code for code in range(256) if not cast.all_finite(codes[code : code + 1])] == [0x7F, 0xFF]
    assert not any(cast.all_finite(torch.tensor([1, bad]).bfloat16()) for bad in (torch.nan, torch.inf, -torch.inf))
