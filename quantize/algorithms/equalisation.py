"""Divides outlier inputs, and multiplies the weights that read them, so the model is unchanged.

A static scale fails such channels in two ways. It must cover the largest activation of any token, so
where a few are thousands of times the rest, ordinary ones would fall among FP8's subnormals: those
few are *shrunk*, by powers of two. And the largest value, which a dynamic scale makes exact, is now
rounded like any other. Outliers are nearly constant, so the channels of a norm that has them are
*aligned*: each is divided by the factor below two that best fits its usual values to the static grid.
"""

import torch
from torch import Tensor

from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.reader import read_finite, read_matrix
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Group, Layer, Matrix
from fp8_format.numerics import cast

from ..calibration.statistics import InputStatistics, has_outliers
from .scale_search import best_scales

_HEADROOM = 256  # times a typical input: this far above it, FP8 still has seven octaves below
_MOST = 64  # the weights that grow must fit the same range


def equalisable(plan: Plan, layer: Layer) -> set[str]:
    """The groups whose inputs can be divided where they are made. What is ignored stays exactly as it is."""
    return {
        group.name
        for gemm in filter(plan.quantizes, layer.gemms)
        for group in gemm.groups
        if gemm.norm or (group.fed_by and group.fed_by.name not in plan.ignored)
    }


def shrinkage(seen: InputStatistics) -> Tensor:
    """The power of two that each column is divided by."""
    typical = (seen.energy.median() / max(seen.tokens, 1)).sqrt()
    ceiling = torch.maximum(_HEADROOM * typical, seen.amax.max() / _MOST)
    return torch.where(seen.amax > ceiling, seen.amax / ceiling, 1).log2().ceil().exp2()


class Equalised:
    """A layer's tensors after equalisation. `inputs` are changed to match; None changes nothing."""

    def __init__(self, plan: Plan, layer: Layer, inputs: dict[str, InputStatistics] | None) -> None:
        self._plan, self._entries = plan, plan.checkpoint.entries
        self._columns: dict[str, Tensor] = {}  # by projection: what its columns are multiplied by
        self._rows: dict[str, Tensor] = {}  # and its rows divided by
        self.vectors: dict[str, Tensor] = {}  # the norms and biases that changed
        if inputs is None:
            return
        names = equalisable(plan, layer)
        for gemm in layer.gemms:
            for group in gemm.groups:
                if group.name in names and gemm.norm:
                    self._fold_into_norm(gemm.norm, group, inputs[group.name])
                elif group.name in names and group.fed_by:
                    self._fold_into_rows(group.fed_by, group, inputs[group.name])

    def matrix(self, projection: Matrix) -> Tensor:
        weight = read_matrix(self._plan.checkpoint, projection)
        if projection.name in self._columns:
            weight = weight * self._columns[projection.name]
        return weight / self._rows[projection.name][:, None] if projection.name in self._rows else weight

    def _fold_into_norm(self, norm: str, readers: Group, seen: InputStatistics) -> None:
        factors = _shrink(seen)
        if seen.mantissas is not None and has_outliers(seen.mantissas.sum(dim=1)):
            # `amax` stays, as the bound that sets this very scale.
            scale = cast.scale_for(seen.amax.max().cpu(), torch_dtype(self._plan.scale_dtype))
            factors *= best_scales(seen.mantissas, scale)[:, 0] / scale
        # The norm keeps its dtype, so the factors are those that its rounded weights really give.
        weight = read_finite(self._entries[f"{norm}.weight"])
        divided = (weight / factors).to(weight.dtype)
        factors = torch.where(divided != 0, weight.float() / divided, factors)
        if self._multiply_columns(readers, seen, factors):
            self.vectors[f"{norm}.weight"] = divided
            self._divide_bias(norm, factors)

    def _fold_into_rows(self, maker: Matrix, readers: Group, seen: InputStatistics) -> None:
        factors = _shrink(seen)
        if self._multiply_columns(readers, seen, factors):
            self._rows[maker.name] = torch.cat([factors.new_ones(maker.rows - len(factors)), factors])
            self._divide_bias(maker.name, self._rows[maker.name])

    def _multiply_columns(self, readers: Group, seen: InputStatistics, factors: Tensor) -> bool:
        """Whether anything changed."""
        if (factors == 1).all():
            return False
        seen.divide(factors)
        self._columns |= {reader.name: factors for reader in readers.members}
        return True

    def _divide_bias(self, module: str, factors: Tensor) -> None:
        if (name := f"{module}.bias") in self._entries:
            self.vectors[name] = read_finite(self._entries[name]) / factors


def _shrink(seen: InputStatistics) -> Tensor:
    factors = shrinkage(seen)
    seen.amax /= factors
    return factors.cpu()
