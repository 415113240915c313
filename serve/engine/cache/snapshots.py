"""Copies of recurrent states in spare rows, under the hash of the prefix that led to them.

A state cannot be wound back, so a prefix is reusable only where a copy was made. Some are made at a sequence's
landmarks. One more follows the sequence from page to page, and so is near the end of its answer when that comes.
"""

from ...runtime.sequence import Sequence
from .pool import Pool


class Snapshots:
    def __init__(self, first_row: int, count: int, keep: int | None = None) -> None:
        """`keep` is as for a `Pool`."""
        self._first_row = first_row
        self.pool = Pool(count, keep)
        self._following: dict[Sequence, int] = {}
        self._copies: list[tuple[int, int]] = []

    def take_copies(self) -> list[tuple[int, int]]:
        """Rows to copy, as (from, to). They must be made in this order, and before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def has(self, digest: bytes) -> bool:
        return self.pool.find(digest) is not None

    def restore(self, sequence: Sequence, digest: bytes) -> None:
        place = self.pool.find(digest)
        assert place is not None
        self._copies.append((self._first_row + place, sequence.row))

    def save(self, sequence: Sequence, digest: bytes) -> None:
        """To stay, until it is the least recently used."""
        place = self.pool.find(digest)
        if place is not None and not self.pool.in_use(place):
            self.pool.hold(place)
        elif self.pool.free:
            place = self.pool.take()
            self._fill(place, sequence, digest)
        else:
            return
        self.pool.release(place)

    def follow(self, sequence: Sequence, digest: bytes) -> None:
        """In place of its last such copy. These get half of the rows, or a full batch would evict all others."""
        if self.has(digest):
            return
        if sequence not in self._following:
            if self.pool.used >= self.pool.total // 2:
                return
            self._following[sequence] = self.pool.take()
        self._fill(self._following[sequence], sequence, digest)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._following:
            self.pool.release(self._following.pop(sequence))

    def _fill(self, place: int, sequence: Sequence, digest: bytes) -> None:
        self.pool.label(place, digest)
        self._copies.append((sequence.row, self._first_row + place))
