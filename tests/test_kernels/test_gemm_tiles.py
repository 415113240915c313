"""Every design of the GEMM that the tuner may choose, by value and under the bounds hook."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from bounds import checked_bounds
from fp8_kernels import pack_weight
from fp8_kernels.gpu import interpreter
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.gemm import tiles
from fp8_kernels.operands import FP8, Activations, Quantizer, Router, Weight, ceil_div
from fp8_kernels.reference import Reference
from models import assert_tight

CPU = torch.device("cpu")
ROWS = [3, 19, 35, 67, 259]  # ragged, one in each row of the table


@pytest.fixture
def ops():
    with checked_bounds():
        yield TritonBackend(CPU, torch.bfloat16)


def random_weight(ops, rows, columns, group=0, scale_rows=1, experts=1):
    """The packed weight, and its values in float64."""
    codes = torch.randn(experts, rows, columns).to(FP8)
    scale = 0.1 + torch.rand(experts, ceil_div(rows, scale_rows), ceil_div(columns, group or columns))
    scale = scale.repeat_interleave(scale_rows, 1)[:, :rows]
    return ops.pack(codes, scale, torch.randn(rows) if experts == 1 else None, group), real(codes, scale, group)


def real(codes, scale, group):
    columns = codes.shape[-1]
    return codes.double() * (1 if scale is None else scale.repeat_interleave(group or columns, -1)[..., :columns])


def run_with(ops, tile, x, weight, routing=None):
    ops.tuned[tiles.problem(x, weight, routing)[0]] = tile
    return ops.scaled_mm(x, weight, routing, dtype=torch.float32)


def assert_candidates_are_right(ops, rows, outputs, columns, quantizer, group, scale_rows):
    weight, matrix = random_weight(ops, outputs, columns, group, scale_rows)
    x = Reference.quantize(ops, torch.randn(rows, columns) * (0.1 + torch.rand(rows, 1)), quantizer)
    expected = real(*x[:3]) @ matrix[0].T + weight.bias
    candidates = tiles.candidates(x, weight, None, ops.target)
    assert candidates[0] == tiles.TABLE[tiles.problem(x, weight, None)[1]][1]
    for tile in candidates:
        assert_tight(run_with(ops, tile, x, weight), expected)
    assert not weight.counters.any()
    return [tiles.fit(tile, x, weight, None, ops.target) for tile in candidates]


@pytest.mark.parametrize("rows", ROWS)
def test_every_candidate_matches_float64(ops, rows):
    """1,040 columns split unevenly, and end in a part of a step whose pair is missing."""
    ran = assert_candidates_are_right(ops, rows, 40, 1040, Quantizer(), 0, 1)
    assert {tile.tma for tile in ran} == {tile.splits(3, 1040) > 1 for tile in ran} == {False, True}
    assert any(tile.overlap for tile in ran) == (rows > 64)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("quantizer", "group", "scale_rows"),
    [(Quantizer(128), 128, 128), (Quantizer(128), 128, 1), (None, 128, 128), (None, 0, 1)],
)
def test_every_candidate_with_other_scales(ops, rows, quantizer, group, scale_rows):
    assert_candidates_are_right(ops, rows, 136, 1040, quantizer, group, scale_rows)


@pytest.mark.parametrize(
    ("quantizer", "group", "scale_rows", "columns"),
    [
        (Quantizer(128), 128, 128, 1040),
        (Quantizer(64), 64, 96, 200),
        (Quantizer(), 128, 128, 300),
        (Quantizer(32), 0, 1, 70),
        (Quantizer(16), 16, 128, 40),
        (None, 128, 128, 300),
    ],
)
def test_all_designs_at_once_with_each_kind_of_scale(ops, quantizer, group, scale_rows, columns):
    weight, matrix = random_weight(ops, 136, columns, group, scale_rows)
    x = ops.quantize(torch.randn(5, columns).bfloat16(), quantizer)
    actual = run_with(ops, tiles.Tile(64, 256, 128, 4, 3, fill=128, tma=True, overlap=True), x, weight)
    assert_tight(actual, real(*x[:3]) @ matrix[0].T + weight.bias)


def test_experts_with_block_scales_split_too(ops):
    weight, matrices = random_weight(ops, 136, 1040, 128, 128, experts=3)
    routing = Reference.route(ops, torch.tensor([[1.0, 0, 2], [2, 0, 1]]), Router(2, True))  # the middle expert is idle
    x = Reference.quantize(ops, torch.randn(2, 1040), Quantizer(128))
    expected = [matrices[expert] @ real(*x[:3])[pair // 2] for pair, expert in enumerate([2, 0, 0, 2])]
    assert_tight(ops.scaled_mm(x, weight, routing, dtype=torch.float32), torch.stack(expected))
    assert not weight.counters.any()


def test_a_split_sum_does_not_depend_on_which_program_ends_last(ops, monkeypatch):
    weight, _ = random_weight(ops, 40, 2048)
    x = Reference.quantize(ops, torch.randn(3, 2048), Quantizer())
    builder, results = triton.runtime.interpreter.InterpreterBuilder, []
    place = builder.set_grid_idx
    for order in ([0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]):
        monkeypatch.setattr(builder, "set_grid_idx", lambda self, i, j, k, order=order: place(self, i, order[j], k))
        results.append(ops.scaled_mm(x, weight, dtype=torch.float32))
    monkeypatch.undo()
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.equal(ops.scaled_mm(x, replace(weight, counters=None), dtype=torch.float32), results[0])
    assert not torch.equal(run_with(ops, replace(tiles.TABLE[0][1], fill=0), x, weight), results[0])  # order matters


def test_the_public_op_shares_no_counters_between_streams():
    assert pack_weight(torch.ones(4, 4).to(FP8), torch.ones(1), backend="triton")._weight.counters is None


@pytest.mark.parametrize(("scale_rows", "kept"), [(128, 3), (256, 3), (64, 300), (1, 300)])
def test_block_scales_are_kept_once_where_blocks_are_aligned(ops, scale_rows, kept):
    weight, matrix = random_weight(ops, 300, 256, 128, scale_rows)
    assert weight.scale.shape == (1, kept, 2)
    x = torch.randn(2, 256)
    for backend in (Reference, TritonBackend):  # the start-up check gives the reference this layout
        actual = backend.scaled_mm(ops, Activations(x), weight, dtype=torch.float32)
        assert_tight(actual, x.double() @ matrix[0].T + weight.bias)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 1:65], lambda x: x.view(-1, 72)[:, :64], lambda x: x[0, :64].expand(3, 64)]
)
def test_rows_that_tma_cannot_address_are_loaded_without_it(ops, view):
    weight, matrix = random_weight(ops, 8, 64)
    values = view(torch.randn(3, 144).to(FP8))
    actual = run_with(ops, tiles.TABLE[-1][1], Activations(values, torch.ones(len(values), 1)), weight)
    assert_tight(actual, values.double() @ matrix[0].T + weight.bias)


@pytest.mark.parametrize(("outputs", "columns"), [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)])
@pytest.mark.parametrize("group", [0, 128])
def test_llama_3_8b_fills_an_h100_from_one_row(ops, monkeypatch, outputs, columns, group):
    grids = []
    monkeypatch.setattr(ops, "launch", lambda _, grid, *args, **options: grids.append(grid))
    scale = torch.empty(1, outputs // (group or 1), columns // (group or columns))
    weight = Weight(torch.empty(1, outputs, columns, dtype=FP8), scale, None, 1, outputs, columns, group, group or 1)
    for rows in range(1, 65):
        x = Activations(torch.empty(rows, columns, dtype=FP8), torch.empty(rows, scale.shape[2]), group)
        ops.scaled_mm(x, weight)
    assert len(grids) == 64 and len(set(grids)) == 1  # one launch each, split alike
    assert torch.Size(grids[0]).numel() >= 128


@triton.jit
def descriptor_kernel(source, target):
    tl.store(target, tl.sum(source.load([0, 0])))


@triton.jit
def count_kernel(counters):
    tl.atomic_add(counters + tl.program_id(0), 1)


def test_the_hook_catches_a_planted_descriptor_or_counter(ops):
    source, target, counters = torch.ones(4, 16)[:3], torch.zeros(1), torch.zeros(4, dtype=torch.int32)[:3]
    interpreter.launch(descriptor_kernel, (1,), TensorDescriptor(source, [3, 16], [16, 1], [4, 16]), target)
    interpreter.launch(count_kernel, (3,), counters)
    with pytest.raises(Exception, match="out of bounds"):
        interpreter.launch(descriptor_kernel, (1,), TensorDescriptor(source, [4, 16], [16, 1], [4, 16]), target)
    with pytest.raises(Exception, match="out of bounds"):
        interpreter.launch(count_kernel, (4,), counters)
