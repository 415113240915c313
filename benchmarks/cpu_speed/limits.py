"""The most tokens a second that this machine's memory and multipliers allow."""

import ctypes
import itertools
import subprocess
from functools import partial
from pathlib import Path

import torch

from fp8_format.models.inventory import Inventory
from fp8_kernels.cpu.memory import lazy_zeros
from serve.model.model import ModelSpec

from ..harness import seconds
from .cases import Case

_FLAGS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512bw": ["-mavx512f"],
    "avx512": ["-mavx512bf16"],
    "amx": ["-mavx512bf16"],
}
_READ_BYTES = 1000 << 20  # far more than a cache holds


class Machine:
    def __init__(self, isa: str, scratch: Path) -> None:
        library, source = scratch / "limits.so", Path(__file__).with_name("limits.c")
        subprocess.run(["cc", "-O2", "-fopenmp", "-fPIC", "-shared", *_FLAGS[isa], source, "-o", library], check=True)
        self._isa = isa
        self._loops = ctypes.CDLL(str(library))
        self._loops.multiply.restype = ctypes.c_int64
        self._memory = lazy_zeros((_READ_BYTES,), torch.uint8, huge_pages=True).fill_(1)

    def bytes_a_second(self) -> float:
        """In the way of reading that suits this processor best."""
        whole = ctypes.c_void_p(self._memory.data_ptr()), ctypes.c_int64(_READ_BYTES), torch.get_num_threads()
        ways = itertools.product((1, 2, 4), (0, 4096))
        return _READ_BYTES / min(seconds(partial(self._loops.read_all, *whole, *way)) for way in ways)

    def products_a_second(self) -> float:
        """In bfloat16 where the instruction set has it."""
        if self._isa == "amx":  # the matrix unit is reached through torch
            square = torch.ones(2048, 2048, dtype=torch.bfloat16)
            return 2048**3 / min(seconds(partial(torch.mm, square, square)) for _ in range(5))
        multiply = partial(self._loops.multiply, ctypes.c_int64(30_000_000), torch.get_num_threads())
        return float(multiply() / seconds(multiply))


def limit(case: Case, inventory: Inventory, spec: ModelSpec, bytes_a_second: float, products_a_second: float) -> float:
    """A step reads a byte for each weight, the head's too, and a 16-bit cache. It reads and multiplies at once."""
    if case.new_tokens == 1:
        rows, scored, context = case.prompt, 1, case.prompt / 2
    else:
        rows, scored, context = case.streams, case.streams, case.prompt + case.new_tokens / 2
    head = inventory.head.rows * inventory.head.columns
    read, products = float(head), float(head * scored)
    for gemm in inventory.gemms:
        size, experts = gemm.groups[0].rows * gemm.groups[0].columns, len(gemm.groups)
        chosen = inventory.top_k if gemm.routed else 1
        read += size * experts * (1 - (1 - chosen / experts) ** rows)  # if tokens choose their experts at random
        products += size * chosen * rows
    for layer in spec.caches.attentions:
        width = (layer.head_dim + layer.value_width) * min(context, layer.window or context)
        read += 2 * layer.kv_heads * width * case.streams
        products += layer.heads * width * rows
    read += spec.state_bytes * case.streams
    return rows / max(read / bytes_a_second, products / products_a_second)
