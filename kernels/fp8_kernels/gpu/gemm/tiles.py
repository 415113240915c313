"""GEMM tile sizes and designs, by row count."""

from dataclasses import dataclass, replace

from ...operands import Activations, Routing, Weight, ceil_div
from ..target import Target

ALIGNMENT = 16  # columns: with any other row length, loads go byte by byte and registers spill
MOST_FILL = 512  # so a split GEMM has fewer tiles than this, and as many counters are enough
_LEAST_SPLIT = 512  # columns: a shorter run would end before its pipeline has filled


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    fill: int = 0  # K is split until there are this many programs
    tma: int = 0  # if not 0, load through the tensor memory accelerator
    overlap: int = 0  # if not 0, keep a dot in flight while the last one's sums are promoted

    @property
    def swap(self) -> bool:
        """With under 64 rows on the left, sm_90 and sm_100 silently multiply in float16."""
        return self.m < 64

    def splits(self, tiles: int, columns: int) -> int:
        return max(min(ceil_div(self.fill, tiles), columns // _LEAST_SPLIT), 1)


# (most rows, tile). Few rows are bound by weight traffic and want many narrow programs with deep
# pipelines; many rows want the largest tile whose accumulators fit in registers.
TABLE = (
    (16, Tile(16, 64, 256, 4, 4, fill=128)),
    (32, Tile(32, 64, 256, 4, 4, fill=128)),
    (64, Tile(64, 64, 256, 4, 3, fill=128)),  # with 4 stages, a multiprocessor would hold only one
    (256, Tile(64, 128, 128, 4, 4, fill=128, tma=True)),
    (2**31, Tile(128, 128, 128, 8, 4, tma=True, overlap=True)),
)
_FLOAT32 = Tile(32, 64, 32, 8, 2)  # with no tensor cores, each thread holds its operands in registers


def problem(x: Activations, weight: Weight, routing: Routing | None) -> tuple[str, int]:
    """A GEMM's key among tuned tiles, and the row of the table that serves it."""
    rows = len(x.values) if routing is None else ceil_div(len(routing.order), weight.experts)
    regime = next(index for index, (most, _) in enumerate(TABLE) if rows <= most)
    shape = f"{weight.experts}x{weight.rows}x{weight.columns}"
    return f"{regime} {shape} group {x.group or weight.group} bytes {x.values.itemsize} {weight.data.itemsize}", regime


def candidates(x: Activations, weight: Weight, routing: Routing | None, target: Target) -> list[Tile]:
    """The tiles that only a timing can choose between. The first is the default, and no two run alike."""
    tile = TABLE[problem(x, weight, routing)[1]][1]
    others = [replace(tile, tma=not tile.tma), replace(tile, stages=3), replace(tile, stages=4)]
    if tile.n <= 64:
        others += [replace(tile, fill=fill) for fill in (0, 256, MOST_FILL)]
        others += [replace(tile, k=128, stages=6), replace(tile, n=128, k=128, fill=256)]
        others += [replace(tile, m=64, n=32, fill=0)]  # narrow enough to fill the card with no split
    else:
        others += [replace(tile, overlap=not tile.overlap), replace(tile, fill=0 if tile.fill else 128)]
        # Several of these fit one multiprocessor, and one multiplies while another promotes.
        others += [Tile(64, 128, 128, 4, 3, tma=True), Tile(64, 64, 128, 4, 4, tile.fill, tma=True)]
    distinct: dict[Tile, Tile] = {}
    for candidate in (tile, *others):
        distinct.setdefault(fit(candidate, x, weight, routing, target), candidate)
    return list(distinct.values())


def shared_memory_limit(target: Target) -> int:
    """Bytes that one program may use."""
    kib = {"sm_80": 163, "sm_90": 227, "sm_100": 227, "gfx950": 160}
    return 1024 * kib.get(target.name, 99 if target.capability else 64)


def fit(tile: Tile, x: Activations, weight: Weight, routing: Routing | None, target: Target) -> Tile:
    """Adapt a tile to the scale groups, the operands' element sizes and the card."""
    group, x_bytes, w_bytes = x.group or weight.group, x.values.itemsize, weight.data.itemsize
    if x_bytes == 4:
        return _FLOAT32
    n = tile.n
    if group:
        depth = max(group, 32)  # the least that an FP8 dot takes
    elif x_bytes == 1:
        depth = tile.k if target.capability == 90 else 128  # only sm_90 can promote inside one dot
    else:
        depth = tile.k // x_bytes
    if weight.scale_rows > 1:
        n = min(n, weight.scale_rows)
    if group and (target.operands_in_registers or weight.scale_rows == 1):  # scales take registers too
        n = min(n, 64)
    if routing is not None and target.operands_in_registers and tile.warps == 4:  # and so do gathered rows
        n = min(n, 64)
    whole_steps = group % 32 == 0  # a narrower group is masked, which TMA cannot do
    tma = tile.tma and target.tma and routing is None and whole_steps and _aligned(x)
    overlap = tile.overlap and tma and target.capability == 90 and x_bytes == 1 and depth <= 128
    stage = depth * (tile.m * x_bytes + n * w_bytes) * (2 if overlap else 1)
    widened = depth * n * x_bytes if x_bytes != w_bytes else 0
    stages = min(tile.stages if target.capability else 2, (shared_memory_limit(target) - widened - 2048) // stage)
    # A split relies on PTX's memory model, and only sm_90 has the registers to add up a wide tile's parts.
    splittable = target.capability == 90 or (target.capability and n <= 64)
    fill = min(tile.fill, MOST_FILL) if splittable else 0
    return Tile(tile.m, n, depth, tile.warps, max(stages, 1), fill, tma, overlap)


def _aligned(x: Activations) -> bool:
    """Whether the rows lie apart, each from a multiple of 16 bytes, as TMA needs."""
    stride = x.values.stride(0)
    return stride >= x.values.shape[1] and (x.values.data_ptr() | stride * x.values.itemsize) % 16 == 0
