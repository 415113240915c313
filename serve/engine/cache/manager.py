"""Gives sequences their blocks, and keeps full ones so that a shared prefix is computed once.

One pool serves every group of layers. A local group gives up the blocks behind its window as it goes. So a prefix
can be reused only where each such group's last window is still there, and a snapshot of any states. Both are kept at
a sequence's *landmarks*, where another is likely to branch off: near the end of its prompt, and where it branched.
"""

import hashlib
from array import array
from math import ceil
from typing import TypeVar

from ...model.groups import CacheGroup, peak_blocks
from ...runtime.sequence import Sequence
from .pool import Pool
from .snapshots import Snapshots

KEPT_CONVERSATIONS = 4  # idle ones, even where that takes memory which would otherwise stay free
_TEMPLATE_TAIL = 8  # tokens at the end of a prompt that a chat template may write differently in the next turn

S = TypeVar("S", bound=Sequence)


class CacheManager:
    def __init__(
        self,
        pool: Pool,
        page: int,
        groups: list[CacheGroup],
        step_tokens: int,
        share: bool = True,
        snapshots: Snapshots | None = None,
    ) -> None:
        """A block holds `page` tokens. A model with states must have `snapshots` if it is to `share`."""
        self.pool = pool
        self.page = page
        self.groups = groups
        self.snapshots = snapshots
        self._step_tokens = step_tokens
        self._share = share
        self._local = [index for index, group in enumerate(groups) if group.window]
        self._full = [index for index, group in enumerate(groups) if not group.window]
        self._reserved = 0  # blocks that running prompts have yet to take

    @property
    def total(self) -> int:
        return self.pool.total

    @property
    def used(self) -> int:
        return self.pool.used

    def admit(self, sequence: Sequence, row: int) -> bool:
        """Start a sequence from its longest cached prefix, if there is room for its prompt at its peak."""
        known = self._known_pages(sequence)
        pages = self._reusable_pages(sequence, known)
        firsts = [self._first_page(group, pages) for group in self.groups]
        cells = self._cells(firsts, pages)
        prefix = [self._find(sequence, *divmod(cell, len(self.groups))) for cell in cells]
        held = [block for block in prefix if block is not None]
        if self._peak(sequence) - sum(map(self.pool.in_use, held)) > self.pool.free - self._reserved:
            return False
        sequence.row = row
        sequence.blocks = [0] * pages * len(self.groups)
        for cell, block in zip(cells, held, strict=True):
            self.pool.hold(block)
            sequence.blocks[cell] = block
        sequence.first_pages = firsts
        sequence.offered = pages
        sequence.computed = pages * self.page
        sequence.landmarks = sorted({pages, known, max(len(sequence.tokens) - _TEMPLATE_TAIL, 0) // self.page})
        self._reserve(sequence)
        self._keep_conversations(len(sequence.tokens))
        if pages < known:
            self._regret(sequence, known - 1)
        if self.snapshots and pages:
            self.snapshots.restore(sequence, self._hash(sequence, pages - 1))
        return True

    def filled(self, sequences: list[S]) -> list[S]:
        """Those that have no room for another token."""
        page, groups = self.page, len(self.groups)
        return [sequence for sequence in sequences if sequence.computed * groups == len(sequence.blocks) * page]

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Where a chunk that could reach `end` should stop. States can be copied only between steps, and at a page."""
        if not self.snapshots:
            return end
        for landmark in sequence.landmarks:
            if sequence.computed < landmark * self.page < end:
                return landmark * self.page
        whole_pages = end // self.page * self.page
        if sequence.computed < whole_pages and end < len(sequence.tokens):
            return whole_pages
        return end

    def grow(self, sequence: Sequence, end: int) -> bool:
        """Between steps: make room for its tokens up to `end`, if need be out of what others have reserved."""
        missing = ceil(end / self.page) * len(self.groups) - len(sequence.blocks)
        if missing <= 0:
            return True
        self._offer(sequence)
        self._snapshot(sequence)
        self._leave_behind(sequence)
        if missing > self.pool.free:
            return False
        for _ in range(missing):
            sequence.blocks.append(self.pool.take())
        if sequence.reserved or self._local:
            self._reserve(sequence)
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        """A step has been launched with `count` more tokens, none of them a guess."""
        sequence.computed += count
        sequence.sent = len(sequence.blocks)
        sequence.rewound = False
        if sequence.computed // self.page > sequence.offered:
            self._offer(sequence)

    def release(self, sequence: Sequence) -> None:
        cells = self._cells(sequence.first_pages, len(sequence.blocks) // len(self.groups))
        for cell in reversed(cells):  # so that a prefix's tail is evicted before its head
            self.pool.release(sequence.blocks[cell])
        self._keep_conversations(sequence.computed)
        if self.snapshots:
            self.snapshots.release(sequence)
        self._reserved -= sequence.reserved
        sequence.blocks = []
        sequence.hashes = []
        sequence.computed = sequence.sent = sequence.reserved = 0

    def _known_pages(self, sequence: Sequence) -> int:
        """That it has in common with an earlier sequence, whether or not they are still cached."""
        if not self._share:
            return 0
        # Tokens that need logits must be computed again, and the last one always does.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        pages = range(reusable // self.page)
        if self._full:
            unknown = (page for page in pages if not self.pool.knows((self._hash(sequence, page), self._full[0])))
            return next(unknown, len(pages))
        known = (page + 1 for page in reversed(pages) if self.pool.knows((self._hash(sequence, page), 0)))
        return next(known, 0)

    def _reusable_pages(self, sequence: Sequence, known: int) -> int:
        """The longest prefix that every group can go on from, and the states too."""
        best = 0
        unbroken = [0] * len(self.groups)  # the page from which each group has every block
        for page in range(known):
            for index, group in enumerate(self.groups):
                if self._find(sequence, page, index) is None:
                    if not group.window:
                        return best
                    unbroken[index] = page + 1
            if self.snapshots and not self.snapshots.has(self._hash(sequence, page)):
                continue
            if sequence.two_way_run((page + 1) * self.page):
                continue
            if all(unbroken[index] <= self._first_page(self.groups[index], page + 1) for index in self._local):
                best = page + 1
        return best

    def _keep_conversations(self, length: int) -> None:
        self.pool.keep_at_least(KEPT_CONVERSATIONS * peak_blocks(self.groups, length, 1, self.page))

    def _regret(self, sequence: Sequence, page: int) -> None:
        digest = self._hash(sequence, page)
        for index in range(len(self.groups)):
            self.pool.regret((digest, index))
        if self.snapshots:
            for digest in sequence.hashes[sequence.offered : page + 1]:
                self.snapshots.pool.regret(digest)

    def _offer(self, sequence: Sequence) -> None:
        """Full blocks can be shared once the host knows their tokens."""
        full = min(sequence.computed, len(sequence.tokens)) // self.page
        if self._share:
            groups = len(self.groups)
            for page in range(sequence.offered, full):
                digest = self._hash(sequence, page)
                for index in range(groups):
                    self.pool.label(sequence.blocks[page * groups + index], (digest, index))
        sequence.offered = full

    def _snapshot(self, sequence: Sequence) -> None:
        """Before a step and not after the last, since by now the host knows every token that led to the state."""
        pages = sequence.offered
        if not (self.snapshots and pages and sequence.computed == pages * self.page):
            return
        if pages in sequence.landmarks:
            self.snapshots.save(sequence, self._hash(sequence, pages - 1))
        else:
            self.snapshots.follow(sequence, self._hash(sequence, pages - 1))

    def _leave_behind(self, sequence: Sequence) -> None:
        """It keeps the window before its last full page, from which a next turn goes on."""
        for index in self._local:
            group = self.groups[index]
            first = self._first_page(group, sequence.offered)
            for page in range(sequence.first_pages[index], first):
                wanted = any(self._first_page(group, mark) <= page < mark for mark in sequence.landmarks)
                self.pool.release(sequence.blocks[page * len(self.groups) + index], doubtful=not wanted)
            sequence.first_pages[index] = first

    def _reserve(self, sequence: Sequence) -> None:
        """What its prompt has yet to take. That falls short if it leaves a block behind which another still uses."""
        reserved = max(ceil(len(sequence.tokens) / self.page) * len(self.groups) - len(sequence.blocks), 0)
        if reserved:
            held = len(sequence.blocks) - sum(sequence.first_pages)
            reserved = min(reserved, self._peak(sequence) - held)
        self._reserved += reserved - sequence.reserved
        sequence.reserved = reserved

    def _peak(self, sequence: Sequence) -> int:
        return peak_blocks(self.groups, len(sequence.tokens), self._step_tokens, self.page)

    def _first_page(self, group: CacheGroup, page: int) -> int:
        """That is read from this page on."""
        return group.oldest_seen(page * self.page) // self.page

    def _cells(self, firsts: list[int], pages: int) -> list[int]:
        """The places in a sequence's blocks that it holds, if each group starts at its page of `firsts`."""
        groups = len(firsts)
        cells = [range(first * groups + index, pages * groups, groups) for index, first in enumerate(firsts)]
        return sorted(cell for group in cells for cell in group)

    def _find(self, sequence: Sequence, page: int, group: int) -> int | None:
        return self.pool.find((self._hash(sequence, page), group))

    def _hash(self, sequence: Sequence, page: int) -> bytes:
        """Cryptographic, so that no prompt can be made to collide with another's."""
        while len(sequence.hashes) <= page:
            start = len(sequence.hashes) * self.page
            before = sequence.hashes[-1] if sequence.hashes else sequence.scope + bytes([sequence.long_context])
            tokens = array("i", sequence.tokens[start : start + self.page])
            hashed = hashlib.sha256(before + tokens.tobytes())
            for placed in sequence.images:  # their tokens are the same for any picture of their size
                if start <= placed.start < start + self.page:
                    hashed.update(placed.digest + array("i", [placed.start]).tobytes())
            sequence.hashes.append(hashed.digest())
        return sequence.hashes[page]
