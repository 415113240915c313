"""Numbered places in a cache: blocks, or rows of states. One that has a key outlasts its users, until it is needed."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class Pool:
    def __init__(self, total: int, keep: int | None = None) -> None:
        """With `keep`, memory costs nothing until it is touched, so only so many idle places are kept in its stead."""
        self.total = total
        self._keep = self._keep_doubtful = total if keep is None else keep
        self.touched = 0  # places from here on have never been used
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []
        # Unused, but with a key. The oldest come first, and all the doubtful give way before any other.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._doubtful: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        self._evictions = 0  # of idle places
        # Evicted keys. For an idle one, its value plus `_evictions` is the `keep` that would have saved it until now.
        self._lost: OrderedDict[Hashable, int | None] = OrderedDict()

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.total - len(self._users)

    def in_use(self, place: int) -> bool:
        return place in self._users

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)

    def knows(self, key: Hashable) -> bool:
        """Whether it has this key, or had it lately."""
        return key in self._by_key or key in self._lost

    def keep_at_least(self, count: int) -> None:
        self._keep = max(self._keep, count)

    def regret(self, key: Hashable) -> None:
        """Somebody came back for it. If it was evicted, twice what would have saved it is kept from now on."""
        shortfall = self._lost.get(key)
        if shortfall is not None:
            self.keep_at_least(2 * (shortfall + self._evictions))

    def take(self) -> int:
        """One must be free."""
        exhausted = self.touched == self.total
        if self._blank:
            place = self._blank.pop()
        elif self._doubtful and (exhausted or len(self._doubtful) > self._keep_doubtful):
            place, _ = self._doubtful.popitem(last=False)
            self._evict(place, None)
        elif exhausted or len(self._idle) > self._keep:
            self._evictions += 1
            place, _ = self._idle.popitem(last=False)
            self._evict(place, len(self._idle) + 1 - self._evictions)
        else:
            place = self.touched
            self.touched += 1
        self._users[place] = 1
        return place

    def hold(self, place: int) -> None:
        """One more user for a place that was found."""
        self._idle.pop(place, None)
        self._doubtful.pop(place, None)
        self._users[place] += 1

    def label(self, place: int, key: Hashable) -> None:
        """What a place in use now holds. An older copy of that is forgotten."""
        self._unlabel(place)
        older = self._by_key.get(key)
        if older is not None:
            self.hold(older)
            self._unlabel(older)
            self.release(older)
        self._lost.pop(key, None)
        self._by_key[key] = place
        self._key_of[place] = key

    def release(self, place: int, doubtful: bool = False) -> None:
        """`doubtful` if it is unlikely to be wanted again."""
        self._users[place] -= 1
        if self._users[place]:
            return
        del self._users[place]
        if place not in self._key_of:
            self._blank.append(place)
        elif doubtful:
            self._doubtful[place] = None
        else:
            self._idle[place] = None

    def _unlabel(self, place: int) -> None:
        if place in self._key_of:
            del self._by_key[self._key_of.pop(place)]

    def _evict(self, place: int, shortfall: int | None) -> None:
        self._lost[self._key_of[place]] = shortfall
        if len(self._lost) > self.total:
            self._lost.popitem(last=False)
        self._unlabel(place)
