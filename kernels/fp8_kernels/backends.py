"""Chooses the backend."""

import importlib.util
import logging

import torch

from .cpu.backend import CpuBackend
from .cpu.library import usable_isas
from .interface import Backend
from .reference import Reference

BACKENDS = ("auto", "triton", "cpu", "reference")

logger = logging.getLogger(__name__)


def create_backend(
    name: str, device: torch.device, dtype: torch.dtype = torch.float32, narrow: bool = False
) -> Backend:
    """Raises ValueError, with the remedy, for a backend that cannot run here. `narrow` is the cpu backend's."""
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    has_triton = importlib.util.find_spec("triton") is not None
    if name == "auto":
        if device.type == "cpu":
            name, lack = ("cpu" if usable_isas() else "reference"), "no C compiler built the CPU kernels at install"
        else:
            name, lack = ("triton" if has_triton else "reference"), "Triton is not installed"
        if name == "reference":
            logger.warning("%s, so the slow reference backend runs", lack)
    if name == "reference":
        return Reference(device, dtype)
    if name == "cpu":
        if device.type != "cpu":
            raise ValueError(f"the cpu backend cannot use tensors on {device}")
        return CpuBackend(narrow=narrow)
    if not has_triton:
        raise ValueError("Triton is not installed (it exists for Linux only): choose the cpu backend")
    from .gpu.backend import TritonBackend
    from .gpu.toolchain import require_toolchain

    if device.type != "cpu":
        require_toolchain()
    return TritonBackend(device, dtype)
