"""Keeps resident memory at what is really in use."""

import contextlib
import ctypes


def release_heap() -> None:
    """Hand freed buffers back to the system. glibc keeps any that lie below a live allocation."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
