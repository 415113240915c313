"""From a step's chunks to the tensors that the ops take."""

import numpy as np
import torch
from torch import Tensor

from fp8_kernels.operands import PAGE, Batch, round_up

from .sequence import Chunk


def token_table(chunks: list[Chunk], long_offset: int, rows: int) -> Tensor:
    """[4, rows]: tokens, positions, angles and slots. Extra rows are padding, which writes no cache."""
    columns = [
        (
            token,
            position,
            position + long_offset * chunk.long_context,
            chunk.blocks[position // PAGE] * PAGE + position % PAGE,
        )
        for chunk in chunks
        for position, token in enumerate(chunk.tokens, chunk.start)
    ]
    columns += [(0, 0, 0, -1)] * (rows - len(columns))
    return torch.from_numpy(np.array(columns, dtype=np.int32).T.copy())


def block_table(chunks: list[Chunk]) -> Tensor:
    table = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), dtype=np.int32)
    for row, chunk in zip(table, chunks, strict=True):
        row[: len(chunk.blocks)] = chunk.blocks
    return torch.from_numpy(table)


def make_batch(chunks: list[Chunk], long_offset: int, device: torch.device) -> tuple[Batch, Tensor | None]:
    """The batch, and the rows that need logits unless all do."""
    lengths = [len(chunk.tokens) for chunk in chunks]
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    count = sum(lengths)
    # Rows start on 16 bytes, as Triton compiles a kernel again for a pointer that does not.
    tokens, positions, angles, slots = token_table(chunks, long_offset, round_up(count, 4)).to(device)[:, :count]
    tables = block_table(chunks).to(device)
    rows = torch.arange(len(chunks), dtype=torch.int32, device=device)
    batch = Batch(tokens, positions, angles, slots, torch.from_numpy(starts).to(device), rows, tables, max(lengths))
    wanted = [
        row for chunk, end in zip(chunks, starts[1:].tolist(), strict=True) for row in range(end - chunk.logits, end)
    ]
    return batch, None if len(wanted) == len(tokens) else torch.tensor(wanted, dtype=torch.long, device=device)
