"""The message that the leader sends the other ranks for each step. A lone rank computes from it too."""

from typing import NamedTuple

import numpy as np


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    logits: int

    @property
    def decode(self) -> bool:
        return self.tokens == self.sequences == self.logits


class StepInput(NamedTuple):
    """All that a rank needs to compute a step. The arrays are int32."""

    tokens: np.ndarray  # [T]
    lengths: np.ndarray  # [S] each sequence's run of tokens
    rows: np.ndarray  # [S] each sequence's row of the table
    wanted: np.ndarray  # the tokens that need logits
    cells: np.ndarray  # the cells of the table that change,
    values: np.ndarray  # and what they become
    held: np.ndarray = np.empty(0, np.int32)  # the rows whose own states are still needed
    copies: np.ndarray = np.empty(0, np.int32)  # rows of states to copy first, in order: from, to, from, to...
    # The fields of an ImageInput.
    image_tokens: np.ndarray = np.empty(0, np.int32)
    image_rows: np.ndarray = np.empty(0, np.int32)
    image_places: np.ndarray = np.empty(0, np.int32)
    image_horizons: np.ndarray = np.empty(0, np.int32)

    @property
    def shape(self) -> StepShape:
        return StepShape(len(self.tokens), len(self.rows), len(self.wanted))
