"""What each running sequence of a per-sequence model keeps: transformers' own cache."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from fp8_kernels.operands import Batch, pieces

_PADDING = -1


class Run(NamedTuple):
    row: int
    tokens: slice  # of the batch


class States:
    def __init__(self, heads: int, width: int) -> None:
        """The most heads that a layer scores with, and the width of its keys once each head has its own."""
        self.heads = heads
        self.width = width
        self.narrowing = 1  # runs are cut into pieces as if their context were so many times as long
        self.caches: dict[int, Any] = {}  # by the sequence's row
        self.runs: list[Run] = []  # of the step that is being computed
        self.stepwise = False  # some models can go on from a state only one token at a time

    def begin(self, batch: Batch) -> None:
        """A sequence at position 0 starts afresh. Padding counts as one more."""
        starts, positions = batch.starts.tolist(), batch.positions.tolist()
        runs = zip([*batch.table_rows.tolist(), _PADDING], starts, [*starts[1:], len(positions)], strict=True)
        self.runs = []
        for row, start, end in (run for run in runs if run[1] < run[2]):
            if fresh := row == _PADDING or not positions[start]:
                self.caches.pop(row, None)
            if not self.stepwise:
                parts = pieces(start, end, (positions[end - 1] + 1) * self.narrowing)
            elif fresh:
                parts = [slice(start, end)]
            else:
                parts = [slice(token, token + 1) for token in range(start, end)]
            self.runs += [Run(row, tokens) for tokens in parts]

    def retain(self, rows: Iterable[int]) -> None:
        self.caches = {row: self.caches[row] for row in rows if row in self.caches}


def nbytes(value: Any) -> int:
    """Of the tensors in a cache, whatever its class."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(nbytes, value))
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return 0 if callable(value) else sum(map(nbytes, fields.values()))
