"""What has been made of recent images."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

Key = tuple[bytes, bytes]  # a client's scope, and the digest of an image's content
T = TypeVar("T")


class ImageCache(Generic[T]):
    """Drops the least recently used beyond its `capacity` in bytes. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[Key, tuple[T, int]] = OrderedDict()  # each with its size
        self._lock = threading.Lock()
        self.size = 0

    def get(self, key: Key) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def take(self, key: Key) -> T | None:
        with self._lock:
            return self._remove(key)

    def put(self, key: Key, value: T, size: int) -> None:
        with self._lock:
            if size > self._capacity or key in self._entries:
                return
            while self.size + size > self._capacity:
                self._remove(next(iter(self._entries)))
            self._entries[key] = value, size
            self.size += size

    def _remove(self, key: Key) -> T | None:
        value, size = self._entries.pop(key, (None, 0))
        self.size -= size
        return value
