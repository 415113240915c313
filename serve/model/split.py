"""The ranks that hold one model between them, and what an even share is. A single device is rank 0 of 1."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

from fp8_format.errors import Fp8KitError


def _alone(whole: Tensor) -> Tensor:
    return whole


class Split(NamedTuple):
    rank: int = 0
    size: int = 1
    sum: Callable[[Tensor], Tensor] = _alone  # adds up every rank's part, in place
    least: Callable[[int], int] = int  # over the ranks, for decisions that all must take alike

    def share(self, count: int, unit: int = 1) -> range:
        units = -(-count // unit)
        start = units * self.rank // self.size * unit
        stop = units * (self.rank + 1) // self.size * unit
        return range(start, min(stop, count))

    def aligned_share(self, width: int) -> range:
        """Cut at the coarsest multiple that keeps the shares within 5%, so that scale blocks stay wide."""
        for unit in (128, 64, 32, 16):
            if width % (unit * self.size) == 0 or width >= 20 * unit * self.size:
                return self.share(width, unit)
        return self.share(width, 16 if width >= 16 * self.size else 2)  # the kernels take columns in pairs

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        """With fewer KV heads than ranks, each is replicated on the ranks whose queries read it."""
        own = self.share(heads)
        per_kv_head = heads // kv_heads
        return own, range(own.start // per_kv_head, (own.stop - 1) // per_kv_head + 1)


def fits(heads: int, kv_heads: int, ranks: int) -> bool:
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def check_split(layers: Iterable[tuple[int, int]], size: int) -> None:
    """`layers` gives each attention's heads and KV heads."""
    shapes = sorted(set(layers))

    for heads, kv_heads in shapes:
        if not fits(heads, kv_heads, size):
            sizes = [str(ranks) for ranks in range(1, heads + 1) if all(fits(*shape, ranks) for shape in shapes)]
            raise Fp8KitError(
                f"{heads} attention heads with {kv_heads} key-value heads cannot be split {size} ways: "
                f"--tensor-parallel-size can be {', '.join(sizes)}"
            )
