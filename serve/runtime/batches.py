"""From a step's chunks to the tensors that the ops take.

The device keeps each running sequence's position, last token and cache blocks in one row of a table.
A step sends it, and the other ranks, only what has changed, so its cost does not grow with the context.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8_kernels.operands import PAGE, Batch, round_up

from ..model.images.encoded import describe_images
from ..parallel.step import StepInput, StepShape
from .sequence import PENDING, Chunk
from .transfers import upload

# The table's columns. The blocks start on 16 bytes.
_POSITION, _ANGLE_SHIFT, _TOKEN, _BLOCKS = 0, 1, 2, 4


class SequenceTable:
    def __init__(
        self, device: torch.device, rows: int, groups: int, pages: int, long_offset: int, shifted: bool = False
    ) -> None:
        """`long_offset` is the row of the rotary table where a long context's angles start; 0 if they are the same.

        `shifted` if an image moves the angles of the tokens after it.
        """
        self._shifted = shifted or bool(long_offset)
        self._device, self._long_offset, self._padding_row = device, long_offset, rows
        self._groups, self._pages = groups, round_up(pages, 4)
        self._table = torch.zeros(rows + 1, _BLOCKS + groups * self._pages, dtype=torch.int32, device=device)
        self._table[self._padding_row, _BLOCKS:].fill_(-1)  # so that its slots are negative
        self._block_tables = self._table[:, _BLOCKS:].unflatten(1, (groups, -1)).transpose(0, 1)
        firsts = _BLOCKS + self._pages * torch.arange(groups, dtype=torch.int32, device=device)[:, None]
        # On a CPU the same expressions run on NumPy's view of the table, where a call costs less than torch's.
        self._on_cpu = device.type == "cpu"
        table: Any = self._table.numpy() if self._on_cpu else self._table
        self._positions, self._shifts, self._tokens = (table[:, at] for at in (_POSITION, _ANGLE_SHIFT, _TOKEN))
        self._cells = table.reshape(-1)
        self._group_columns: Any = firsts.numpy() if self._on_cpu else firsts

    def describe(self, chunks: list[Chunk]) -> StepInput:
        tokens, rows, wanted, cells, values = (list[int]() for _ in range(5))
        stride = self._table.stride(0)
        has_images = False
        for run, start, blocks, logits, long_context, row, sent, rewound, images, _ in chunks:
            row = len(rows) if row is None else row
            tokens += run
            rows.append(row)
            if logits == 1:  # by far the commonest, and a range would double this loop's time
                wanted.append(len(tokens) - 1)
            else:
                wanted += range(len(tokens) - logits, len(tokens))
            if rewound or not sent:
                cells += row * stride + _POSITION, row * stride + _ANGLE_SHIFT
                values += start, self._long_offset * long_context + sum(placed.image.shift for placed in images)
            if images and start < images[-1].end:
                has_images = True
            if sent < len(blocks):
                first, groups = row * stride + _BLOCKS, self._groups
                cells += [first + index % groups * self._pages + index // groups for index in range(sent, len(blocks))]
                values += blocks[sent:]
        lengths = [len(chunk.tokens) for chunk in chunks]
        columns = tokens, lengths, rows, wanted, cells, values
        step = StepInput(*(np.fromiter(column, np.int32, len(column)) for column in columns))
        if not has_images:
            return step
        found = describe_images((chunk.start, len(chunk.tokens), chunk.images) for chunk in chunks)
        return step._replace(**{f"image_{name}": array for name, array in found._asdict().items()})

    def advance(self, step: StepInput, shape: StepShape, decode: bool) -> tuple[Batch, Tensor]:
        """Apply the step's changes and move its sequences on. Returns its batch and wanted rows, padded to `shape`."""
        arrays = [step.cells, step.values, *_padded_columns(step, shape, self._padding_row)]
        sent: list[Any] = arrays if self._on_cpu else upload(self._device, *arrays)
        cells, values, tokens, owners, offsets, rows, lengths, starts, wanted = sent
        if len(step.cells):
            self._cells[cells] = values
        if PENDING in step.tokens:
            tokens = tokens + (tokens == PENDING) * (self._tokens[owners] - PENDING)
        positions = self._positions[owners] + offsets
        angles = positions + self._shifts[owners] if self._shifted else positions
        places = owners * self._table.stride(0) + positions // PAGE + self._group_columns
        slots = self._cells[places] * PAGE + positions % PAGE
        self._positions[rows] += lengths
        columns = [tokens, positions, angles, slots, starts, rows]
        if self._on_cpu:
            columns, wanted = list(map(torch.from_numpy, columns)), torch.from_numpy(wanted)
        tokens, positions, angles, slots, starts, rows = columns
        longest_run = 1 if decode else max(shape.tokens, 2)
        return Batch(tokens, positions, angles, slots, starts, rows, rows, self._block_tables, longest_run), wanted

    def remember(self, rows: Tensor, tokens: Tensor) -> None:
        """Drawn tokens, which the next step reads in place of PENDING."""
        self._table[:, _TOKEN][rows] = tokens.int()


def _padded_columns(step: StepInput, shape: StepShape, padding_row: int) -> list[np.ndarray]:
    """Each token with its row and its offset in its run; each run's row, length and start; the wanted tokens."""
    lengths, starts = _padded(step.lengths, shape.sequences, 0), np.zeros(shape.sequences + 1, np.int32)
    lengths.cumsum(out=starts[1:])
    offsets = np.arange(len(step.tokens), dtype=np.int32) - starts[:-1].repeat(lengths)
    return [
        _padded(step.tokens, shape.tokens, 0),
        _padded(step.rows.repeat(step.lengths), shape.tokens, padding_row),
        _padded(offsets, shape.tokens, 0),
        _padded(step.rows, shape.sequences, padding_row),
        lengths,
        starts,
        _padded(step.wanted, shape.logits, 0),
    ]


def _padded(array: np.ndarray, length: int, value: int) -> np.ndarray:
    return array if len(array) == length else np.concatenate([array, np.full(length - len(array), value, np.int32)])


def make_batch(
    chunks: list[Chunk], long_offset: int, device: torch.device, groups: int = 1
) -> tuple[Batch, Tensor | None]:
    """A batch with a table of its own, and the rows that need logits unless all do."""
    pages = max(len(chunk.blocks) for chunk in chunks) // groups
    table = SequenceTable(device, len(chunks), groups, pages, long_offset)
    step = table.describe(chunks)
    batch, wanted = table.advance(step, step.shape, decode=len(step.tokens) == len(chunks))
    return batch, None if len(wanted) == len(step.tokens) else wanted
