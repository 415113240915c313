"""GEMM tile sizes, by row count."""

import itertools
from dataclasses import dataclass, replace

from ..operands import Activations, Routing, Weight, ceil_div
from .target import Target


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int

    @property
    def swap(self) -> bool:
        """With under 64 rows on the left, sm_90 and sm_100 silently multiply in float16."""
        return self.m < 64


# (most rows, tile). Few rows are bound by weight traffic and want many narrow programs with deep
# pipelines; many rows want the largest tile whose two accumulators fit in registers.
TABLE = (
    (16, Tile(16, 64, 256, 4, 4)),
    (32, Tile(32, 64, 256, 4, 4)),
    (64, Tile(64, 64, 256, 4, 4)),
    (256, Tile(64, 128, 128, 4, 4)),
    (2**31, Tile(128, 128, 128, 8, 4)),
)


def problem(x: Activations, weight: Weight, routing: Routing | None) -> tuple[str, int]:
    """A GEMM's key among tuned tiles, and the row of the table that serves it."""
    rows = len(x.values) if routing is None else ceil_div(len(routing.order), weight.experts)
    regime = next(index for index, (most, _) in enumerate(TABLE) if rows <= most)
    shape = f"{weight.experts}x{weight.rows}x{weight.columns}"
    return f"{regime} {shape} group {x.group or weight.group} bytes {x.values.itemsize} {weight.data.itemsize}", regime


def candidates(x: Activations, weight: Weight, routing: Routing | None, target: Target) -> list[Tile]:
    """The tiles that only a timing can choose between. The first is the default."""
    tile = TABLE[problem(x, weight, routing)[1]][1]
    widths, depths = (64, 128, 256)[: 2 + (tile.m >= 128)], (128, 256)[: 1 + (tile.m <= 64)]
    others = (replace(tile, n=n, k=k, stages=stages) for n, k, stages in itertools.product(widths, depths, (3, 5)))
    return [tile, *others]


def shared_memory_limit(target: Target) -> int:
    """Bytes that one program may use."""
    kib = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx950": 160}
    return 1024 * kib.get(target.name, 99 if target.capability else 64)


def fit(tile: Tile, target: Target, group: int, x_bytes: int, w_bytes: int) -> Tile:
    """Adapt a tile to the scale groups, the operands' element sizes and the card."""
    if group:
        depth = max(group, 32)  # the least that an FP8 dot takes
        tile = replace(tile, n=min(tile.n, 64)) if target.operands_in_registers else tile
    elif x_bytes == 1:
        depth = tile.k if target.capability == 90 else 128  # only sm_90 can promote inside one dot
    else:
        depth = tile.k // x_bytes
    stage = depth * (tile.m * x_bytes + tile.n * w_bytes)
    widened = depth * tile.n * x_bytes if x_bytes != w_bytes else 0
    stages = min(tile.stages if target.capability else 2, (shared_memory_limit(target) - widened - 2048) // stage)
    return replace(tile, k=depth, stages=max(stages, 1))
