"""What calibration measures about the input of one GEMM."""

import torch
from torch import Tensor


class InputStatistics:
    def __init__(self, columns: int, device: torch.device, correlations: bool) -> None:
        self.tokens = 0
        self.amax = torch.zeros(columns, device=device)  # per column
        self.energy = torch.zeros(columns, device=device)  # per column: the sum of squares
        self.gram = torch.zeros(columns, columns, device=device) if correlations else None  # X^T X

    def observe(self, x: Tensor) -> None:
        x = x.flatten(0, -2).float()
        self.tokens += len(x)
        self.amax = torch.maximum(self.amax, x.abs().amax(dim=0))
        self.energy += x.square().sum(dim=0)
        if self.gram is not None:
            self.gram.addmm_(x.T, x)
