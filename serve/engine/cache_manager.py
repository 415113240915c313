"""Hands out KV cache blocks, and keeps full ones so that a shared prefix is computed once."""

import hashlib
from array import array
from collections import Counter, OrderedDict

from ..runtime.sequence import Sequence


class CacheManager:
    def __init__(
        self, total: int, block_tokens: int, keep: int | None = None, share: bool = True, groups: int = 1
    ) -> None:
        """Beyond the first `keep` blocks, untouched memory is used only when no idle prefix can give way.

        Until a prefix has been reused, and so shown that they are worth keeping, half as many are kept.
        """
        self.total, self.block_tokens, self._share = total, block_tokens, share
        self.groups = groups
        self._most_kept = total if keep is None else min(keep, total)
        self._keep = total if keep is None else self._most_kept // 2
        self._touched = 0  # blocks from here on have never been used
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused but holding a prefix; the oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    def admit(self, sequence: Sequence) -> bool:
        """Give a sequence blocks for all its tokens, starting with any cached prefix, if there is room."""
        # Tokens that need logits must be computed again, and the last one always does.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        prefix = []
        for index in range(reusable // self.block_tokens):
            if (block := self._by_hash.get(self._hash(sequence, index))) is None:
                break
            prefix.append(block)
        if self._needed(sequence) - sum(block in self._users for block in prefix) > self.total - self.used:
            return False
        for block in prefix:
            self._idle.pop(block, None)
            self._keep = self._most_kept
        self._users.update(prefix)
        sequence.blocks = prefix
        sequence.offered = len(prefix)
        sequence.computed = len(prefix) * self.block_tokens
        return self.grow(sequence)

    def grow(self, sequence: Sequence, ahead: int = 0) -> bool:
        """Make room for its tokens, and for so many more."""
        missing = self._needed(sequence, ahead) - len(sequence.blocks)
        if missing > self.total - self.used:
            return False
        sequence.blocks.extend(self._take() for _ in range(missing))
        return True

    def advance(self, sequence: Sequence, count: int) -> None:
        """A step has been launched with `count` more tokens. Full blocks of known tokens can now be shared."""
        sequence.computed += count
        sequence.sent = len(sequence.blocks)
        sequence.rewound = False
        if not self._share:
            return
        full = sequence.computed // self.block_tokens
        while sequence.offered < full and (sequence.offered + 1) * self.block_tokens <= len(sequence.tokens):
            block = sequence.blocks[sequence.offered]
            digest = self._hash(sequence, sequence.offered)
            if digest not in self._by_hash:
                self._by_hash[digest] = block
                self._hash_of[block] = digest
            sequence.offered += 1

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.blocks):  # so that a prefix's tail is evicted before its head
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)
        sequence.blocks = []
        sequence.hashes = []
        sequence.computed = sequence.sent = 0

    def _needed(self, sequence: Sequence, ahead: int = 0) -> int:
        return -(-(len(sequence.tokens) + sequence.pending + ahead) // self.block_tokens)

    def _take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        elif self._touched < self._keep or not self._idle:
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hash_of.pop(block)]
        self._users[block] = 1
        return block

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        """Cryptographic, so that no prompt can be made to collide with another's."""
        while len(sequence.hashes) <= index:
            start = len(sequence.hashes) * self.block_tokens
            before = sequence.hashes[-1] if sequence.hashes else sequence.scope + bytes([sequence.long_context])
            tokens = array("i", sequence.tokens[start : start + self.block_tokens])
            sequence.hashes.append(hashlib.sha256(before + tokens.tobytes()).digest())
        return sequence.hashes[index]
