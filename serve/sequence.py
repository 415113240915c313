"""What the scheduler knows of a sequence, and what it asks the runner to compute."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    unscored: range = range(0)  # prompt positions whose logits are still wanted
    long_context: bool = False  # LongRoPE: its cache holds other rotations
    computed: int = 0  # tokens whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of each full block, with all before it


class Chunk(NamedTuple):
    """The next tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]
    logits: int  # how many of the last tokens need logits
    long_context: bool = False
