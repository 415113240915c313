"""Decode steps without Python: recorded once per batch size, then replayed on fixed buffers.

On a GPU these are CUDA graphs. The CPU backend replays its list of C calls in the same way.
"""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from fp8_format.errors import first_line
from fp8_kernels.operands import Batch, round_up
from fp8_kernels.reference import Backend

from .batches import block_table, token_table
from .sequence import Chunk

logger = logging.getLogger(__name__)


def bucket_sizes(device: torch.device, max_sequences: int) -> list[int]:
    """A padding row costs a GPU almost nothing, and a CPU as much as a real one."""
    if device.type == "cpu":
        return list(range(1, min(max_sequences, 32) + 1))
    most = min(max_sequences, 512)
    return [*(size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most), most]


class DecodeGraphs:
    def __init__(
        self,
        ops: Backend,
        forward: Callable[[Batch], Tensor],
        sizes: list[int],
        table_width: int,
        long_offset: int,
        least: Callable[[int], int],
    ) -> None:
        self._ops, self._forward, self._long_offset = ops, forward, long_offset
        self._least = least  # over the ranks, which must all replay or none
        self.sizes = sizes  # empty once graphs are off
        most = max(sizes, default=0)
        self._tokens = token_table([], 0, round_up(most + 1, 4)).to(ops.device)  # aligned as in make_batch
        self._tables = torch.zeros(most, table_width, dtype=torch.int32, device=ops.device)
        self._starts = torch.arange(most + 1, dtype=torch.int32, device=ops.device)
        self._replays: dict[int, Callable[[], Tensor]] = {}
        self._checked: set[int] = set()

    def record_all(self) -> None:
        """The largest first, so that the others fit in its memory."""
        for size in reversed(self.sizes):
            self._tokens[:, :size] = token_table([], 0, size)
            if self.sizes:
                self._guarded(size, self._record)

    def run(self, chunks: list[Chunk]) -> Tensor | None:
        """The logits, or None if this step must run eagerly."""
        size = next((size for size in self.sizes if size >= len(chunks)), None)
        if size is None or any(len(chunk.tokens) != 1 or not chunk.logits for chunk in chunks):
            return None
        self._tokens[:, :size] = token_table(chunks, self._long_offset, size)
        tables = block_table(chunks)  # what earlier steps left around it is in range, and is never used
        self._tables[: len(chunks), : tables.shape[1]] = tables
        if size not in self._checked and not self._guarded(size, lambda size: self._check(size, len(chunks))):
            return None
        return self._replays[size]()[: len(chunks)]

    def turn_off(self, reason: str) -> None:
        logger.warning("DECODE GRAPHS ARE OFF, and decoding will be slower: %s", reason)
        self.release()

    def release(self) -> None:
        self.sizes, self._replays = [], {}

    def _batch(self, size: int) -> Batch:
        tokens, positions, angles, slots = self._tokens[:, :size]
        return Batch(tokens, positions, angles, slots, self._starts[: size + 1], self._starts[:size], self._tables, 1)

    def _record(self, size: int) -> None:
        batch = self._batch(size)
        self._replays[size] = self._ops.capture(lambda: self._forward(batch))

    def _check(self, size: int, rows: int) -> None:
        """A step only rewrites its own cache slots, so it can run twice. The same kernels give the same bits."""
        if size not in self._replays:
            self._record(size)
        eager = self._forward(self._batch(size))
        expected = eager[:rows].clone()
        eager.fill_(torch.nan)  # a backend may replay into the same buffer
        if not torch.equal(self._replays[size]()[:rows].nan_to_num(), expected.nan_to_num()):
            raise RuntimeError("its first replay differs from an eager step")
        self._checked.add(size)

    def _guarded(self, size: int, action: Callable[[int], None]) -> bool:
        fault = None
        try:
            action(size)
        except Exception as error:
            fault = first_line(error)
        if not self._least(fault is None):
            self.turn_off(f"the graph for {size} sequences failed: {fault or 'on another rank'}")
        return bool(self.sizes)
