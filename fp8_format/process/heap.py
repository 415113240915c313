"""Keeps resident memory at what is really in use."""

import atexit
import contextlib
import ctypes
import gc
import os
from collections.abc import Iterator


def release_heap() -> None:
    """Hand freed buffers back to the system. glibc keeps any that lie below a live allocation."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def keep_few_kernels() -> None:
    """torch keeps a megabyte for each of the last 1,024 shapes of bfloat16 product, and each expert brings its own.

    Its two caches read their sizes once, at their first use.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """Importing torch and transformers makes a million objects that last, which Python would walk again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
    gc.freeze()  # a full collection would still stall a step
    atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
