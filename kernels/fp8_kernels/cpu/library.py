"""Finds the best build of the C core for this processor, and calls its ops."""

import ctypes
import os
from functools import cache
from pathlib import Path

import torch  # also loads the OpenMP runtime that the core shares

from .calls import CALL_BYTES, Encoder, read_ops

BFLOAT16_ISAS = ("avx512", "amx")
ISAS = ("portable", "avx2", "avx512bw", *BFLOAT16_ISAS)
FOLDER = Path(__file__).parent
HEADER = Path(__file__).with_name("calls.h")


@cache
def _open(isa: str) -> ctypes.CDLL | None:
    for path in FOLDER.glob(f"_core_{isa}.*so"):
        core = ctypes.CDLL(str(path))
        core.run.argtypes = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
        return core
    return None


@cache
def _encoders(core: ctypes.CDLL) -> dict[str, Encoder]:
    return {
        op: Encoder(op, ctypes.c_void_p.from_buffer(getattr(core, op)).value or 0, fields)
        for op, fields in read_ops(HEADER.read_text()).items()
    }


def usable_isas() -> list[str]:
    """The builds that exist and that this processor runs, best last."""
    portable = _open("portable")
    return [] if portable is None else [isa for isa in ISAS[: portable.best_isa() + 1] if _open(isa)]


class Library:
    def __init__(self, isa: str | None = None) -> None:
        usable = usable_isas()
        if not usable:
            raise ValueError("the native CPU kernels are not built: install a C compiler, then reinstall fp8kit")
        self.isa = isa or os.environ.get("FP8KIT_CPU_ISA") or usable[-1]
        core = _open(self.isa) if self.isa in usable else None
        if core is None:
            raise ValueError(f"the instruction set {self.isa!r} cannot run here: choose from {', '.join(usable)}")
        self._core = core
        self.panel: int = core.panel_rows()
        self.encoders = _encoders(core)

    def run(self, calls: bytes) -> None:
        """Run calls in order, with the GIL released."""
        if self._core.run(calls, len(calls) // CALL_BYTES, torch.get_num_threads()):
            raise MemoryError("a CPU kernel could not allocate its working memory")
