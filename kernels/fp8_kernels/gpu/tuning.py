"""Refines the tile table for one card and one model's shapes, and keeps the result in the user's cache."""

import itertools
import json
import logging
import os
import re
from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import triton

from ..operands import Activations, Routing, Weight
from ..reference import Backend
from .tiles import TABLE, Tile, problem
from .verify import difference

if TYPE_CHECKING:
    from .backend import TritonBackend

logger = logging.getLogger(__name__)


def cache_path(device: torch.device) -> Path:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fp8kit"
    return folder / (re.sub(r"[^\w.]+", "-", f"tiles {card} triton {triton.__version__}") + ".json")


def load(device: torch.device) -> dict[str, Tile]:
    path = cache_path(device)
    try:
        return {key: Tile(*map(int, sizes)) for key, sizes in json.loads(path.read_text()).items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError):
        logger.warning("%s cannot be read, so the built-in tiles are used", path)
        return {}


def save(ops: "TritonBackend") -> Path:
    path = cache_path(ops.device)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps({key: astuple(tile) for key, tile in ops.tuned.items()}))
    return draft.replace(path)


def neighbours(tile: Tile) -> list[Tile]:
    widths, depths = (64, 128, 256)[: 2 + (tile.m >= 128)], (128, 256)[: 1 + (tile.m <= 64)]
    others = (replace(tile, n=n, k=k, stages=stages) for n, k, stages in itertools.product(widths, depths, (3, 5)))
    return [tile, *others]


def tune(
    ops: "TritonBackend",
    x: Activations,
    weight: Weight,
    routing: Routing | None,
    timer: Callable[[Callable[[], object]], float],
) -> tuple[float, float]:
    """Adopt the fastest tile that is right and beats the table by 2%. Returns the table's time and its own."""
    key, regime = problem(x, weight, routing)
    run, expected = partial(ops.scaled_mm, x, weight, routing), Backend.scaled_mm(ops, x, weight, routing)
    table, *others = candidates = neighbours(TABLE[regime][1])
    times = dict.fromkeys(candidates, float("inf"))
    for tile in candidates:
        ops.tuned[key] = tile
        try:
            if difference(run(), expected, ops.dtype) is None:
                times[tile] = timer(run)
        except triton.TritonError:  # too large for this card
            continue
    best = min(others, key=times.__getitem__)
    ops.tuned[key] = best if times[best] < 0.98 * times[table] else table
    return times[table], times[ops.tuned[key]]
