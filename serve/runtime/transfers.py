"""Copies between the host and the device that make neither wait for the other."""

import numpy as np
import torch
from torch import Tensor

from fp8_kernels.operands import round_up


def upload(device: torch.device, *arrays: np.ndarray) -> list[Tensor]:
    """Any number of int32 and float32 arrays, in one copy."""
    if device.type == "cpu":
        return list(map(torch.from_numpy, arrays))
    # Each starts on 16 bytes, as Triton compiles a kernel again for a pointer that does not.
    starts = np.cumsum([0, *(round_up(array.size, 4) for array in arrays)]).tolist()
    pinned = torch.empty(starts[-1], dtype=torch.int32, pin_memory=True)  # torch reuses it only after the copy
    words = pinned.numpy()
    for array, start in zip(arrays, starts, strict=False):
        words[start : start + array.size] = array.view(np.int32).ravel()
    copy = pinned.to(device, non_blocking=True)
    return [
        copy[start : start + array.size].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=False)
    ]


class Download:
    """Tensors on their way to the host."""

    def __init__(self, device: torch.device, *tensors: Tensor) -> None:
        self._tensors, self._arrived = tensors, None
        if device.type != "cpu":
            self._tensors = tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(device))  # this thread's own card may be another

    def first(self) -> list:
        """Waits too, but converts only the first."""
        if self._arrived:
            self._arrived.synchronize()
        return self._tensors[0].tolist()

    def wait(self) -> list[list]:
        """Waits for these alone, and not for whatever the device was given later."""
        if self._arrived:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
