"""Quantizes and writes one decoder layer, and measures what that cost."""

import math
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_finite
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Gemm, Group, Layer, Matrix, Stack
from fp8_format.numerics import cast

from .algorithms.equalisation import equalise
from .algorithms.rounding import Energies, Rounded, output_error, round_groups_compensated, round_nearest
from .algorithms.statistics import InputStatistics, has_outliers
from .output.writer import Writer
from .recipe import Recipe
from .report.pages import Measurement

if TYPE_CHECKING:
    from .calibration.calibrator import Observed

_SIDE_BY_SIDE = 1 << 23  # weights of several experts that are compensated together, at most


def empty_statistics(recipe: Recipe, layer: Layer, device: torch.device) -> dict[str, InputStatistics]:
    """By group name. Each measures only what the recipe will use."""
    # Outlier channels live in the residual stream, whose correlations are cheap beside those of the wide MLP.
    normed = {group.name for gemm in layer.gemms if gemm.norm for group in gemm.groups}
    correlated = {"nearest": (), "selective": normed, "compensated": {group.name for group in layer.groups}}[
        recipe.rounding
    ]
    aligned = normed if recipe.equalise and recipe.activations == "static" else ()
    return {
        group.name: InputStatistics(group.columns, device, group.name in correlated, group.name in aligned)
        for group in layer.groups
    }


class LayerQuantizer:
    def __init__(self, writer: Writer, recipe: Recipe, layer: Layer, observed: "Observed | None") -> None:
        self.writer, self.plan, self.recipe, self.layer, self.observed = writer, writer.plan, recipe, layer, observed
        self.dtype = torch_dtype(self.plan.scale_dtype)
        self.inputs = observed.inputs if observed else {}
        self.outliers = {gemm.label: _outlier_ratio(self._seen(gemm.groups)) for gemm in layer.gemms}
        self.tensors = equalise(self.plan, observed.equalisable if observed else [], self.inputs)

    def run(self, pool: Executor) -> list[Measurement]:
        for name, vector in self.tensors.vectors.items():
            self.writer.shards.write(name, vector)
        if self.observed and self.plan.kv_cache:
            for attention in self.layer.attentions:
                scales = cast.scale_for(self.observed.kv_amax[attention.module], self.dtype)
                self.writer.write_kv_scales(attention.name, *scales)
        gemms = list(filter(self.plan.quantizes, self.layer.gemms))
        for gemm in gemms:
            if self.plan.has_input_scale(gemm.matrices[0]):
                # Experts share the largest, which is also sound for one that no token reached.
                amax = torch.stack([seen.amax for seen in self._seen(gemm.groups)]).max()
                self.writer.write_input_scale(gemm.matrices, cast.scale_for(amax, self.dtype))
        errors = {gemm.label: self._compensated(gemm.groups) for gemm in gemms if self._compensates(gemm)}
        nearest = [gemm for gemm in gemms if gemm.label not in errors]
        pending = {gemm.label: pool.map(partial(self._nearest, gemm), gemm.groups) for gemm in nearest}
        errors |= {label: [error for group in groups for error in group] for label, groups in pending.items()}
        return [self._measurement(gemm, errors[gemm.label]) for gemm in gemms]

    def _compensates(self, gemm: Gemm) -> bool:
        seen = self.inputs.get(gemm.groups[0].name)
        if seen is None or not seen.correlations:
            return False
        return self.recipe.rounding == "compensated" or has_outliers(seen.energy)

    def _nearest(self, gemm: Gemm, group: Group) -> list[Energies]:
        weights, importance = [self.tensors.matrix(member) for member in group.members], self._importance(gemm, group)
        rounded = round_nearest(weights, self.plan.scheme, self.dtype, importance)
        return list(map(partial(self._write, group, importance), group.members, weights, rounded))

    def _compensated(self, stack: Stack) -> list[Energies]:
        errors: list[Energies] = []
        step = max(_SIDE_BY_SIDE // (stack[0].rows * stack[0].columns), 1)
        for groups in (stack[start : start + step] for start in range(0, len(stack), step)):
            weights = [[self.tensors.matrix(member) for member in group.members] for group in groups]
            results = round_groups_compensated(weights, self.plan.scheme, self.dtype, self._seen(groups))
            for group, matrices, rounded in zip(groups, weights, results, strict=True):
                errors += map(partial(self._write, group, None), group.members, matrices, rounded)
        return errors

    def _write(
        self, group: Group, importance: Tensor | None, member: Matrix, weight: Tensor, rounded: Rounded
    ) -> Energies:
        self.writer.write_projection(member, *rounded)
        gram = self.inputs[group.name].gram if self.inputs else None
        return output_error(weight, rounded, self.plan.scheme, importance, gram)

    def _importance(self, gemm: Gemm, group: Group) -> Tensor | None:
        """Each input's mean square. With no data, the norm before the projection is a fair guess."""
        if self.inputs and (seen := self.inputs[group.name]).tokens:
            return (seen.energy + 0.01 * seen.energy.median()).cpu()
        if gemm.routed:
            return None  # on a guess, searching every expert's scales is not worth doubling the time
        if gemm.norm is None:
            return torch.ones(group.columns, dtype=torch.float32)
        return (read_finite(self.plan.checkpoint.entries[f"{gemm.norm}.weight"]).float() + gemm.norm_offset).square()

    def _seen(self, stack: Stack) -> list[InputStatistics]:
        return [self.inputs[group.name] for group in stack if self.inputs]

    def _measurement(self, gemm: Gemm, errors: list[Energies]) -> Measurement:
        error, plain_error, output = map(sum, zip(*errors, strict=True))
        return Measurement(
            layer=self.layer.name,
            role=gemm.label,
            unit=gemm.unit,
            weight_error=math.sqrt(max(error, 0) / output) if output > 0 else 0.0,
            outlier_ratio=self.outliers[gemm.label],
            unreached_experts=[index for index, seen in enumerate(self._seen(gemm.groups)) if not seen.tokens],
            error_left=max(error, 0) / plain_error if plain_error > 0 else 1.0,
        )


def _outlier_ratio(inputs: list[InputStatistics]) -> float | None:
    """The largest input over the root mean square of the median channel."""
    if not inputs:
        return None
    energy = torch.stack([seen.energy for seen in inputs]).sum(dim=0)
    typical = (energy.median() / sum(seen.tokens for seen in inputs)).sqrt()
    return float(max(seen.amax.max() for seen in inputs) / typical) if typical > 0 else None
