"""Shares out a checkpoint's error among its groups."""

import statistics
from collections import defaultdict
from collections.abc import Iterable

from fp8_format.checkpoint.plan import Plan

from .outcome import Effects, Source


def as_written(effects: Effects, errors_left: Iterable[tuple[str, float]]) -> Effects:
    """`effects` are of plain rounding. Searched scales and compensation leave only a share, given by unit per GEMM."""
    left = defaultdict(list)
    for unit, share in errors_left:
        left[unit].append(share)
    return effects | {
        (unit, "weights"): effects.get((unit, "weights"), 0.0) * statistics.mean(parts) for unit, parts in left.items()
    }


def rounds_activations(plan: Plan, unit: str) -> bool:
    return plan.scheme.activations != "none" and plan.inventory.units[unit][0].name not in plan.spared


def error_sources(plan: Plan, effects: Effects) -> list[Source]:
    """The largest first. What the plan spares adds nothing."""
    parts = {}
    for unit, matrices in plan.inventory.units.items():
        if matrices[0].name not in plan.ignored:
            activations = effects.get((unit, "activations"), 0.0) if rounds_activations(plan, unit) else 0.0
            parts[unit] = effects.get((unit, "weights"), 0.0), activations
    total = sum(map(sum, parts.values()))
    if not total > 0:
        return []
    sources = [Source(unit, weights / total, activations / total) for unit, (weights, activations) in parts.items()]
    return sorted(sources, key=lambda source: -source.share)
