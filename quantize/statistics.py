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
        if self.gram is not None:
            self.gram.addmm_(x.T, x)
        squares = x.square()
        self.amax = torch.maximum(self.amax, squares.amax(dim=0).sqrt())
        self.energy += squares.sum(dim=0)

    def divide(self, factors: Tensor) -> None:
        """As if each column had been divided by its factor."""
        self.amax /= factors
        self.energy /= factors.square()
        if self.gram is not None:
            self.gram /= factors[:, None] * factors
