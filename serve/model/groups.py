"""Layers that look equally far back share a table of blocks. This is all that the scheduler knows of them."""

from math import ceil
from typing import NamedTuple


class CacheGroup(NamedTuple):
    window: int = 0  # a token sees this many positions, its own included; 0 is all
    chunked: bool = False  # the window starts again at each multiple of its length

    def oldest_seen(self, position: int) -> int:
        if not self.window:
            return 0
        if self.chunked:
            return position // self.window * self.window
        return max(position - self.window + 1, 0)


def peak_blocks(groups: list[CacheGroup], length: int, step_tokens: int, page: int) -> int:
    """The most blocks that a sequence holds at once on its way to `length` tokens.

    A local group holds the pages that a step writes, and the window before the first of them.
    """
    whole = ceil(length / page)
    written = ceil((page - 1 + step_tokens) / page)
    blocks = 0
    for group in groups:
        if group.window:
            blocks += min(ceil((group.window - 1) / page) + written, whole)
        else:
            blocks += whole
    return blocks
