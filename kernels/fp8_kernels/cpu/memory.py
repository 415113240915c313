"""Memory for weights and the KV cache, mapped apart from the heap so that neither fragments it."""

import contextlib
import math
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # address space: a page costs memory only once it is written


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(dtype).view(shape)


class Arena:
    """Lays weights end to end on huge pages: a decode step streams them with few TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """What is stored inside is overwritten by what is stored later."""
        free = self._free
        try:
            yield
        finally:
            self._free = free

    def store(self, tensor: Tensor) -> Tensor:
        """A contiguous copy, aligned to a cache line."""
        if tensor.nbytes > len(self._free):
            self._free = lazy_zeros((max(tensor.nbytes, _CHUNK_BYTES),), torch.uint8, huge_pages=True)
        copy = self._free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._free = self._free[tensor.nbytes + -tensor.nbytes % 64 :]
        return copy.copy_(tensor)
