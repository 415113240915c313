"""Launches the GEMM: its grid, its descriptors and the scratch space of a split."""

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from ...operands import Activations, Routing, Weight, ceil_div, round_up
from ..launcher import Launcher
from . import tiles
from .kernel import scaled_mm_kernel


def scaled_mm(ops: Launcher, x: Activations, weight: Weight, routing: Routing | None, out: Tensor) -> None:
    (rows, width), pairs = x.values.shape, len(out)
    if not pairs:
        return
    key, regime = tiles.problem(x, weight, routing)
    tile = tiles.fit(ops.tuned.get(key, tiles.TABLE[regime][1]), x, weight, routing, ops.target)
    # Routing stays on the device, so the grid covers the worst case: a part-filled tile per expert.
    row_tiles = min(ceil_div(pairs, tile.m) + weight.experts - 1, pairs)
    programs = row_tiles * ceil_div(weight.rows, tile.n)
    splits = tile.splits(programs, width)
    partials = counters = None
    if tile.fill:  # passed even when unused, so that all shapes share one compiled kernel
        partials = ops.empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
        counters = weight.counters
        if counters is None:
            counters = (torch.zeros if splits > 1 else torch.empty)(tile.fill, dtype=torch.int32, device=ops.device)
    values: Tensor | TensorDescriptor = x.values
    data: Tensor | TensorDescriptor = ops.readable(weight.data)
    if tile.tma:  # a descriptor is passed by value, so a graph keeps its own copy
        values = TensorDescriptor.from_tensor(x.values, [tile.m, tile.k])
        data = TensorDescriptor.from_tensor(weight.data[0], [tile.n, tile.k])
    ops.launch(
        scaled_mm_kernel,
        (programs, splits),
        *(values, x.scale, data, weight.scale, weight.bias, out),
        *((None, None) if routing is None else (routing.order, routing.starts)),
        *(partials, counters, pairs, pairs // rows, row_tiles),
        *(1 if x.scale is None else x.scale.shape[1], weight.scale.shape[2]),
        *(weight.rows, round_up(width, tiles.ALIGNMENT) if x.padded else width),
        *(x.values.stride(0), weight.data.stride(1)),
        EXPERTS=weight.experts,
        EXPERT_SLOTS=next_power_of_2(weight.experts),
        GROUP=x.group or weight.group,
        SCALE_ROWS=weight.scale_rows,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        SWAP=tile.swap,
        TMA=bool(tile.tma),
        OVERLAP=bool(tile.overlap),
        num_stages=tile.stages,
        **ops.target.warp_options(tile.warps),
    )
