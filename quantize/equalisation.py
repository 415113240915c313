"""Shrinks outlier inputs and grows the weights that read them, by powers of two, so the model is unchanged.

A static scale must cover the largest activation of any token. Where a few channels are thousands
of times the rest, ordinary tokens would fall among FP8's subnormals or to zero.
"""

import torch
from torch import Tensor

from fp8_format.layout import Layer, Projection
from fp8_format.plan import Plan
from fp8_format.reader import read_finite, read_matrix

from .statistics import InputStatistics

_HEADROOM = 256  # times a typical input: this far above it, FP8 still has seven octaves below
_MOST = 64  # the weights that grow must fit the same range


class Equalised:
    """A layer's tensors after equalisation. `inputs` are changed to match; None changes nothing."""

    def __init__(self, plan: Plan, layer: Layer, inputs: dict[str, InputStatistics] | None) -> None:
        self._checkpoint = plan.checkpoint
        self._columns: dict[str, Tensor] = {}  # by projection: what its columns are multiplied by
        self._rows: dict[str, Tensor] = {}  # and its rows divided by
        self.vectors: dict[str, Tensor] = {}  # the norms and biases that changed
        if inputs is None:
            return
        # A router reads the MLP's norm too, and must stay as it is.
        for norm, group in [(layer.attention_norm, layer.qkv), *[(layer.mlp_norm, layer.up[0])] * (not layer.router)]:
            if (factors := self._shrink(plan, group.members, inputs[group.name])) is not None:
                self._divide(f"{norm}.weight", factors)
                self._divide(f"{norm}.bias", factors)
        # In a gated MLP, the down projection's input is linear in the rows of `up`.
        for up, down in zip(layer.up, layer.down, strict=True):
            source = up.members[-1]
            if not plan.checkpoint.architecture.family.gated or source.name in plan.ignored:
                continue
            if (factors := self._shrink(plan, down.members, inputs[down.name])) is not None:
                self._rows[source.name] = torch.cat([torch.ones(source.rows - len(factors)), factors])
                self._divide(f"{source.name}.bias", self._rows[source.name])

    def matrix(self, projection: Projection) -> Tensor:
        weight = read_matrix(self._checkpoint, projection)
        if projection.name in self._columns:
            weight = weight * self._columns[projection.name]
        return weight / self._rows[projection.name][:, None] if projection.name in self._rows else weight

    def _shrink(self, plan: Plan, readers: tuple[Projection, ...], seen: InputStatistics) -> Tensor | None:
        typical = (seen.energy.median() / max(seen.tokens, 1)).sqrt()
        ceiling = torch.maximum(_HEADROOM * typical, seen.amax.max() / _MOST)
        if readers[0].name in plan.ignored or not seen.amax.max() > ceiling:
            return None
        factors = (seen.amax / ceiling).clamp(min=1).log2().ceil().exp2()
        seen.divide(factors)
        self._columns |= {reader.name: factors.cpu() for reader in readers}
        return factors.cpu()

    def _divide(self, name: str, factors: Tensor) -> None:
        if name in self._checkpoint.entries:
            self.vectors[name] = read_finite(self._checkpoint.entries[name]) / factors
