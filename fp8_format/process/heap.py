"""Keeps resident memory at what is really in use."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator


def release_heap() -> None:
    """Hand freed buffers back to the system. glibc keeps any that lie below a live allocation."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """Importing torch and transformers makes a million objects that last, which Python would walk again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.freeze()  # a full collection would still stall a step, and the exit
