"""The public ops on every backend, against float64."""

import importlib.util

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fp8_format.numerics import cast
from fp8_kernels import pack_weight, quantize_activations, scaled_mm
from fp8_kernels.cpu.library import usable_isas
from models import FP8, assert_tight

TRITON = ["triton"] * bool(importlib.util.find_spec("triton"))


@pytest.fixture(params=["reference", *TRITON, *usable_isas()])
def backend(request, monkeypatch):
    if request.param in usable_isas():
        monkeypatch.setenv("FP8KIT_CPU_ISA", request.param)
        return "cpu"
    return request.param


def full(scale, shape):
    if scale.numel() == 1 or scale.shape == (shape[0], 1):
        return scale.double()
    rows = 1 if len(scale) == shape[0] else 128
    return torch.kron(scale.double(), torch.ones(rows, 128).double())[: shape[0], : shape[1]]


def test_the_native_kernels_are_built():
    assert "portable" in usable_isas()


@settings(max_examples=40)
@given(
    m=st.integers(0, 70),
    n=st.integers(1, 200),
    k=st.integers(1, 300),
    weights=st.sampled_from(["tensor", "channel", "block"]),
    activations=st.sampled_from(["static", "token", "group", "none"]),
    bias=st.booleans(),
)
@example(1, 15, 33, "channel", "token", True)
@example(17, 173, 64, "tensor", "static", True)
@example(300, 130, 257, "block", "group", True)
def test_ragged_shapes_match_float64(backend, m, n, k, weights, activations, bias):
    blocks = -(-k // 128)
    weight, x = (torch.randn(n, k) * 100).clamp(-448, 448).to(FP8), torch.randn(m, k)
    weight_scale = 0.01 + torch.rand({"tensor": (), "channel": (n, 1), "block": (-(-n // 128), blocks)}[weights])
    x_scale, bias = None, torch.randn(n) * 100 if bias else None
    real_x = x.double()
    if activations != "none":
        x_scale = 0.01 + torch.rand({"static": (1,), "token": (m, 1), "group": (m, blocks)}[activations])
        x = (x * 50).to(FP8)
        real_x = x.double() * full(x_scale, x.shape)
    expected = real_x @ (weight.double() * full(weight_scale, weight.shape)).T + (0 if bias is None else bias)
    assert_tight(scaled_mm(x, weight, x_scale, weight_scale, bias, backend=backend), expected)


def test_every_code_is_read_exactly(backend):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).view(FP8)[:, None]
    one = torch.ones(1)
    assert torch.equal(scaled_mm(codes, codes, one, one, backend=backend), codes.float() @ codes.float().T)
    assert torch.equal(scaled_mm(one[None], codes, None, one, backend=backend), codes.float().T)


def test_strided_inputs_and_packed_weights(backend):
    weight, x = torch.randn(50, 80).to(FP8).T, torch.randn(9, 200).to(FP8)[::2, 3:103:2]
    packed = pack_weight(weight, torch.tensor(0.5), backend=backend)
    first = scaled_mm(x, packed, torch.tensor(3.0))
    rounded = scaled_mm(x, packed, torch.tensor(1.0), out_dtype=torch.bfloat16)
    assert_tight(first, 1.5 * x.double() @ weight.double().T)  # and the second call did not overwrite it
    assert_tight(rounded, first / 3, 2**-8)


@settings(max_examples=25)
@given(
    st.integers(0, 5),
    st.integers(1, 400),
    st.booleans(),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_quantization_is_the_formats_bit_for_bit(backend, rows, width, per_group, dtype):
    x = (torch.randn(rows, width) * torch.logspace(-6, 2, width)).to(dtype)
    tile = (1, 128 if per_group else width)
    codes, scale = quantize_activations(x, per_group=per_group, backend=backend)
    assert codes.shape == x.shape
    if rows:
        assert torch.equal(scale, cast.scale_for(cast.absmax(x, tile)))
        assert torch.equal(codes.float(), cast.quantize(x, scale, tile).float())


def test_rounding_at_every_tie_and_its_neighbours(backend):
    grid = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (grid[1:] + grid[:-1]) / 2
    x = torch.cat([grid, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([126.24, 17, 1.97])])
    codes, _ = quantize_activations(torch.stack([x, -x]), torch.ones(1), backend=backend)
    assert torch.equal(codes.view(torch.uint8), torch.stack([x, -x]).to(FP8).view(torch.uint8))
    assert codes[0, -3:].float().tolist() == [128, 16, 2]


def test_values_beyond_a_static_range_saturate(backend):
    codes, _ = quantize_activations(torch.tensor([[1, 2, -100, 1e4]]), torch.tensor(1 / 448), backend=backend)
    assert codes.float().tolist() == [[448, 448, -448, 448]]


def test_a_zero_row_gets_a_positive_scale_and_exact_zeros(backend):
    for per_group in (False, True):
        codes, scale = quantize_activations(torch.zeros(1, 200), per_group=per_group, backend=backend)
        assert (codes.float() == 0).all() and (scale > 0).all()


def test_a_row_is_not_changed_by_a_nan_or_huge_neighbour(backend):
    row = torch.randn(1, 100)
    codes, scale = quantize_activations(row, backend=backend)
    for neighbour in (row * torch.nan, row * 1e6):
        both, scales = quantize_activations(torch.cat([neighbour, row]), backend=backend)
        assert torch.equal(both[1:].float(), codes.float()) and torch.equal(scales[1:], scale)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 7).to(FP8)}, r"expected \[M, 8\]"),
        ({"x": torch.zeros(2, 8)}, "x must be torch.float8_e4m3fn"),
        ({"x_scale": None}, "no x_scale"),
        ({"x_scale": torch.ones(3, 1)}, "x_scale is"),
        ({"weight": torch.zeros(4, 8)}, "weight must be"),
        ({"weight_scale": torch.ones(3)}, "weight_scale is"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"bias": torch.ones(3)}, "bias must"),
        ({"backend": "cuda"}, "unknown backend"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {
        "x": torch.zeros(2, 8).to(FP8),
        "weight": torch.zeros(4, 8).to(FP8),
        "x_scale": torch.ones(1),
        "weight_scale": torch.ones(1),
    }
    with pytest.raises(ValueError, match=message):
        scaled_mm(**good | change)
