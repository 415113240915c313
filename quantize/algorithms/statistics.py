"""What calibration measures about the input of one GEMM."""

import torch
from torch import Tensor

from .scale_search import MANTISSAS, mantissa_histogram

_OUTLIER_ENERGY = 32  # times the median channel's
_STRIDE = 8  # of the tokens that a histogram counts
_BANDS, _LEAST_BAND = 6, 192  # X^T X is symmetric, so each band of its rows is summed only up to the diagonal
_FIRST_TOKEN_SHARE = 1 / 8  # most heads attend to the first token, so its error reaches every later one


def has_outliers(energy: Tensor) -> bool:
    return bool(energy.max() > _OUTLIER_ENERGY * energy.median())


class InputStatistics:
    def __init__(self, columns: int, device: torch.device, correlations: bool, mantissas: bool) -> None:
        self.tokens = 0
        self.amax = torch.zeros(columns, dtype=torch.float32, device=device)  # per column
        self.energy = torch.zeros_like(self.amax)  # per column: the sum of squares
        self.correlations = correlations
        # An expert sees few tokens, so its inputs themselves are kept for as long as they take less room than X^T X.
        self._rows: list[Tensor] = []
        self._gram: Tensor | None = None
        # Each column's energy by mantissa. On the CPU, since a GPU would sum it in no fixed order.
        self.mantissas = torch.zeros(columns, MANTISSAS, dtype=torch.float32) if mantissas else None

    def observe(self, x: Tensor) -> None:
        """`x` is [samples, tokens, columns], or just [tokens, columns]."""
        x = x.reshape(len(x) if x.dim() > 2 else 1, -1, x.shape[-1])
        if self.mantissas is not None:
            counted = x[:, ::_STRIDE].permute(2, 0, 1).float().cpu()  # [columns, samples, tokens]
            cost = counted.square()
            cost[..., 0] *= _FIRST_TOKEN_SHARE * cost.shape[2]
            self.mantissas += mantissa_histogram(counted.flatten(1), cost.flatten(1))
        x = x.flatten(0, -2)
        self.tokens += len(x)
        if self.correlations:
            self._rows.append(x.clone())
            if self.tokens * x.itemsize > 4 * x.shape[1]:
                self._gram, self._rows = self._product(), []
        squares = x.float().square()
        self.amax = torch.maximum(self.amax, squares.amax(dim=0).sqrt())
        self.energy += squares.sum(dim=0)

    def widen(self, x: Tensor) -> None:
        """For inputs that the range must hold, though they are not typical."""
        self.amax = torch.maximum(self.amax, x.reshape(-1, x.shape[-1]).abs().amax(dim=0).float())

    def divide(self, factors: Tensor) -> None:
        """As if each column had been divided by its factor. `amax` is left to the caller."""
        factors = factors.to(self.energy)
        self.energy /= factors.square()
        self._rows = [rows / factors for rows in self._rows]
        if self._gram is not None:
            self._gram /= factors[:, None] * factors

    @property
    def gram(self) -> Tensor | None:
        """X^T X, which may be made anew on each call."""
        if not self.correlations:
            return None
        gram = self._product()
        for start, stop in self._bands():
            gram[:start, start:stop] = gram[start:stop, :start].T
        return gram

    def _product(self) -> Tensor:
        gram = self.amax.new_zeros(len(self.amax), len(self.amax)) if self._gram is None else self._gram
        for rows in map(Tensor.float, self._rows):
            for start, stop in self._bands():
                gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
        return gram

    def _bands(self) -> list[tuple[int, int]]:
        height = max(len(self.amax) // _BANDS, _LEAST_BAND)
        return [(start, start + height) for start in range(0, len(self.amax), height)]
