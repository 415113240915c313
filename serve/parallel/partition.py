"""Which rows and columns of the model one rank holds. A single device is rank 0 of 1."""

from dataclasses import dataclass

from fp8_format.errors import Fp8KitError
from fp8_format.models.architecture import Architecture


@dataclass(frozen=True)
class Partition:
    architecture: Architecture
    rank: int = 0
    size: int = 1

    def __post_init__(self) -> None:
        a = self.architecture
        sizes = [
            size
            for size in range(1, min(a.heads, a.vocab, *((width + 1) // 2 for width in a.mlp_widths)) + 1)
            if a.heads % size == 0 and (a.kv_heads % size == 0 or size % a.kv_heads == 0)
        ]
        if self.size not in sizes:
            raise Fp8KitError(
                f"{a.heads} attention heads with {a.kv_heads} key-value heads cannot be split {self.size} ways: "
                f"--tensor-parallel-size can be {', '.join(map(str, sizes))}"
            )

    @property
    def heads(self) -> range:
        return self.share(self.architecture.heads)

    @property
    def kv_heads(self) -> range:
        """With fewer of them than ranks, each is replicated on the ranks whose queries read it."""
        per_kv_head = self.architecture.heads // self.architecture.kv_heads
        return range(self.heads.start // per_kv_head, (self.heads.stop - 1) // per_kv_head + 1)

    @property
    def qkv_rows(self) -> list[range]:
        """Of the fused matrix, in the order q, k, v."""
        a = self.architecture
        if a.qkv_interleaved:
            runs = [range(3 * head + part, 3 * head + part + 1) for part in range(3) for head in self.heads]
        else:
            runs = [self.heads, _shifted(self.kv_heads, a.heads), _shifted(self.kv_heads, a.heads + a.kv_heads)]
        return [self.head_rows(run) for run in runs]

    def head_rows(self, heads: range) -> range:
        return range(heads.start * self.architecture.head_dim, heads.stop * self.architecture.head_dim)

    def mlp_share(self, width: int) -> range:
        """Cut at the coarsest multiple that keeps the shares within 5%, so that scale blocks stay wide."""
        units = [
            unit for unit in (128, 64, 32, 16) if width % (unit * self.size) == 0 or width >= 20 * unit * self.size
        ]
        return self.share(width, units[0] if units else 16 if width >= 16 * self.size else 2)

    def up_rows(self, width: int) -> list[range]:
        share = self.mlp_share(width)
        return [share, _shifted(share, width)] if self.architecture.family.gated else [share]

    def share(self, count: int, unit: int = 1) -> range:
        units = -(-count // unit)
        return range(units * self.rank // self.size * unit, min(units * (self.rank + 1) // self.size * unit, count))


def _shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)
