"""Quantizes and writes one decoder layer, and measures what that cost."""

import math
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_finite
from fp8_format.checkpoint.writer import Writer
from fp8_format.files.storage import torch_dtype
from fp8_format.models.layout import Group, Layer, Stack, members
from fp8_format.numerics import cast

from ..calibration.statistics import InputStatistics, has_outliers
from ..recipe import Recipe
from ..report.pages import Measurement
from .equalisation import Equalised, norm_readers
from .rounding import Rounded, output_error, round_groups_compensated, round_nearest

if TYPE_CHECKING:
    from ..calibration.calibrator import Observed

_SIDE_BY_SIDE = 1 << 25  # weights of several experts that are compensated together, at most


def empty_statistics(recipe: Recipe, layer: Layer, device: torch.device) -> dict[str, InputStatistics]:
    """By group name. Each measures only what the recipe will use."""
    # Outlier channels live in the residual stream, whose correlations are cheap beside those of the wide MLP.
    normed = norm_readers(layer).values()
    correlated = {"nearest": (), "selective": normed, "compensated": layer.groups}[recipe.rounding]
    aligned = normed if recipe.equalise and recipe.activations == "static" else ()
    return {
        group.name: InputStatistics(group.columns, device, group in correlated, group in aligned)
        for group in layer.groups
    }


class LayerQuantizer:
    def __init__(self, writer: Writer, recipe: Recipe, layer: Layer, observed: "Observed | None") -> None:
        self.writer, self.plan, self.recipe, self.layer, self.observed = writer, writer.plan, recipe, layer, observed
        self.dtype = torch_dtype(self.plan.scale_dtype)
        self.inputs = observed.inputs if observed else {}
        self.outliers = {role: _outlier_ratio(self._seen(stack)) for role, stack in layer.stacks.items()}
        self.tensors = Equalised(self.plan, layer, self.inputs if recipe.equalise else None)

    def run(self, pool: Executor) -> list[Measurement]:
        for name, vector in self.tensors.vectors.items():
            self.writer.shards.write(name, vector)
        if self.observed and self.plan.kv_cache:
            self.writer.write_kv_scales(self.layer.attention, *cast.scale_for(self.observed.kv_amax, self.dtype))
        stacks = {
            role: stack for role, stack in self.layer.stacks.items() if members(stack)[0].name not in self.plan.ignored
        }
        for stack in stacks.values() if self.plan.scheme.activations == "static" else ():
            # Experts share the largest, which is also sound for one that no token reached.
            amax = torch.stack([each.amax for each in self._seen(stack)]).max()
            self.writer.write_input_scale(members(stack), cast.scale_for(amax, self.dtype))
        errors = {role: self._compensated(stack) for role, stack in stacks.items() if self._compensates(stack)}
        pending = {role: pool.map(partial(self._nearest, role), stacks[role]) for role in stacks if role not in errors}
        errors |= {role: [error for group in groups for error in group] for role, groups in pending.items()}
        return [self._measurement(role, errors[role]) for role in stacks]

    def _compensates(self, stack: Stack) -> bool:
        seen = self.inputs.get(stack[0].name)
        if seen is None or seen.gram is None:
            return False
        return self.recipe.rounding == "compensated" or has_outliers(seen.energy)

    def _nearest(self, role: str, group: Group) -> list[tuple[float, float]]:
        weights, importance = [self.tensors.matrix(member) for member in group.members], self._importance(role, group)
        rounded = round_nearest(weights, self.plan.scheme, self.dtype, importance)
        return [self._write(group, index, weights[index], each, importance) for index, each in enumerate(rounded)]

    def _compensated(self, stack: Stack) -> list[tuple[float, float]]:
        errors = []
        step = max(_SIDE_BY_SIDE // (stack[0].rows * stack[0].columns), 1)
        for groups in (stack[start : start + step] for start in range(0, len(stack), step)):
            weights = [[self.tensors.matrix(member) for member in group.members] for group in groups]
            results = round_groups_compensated(weights, self.plan.scheme, self.dtype, self._seen(groups))
            for group, matrices, rounded in zip(groups, weights, results, strict=True):
                errors += [self._write(group, index, matrices[index], each, None) for index, each in enumerate(rounded)]
        return errors

    def _write(
        self, group: Group, index: int, weight: Tensor, rounded: Rounded, importance: Tensor | None
    ) -> tuple[float, float]:
        self.writer.write_projection(group.members[index], *rounded)
        gram = self.inputs[group.name].gram if self.inputs else None
        return output_error(weight, rounded, self.plan.scheme, importance, gram)

    def _importance(self, role: str, group: Group) -> Tensor | None:
        """Each input's mean square. With no data, the norm before the projection is a fair guess."""
        if self.inputs and (seen := self.inputs[group.name]).tokens:
            return (seen.energy + 0.01 * seen.energy.median()).cpu()
        if self.layer.router and role in ("up", "down"):
            return None  # on a guess, searching every expert's scales is not worth doubling the time
        norm = {"qkv": self.layer.attention_norm, "up": self.layer.mlp_norm}.get(role)
        if norm is None:
            return torch.ones(group.columns, dtype=torch.float32)
        return read_finite(self.plan.checkpoint.entries[f"{norm}.weight"]).float().square()

    def _seen(self, stack: Stack) -> list[InputStatistics]:
        return [self.inputs[group.name] for group in stack if self.inputs]

    def _measurement(self, role: str, errors: list[tuple[float, float]]) -> Measurement:
        error, output = map(sum, zip(*errors, strict=True))
        stack = self.layer.stacks[role]
        return Measurement(
            layer=self.layer.name,
            role=role,
            unit=self.layer.unit_of(role),
            weight_error=math.sqrt(max(error, 0) / output) if output > 0 else 0.0,
            damage=self.observed.damage[role] if self.observed else None,
            outlier_ratio=self.outliers[role],
            unreached_experts=[index for index, each in enumerate(self._seen(stack)) if not each.tokens],
        )


def _outlier_ratio(seen: list[InputStatistics]) -> float | None:
    """The largest input over the root mean square of the median channel."""
    if not seen:
        return None
    typical = (
        torch.stack([each.energy for each in seen]).sum(dim=0).median() / sum(each.tokens for each in seen)
    ).sqrt()
    return float(max(each.amax.max() for each in seen) / typical) if typical > 0 else None
