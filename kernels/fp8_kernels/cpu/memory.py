"""Memory for weights, the KV cache and results, mapped apart from the heap so that none of them fragments it."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

_CHUNK_BYTES = 256 << 20  # address space: a page costs memory only once it is written


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, huge_pages: bool = False) -> Tensor:
    memory = _map(math.prod(shape) * dtype.itemsize)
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

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Aligned to a cache line."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = lazy_zeros((max(size, _CHUNK_BYTES),), torch.uint8, huge_pages=True)
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken.view(dtype).view(shape)

    def store(self, tensor: Tensor) -> Tensor:
        """A contiguous copy."""
        return tensor.contiguous() if tensor.is_meta else self.empty(tensor.shape, tensor.dtype).copy_(tensor)


class Pool:
    """Lends blocks to tensors, and takes each back when its storage dies.

    The heap would hand a large block back to the system, and the next prefill would fault its pages in again.
    """

    def __init__(self, heap_bytes: int = 0) -> None:
        """A tensor of up to `heap_bytes` comes from the heap, which keeps small blocks itself."""
        self._heap_bytes = heap_bytes
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)  # by size, a power of two
        self._blocks: dict[int, torch.UntypedStorage] = {}  # by address

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes() for block in self._blocks.values())

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        count = math.prod(shape)
        if count * dtype.itemsize <= self._heap_bytes:
            return torch.empty(shape, dtype=dtype)
        size = max(1 << (count * dtype.itemsize - 1).bit_length(), mmap.PAGESIZE)
        try:
            block = self._free[size].pop()
        except IndexError:
            block = _map(size)
            whole = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
            self._blocks[whole.data_ptr()] = whole
        loan = memoryview(block)  # the storage holds the only reference
        weakref.finalize(loan, self._free[size].append, block)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(shape)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements, in a tensor that does not keep a block from being lent again."""
        storage = tensor.untyped_storage()
        storage = self._blocks.get(storage.data_ptr(), storage)
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
