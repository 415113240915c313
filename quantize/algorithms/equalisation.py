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
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Gemm, Group, Layer, Matrix
from fp8_format.numerics import cast

from .scale_search import best_scales
from .statistics import InputStatistics, has_outliers

_HEADROOM = 256  # times a typical input: this far above it, FP8 still has seven octaves below
_MOST = 64  # the weights that grow must fit the same range


def foldable(plan: Plan, layer: Layer) -> list[Gemm]:
    """Those whose inputs seem divisible where they are made. What is ignored stays exactly as it is."""
    return [
        gemm
        for gemm in filter(plan.quantizes, layer.gemms)
        if gemm.norm or all(group.fed_by and group.fed_by.name not in plan.ignored for group in gemm.groups)
    ]


def shrinkage(seen: InputStatistics) -> Tensor:
    """The power of two that each column is divided by."""
    typical = (seen.energy.median() / max(seen.tokens, 1)).sqrt()
    ceiling = torch.maximum(_HEADROOM * typical, seen.amax.max() / _MOST)
    return torch.where(seen.amax > ceiling, seen.amax / ceiling, 1).log2().ceil().exp2()


class Folded:
    """A checkpoint's tensors, with some inputs divided where they are made and multiplied where they are read."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._entries = checkpoint, checkpoint.entries
        self._matrices: dict[str, Matrix] = {}  # those that changed, by the name of their tensor
        self._columns: dict[str, Tensor] = {}  # by projection: what its columns are multiplied by
        self._rows: dict[str, Tensor] = {}  # and its rows divided by
        self.vectors: dict[str, Tensor] = {}  # the norms and biases that changed

    @property
    def names(self) -> set[str]:
        return {*self._matrices, *self.vectors}

    def fold(self, gemm: Gemm, group: Group, factors: Tensor) -> Tensor:
        """Returns the factors that were really applied: a norm keeps its dtype, and so is rounded."""
        if (factors == 1).all():
            return factors
        if gemm.norm:
            weight = read_finite(self._entries[f"{gemm.norm}.weight"])
            gain = weight.float() + gemm.norm_offset
            divided = (gain / factors - gemm.norm_offset).to(weight.dtype)
            given = gain / (divided.float() + gemm.norm_offset)
            sound = (given / factors).log2().abs() < 0.5  # a gain of zero, or one lost beside its offset, stays
            self.vectors[f"{gemm.norm}.weight"], factors = divided.where(sound, weight), given.where(sound, 1)
            self._divide_bias(gemm.norm, factors)
        elif maker := group.fed_by:
            self._rows[maker.name] = torch.cat([factors.new_ones(maker.rows - len(factors)), factors])
            self._matrices[f"{maker.name}.weight"] = maker
            self._divide_bias(maker.name, self._rows[maker.name])
        self._columns |= {reader.name: factors for reader in group.members}
        self._matrices |= {f"{reader.name}.weight": reader for reader in group.members}
        return factors

    def matrix(self, projection: Matrix) -> Tensor:
        weight = read_matrix(self._checkpoint, projection)
        if projection.name in self._columns:
            weight = weight * self._columns[projection.name]
        return weight / self._rows[projection.name][:, None] if projection.name in self._rows else weight

    def tensor(self, name: str) -> Tensor:
        """Any tensor, as a file would hold it."""
        if projection := self._matrices.get(name):
            return self.matrix(projection).T if projection.transposed else self.matrix(projection)
        return self.vectors[name] if name in self.vectors else read_finite(self._entries[name])

    def _divide_bias(self, module: str, factors: Tensor) -> None:
        if (name := f"{module}.bias") in self._entries:
            self.vectors[name] = read_finite(self._entries[name]) / factors


def equalise(plan: Plan, gemms: list[Gemm], inputs: dict[str, InputStatistics]) -> Folded:
    """`inputs` are changed to match."""
    folded = Folded(plan.checkpoint)
    for gemm in gemms:
        for group in gemm.groups:
            seen = inputs[group.name]
            shrunk = factors = shrinkage(seen).cpu()
            if seen.mantissas is not None and has_outliers(seen.mantissas.sum(dim=1)):
                scale = cast.scale_for((seen.amax.cpu() / shrunk).max(), torch_dtype(plan.scale_dtype))
                factors = shrunk * best_scales(seen.mantissas, scale)[:, 0] / scale
            factors = folded.fold(gemm, group, factors)
            # Alignment leaves `amax` alone, as the bound that sets this very scale.
            seen.amax /= torch.minimum(shrunk, factors).to(seen.amax)
            if (factors != 1).any():
                seen.divide(factors)
    return folded
