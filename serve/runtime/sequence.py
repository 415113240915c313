"""What the scheduler knows of a sequence, and what it asks the runner to compute."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the scheduler needs no torch
    from ..model.images.encoded import PlacedImage

PENDING = -1  # stands for a token that the device has drawn and the host has yet to read
SCORED_ROWS = 256  # prompt tokens that get logits in one step: each is a row of the whole vocabulary


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    unscored: range = range(0)  # prompt positions whose logits are still wanted
    long_context: bool = False  # beyond the architecture's `short_context`, so its cached keys differ
    pending: int = 0  # tokens that follow `tokens`, and that only the device knows so far
    scope: bytes = b""  # what is cached is shared only between sequences of one scope
    cached_tokens: int | None = None  # that a shared prefix supplied when it was first admitted
    images: "tuple[PlacedImage, ...]" = ()  # of the prompt, in order
    leading: int = 0  # only so many of its highest logits can matter to a draw; with 0, all can
    # While it runs:
    row: int = 0  # of the device's tables
    computed: int = 0  # tokens whose keys and values are in the cache, or on their way there
    blocks: list[int] = field(default_factory=list)  # page by page, with one for each group
    first_pages: list[int] = field(default_factory=list)  # of each group: the blocks before are no longer its own
    reserved: int = 0  # blocks that are set aside for the rest of its prompt
    landmarks: list[int] = field(default_factory=list)  # in pages: where another sequence is likely to branch off
    sent: int = 0  # blocks that its row holds
    rewound: bool = False  # its row's position has run on past guesses that were wrong
    offered: int = 0  # pages that have been offered for sharing
    hashes: list[bytes] = field(default_factory=list)  # of each full page, with all before it

    def two_way_run(self, end: int) -> range | None:
        """The tokens of an image that all see each other, if a chunk or a prefix that ends here would part them."""
        for placed in self.images:
            for run in placed.image.two_way:
                if run.start < end - placed.start < run.stop:
                    return range(placed.start + run.start, placed.start + run.stop)
        return None


class Chunk(NamedTuple):
    """The next tokens of one sequence."""

    tokens: list[int]
    start: int  # the position of the first
    blocks: list[int]  # page by page, with one for each group
    logits: int  # how many of the last tokens need logits
    long_context: bool = False
    row: int | None = None  # of the device's tables; by default its place in the step
    sent: int = 0  # blocks that the row holds already; with 0, the row is set up afresh
    rewound: bool = False  # the row's position must be set back to `start`
    images: "tuple[PlacedImage, ...]" = ()  # all of its sequence's
    leading: int = 0  # as its sequence's
