"""What every Triton op needs: the target, its tuned tiles, and a way to launch a kernel there."""

from typing import Any

import torch
from torch import Tensor

from ..operands import FP8
from ..reference import Reference
from .target import Target


class Launcher(Reference):
    def __init__(self, device: torch.device, dtype: torch.dtype, target: Target | None, tuned: dict[str, Any]) -> None:
        """`tuned` holds tiles by problem key. They take the place of the built-in ones."""
        super().__init__(device, dtype)
        self.interpreted = device.type == "cpu"
        if self.interpreted:
            from . import interpreter

            interpreter.self_test()
        self.target = target or (Target("sm_90") if self.interpreted else Target.of(device))
        self.fp8 = torch.float8_e4m3fnuz if self.target.fnuz else FP8
        self.fp8_arithmetic = self.target.fp8_arithmetic
        self.tuned = tuned

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
        if 0 in grid:
            return
        if self.interpreted:
            from . import interpreter

            interpreter.launch(kernel, grid, *args, **options)
        else:
            with torch.cuda.device(self.device):  # Triton launches on the current device
                kernel[grid](*args, **options, enable_fp_fusion=True)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def readable(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.fp8_arithmetic else tensor

    def writable(self, tensor: Tensor) -> Tensor:
        return tensor.view(torch.uint8) if tensor.dtype == FP8 and not self.target.exact_fp8_cast else tensor
