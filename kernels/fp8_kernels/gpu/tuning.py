"""Refines the built-in tiles for one card and one model's shapes, and keeps the result in the user's cache."""

import json
import logging
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from ..operands import Activations, Attention, Batch, KVCache, Routing, Weight, ceil_div
from ..reference import Reference
from .attention import tiles as attention_tiles
from .attention.tiles import KEY_PREFIX, AttentionTile
from .gemm import tiles
from .gemm.tiles import Tile
from .launcher import Launcher
from .verify import difference

Timer = Callable[[Callable[[], object]], float]  # milliseconds that one call keeps the card busy

_COLD_BYTES = 2**28  # several times the L2 cache of an H100
_MOST_COPIES = 128

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    tile: Tile | AttentionTile
    before: float  # milliseconds with the built-in tile; infinite if that is wrong
    after: float


class _Trial(NamedTuple):
    """One op's calls, each on its own copy of the weight or cache. A server never finds those in the L2 cache."""

    calls: list[Callable[[], Tensor]]
    expected: Tensor

    def run(self) -> None:
        for call in self.calls:
            call()


def cache_path(device: torch.device) -> Path:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fp8kit"
    return folder / (re.sub(r"[^\w.]+", "-", f"tiles {card} triton {triton.__version__}") + ".json")


def load(device: torch.device) -> dict[str, Any]:
    """A Tile for each GEMM's key, and an AttentionTile for each attention's."""
    path = cache_path(device)
    try:
        return {
            key: (AttentionTile if key.startswith(KEY_PREFIX) else Tile)(*map(int, sizes))
            for key, sizes in json.loads(path.read_text()).items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        logger.warning("%s cannot be read, so the built-in tiles are used", path)
        return {}


def save(ops: Launcher) -> Path:
    path = cache_path(ops.device)
    draft = path.with_suffix(f".{os.getpid()}")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_text(json.dumps({key: astuple(tile) for key, tile in ops.tuned.items()}))
        return draft.replace(path)
    except OSError as error:  # a failed write does not name its file
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def tune_gemm(ops: Launcher, x: Activations, weight: Weight, routing: Routing | None, timer: Timer) -> Outcome:
    weights = [weight, *(replace(weight, data=weight.data.clone()) for _ in range(_spare_copies(weight.data.nbytes)))]
    trial = _Trial(
        [partial(ops.scaled_mm, x, copy, routing) for copy in weights], Reference.scaled_mm(ops, x, weight, routing)
    )
    key, _ = tiles.problem(x, weight, routing)
    return _adopt_fastest(ops, key, tiles.candidates(x, weight, routing, ops.target), [trial], timer)


def tune_attention(
    ops: Launcher, spec: Attention, steps: Sequence[tuple[Tensor, KVCache, Batch]], timer: Timer, latent: bool = False
) -> Outcome:
    """One tile serves all `steps` (qkv, cache, batch), which must all be decode steps or all be mixed."""
    trials, problems = [], set()
    for qkv, cache, batch in steps:
        absorbed = qkv.new_empty(len(qkv), spec.heads * spec.value_width).normal_() if latent else None
        spares = range(_spare_copies(cache.keys.nbytes + cache.values.nbytes))
        caches = [cache, *(KVCache(cache.keys.clone(), cache.values.clone()) for _ in spares)]
        calls: list[Callable[[], Tensor]] = [
            partial(ops.attention, qkv, spec, copy, batch, absorbed) for copy in caches
        ]
        trials.append(_Trial(calls, Reference.attention(ops, qkv, spec, cache, batch, absorbed)))
        problems.add(attention_tiles.problem(qkv, spec, cache, batch, absorbed))
    (problem,) = problems
    return _adopt_fastest(ops, problem.key, attention_tiles.candidates(problem, ops.target), trials, timer)


def _spare_copies(size: int) -> int:
    return min(ceil_div(_COLD_BYTES, size), _MOST_COPIES) - 1


def _adopt_fastest(
    ops: Launcher, key: str, candidates: Sequence[Tile | AttentionTile], trials: list[_Trial], timer: Timer
) -> Outcome:
    """The first candidate is the built-in tile. Another must be right, and beat it by 2%."""
    times = {}
    for tile in dict.fromkeys(candidates):
        ops.tuned[key] = tile
        times[tile] = _time(ops, trials, timer)
    default, best = candidates[0], min(times, key=times.__getitem__)
    ops.tuned[key] = best = best if times[best] < 0.98 * times[default] else default
    return Outcome(best, times[default], times[best])


def _time(ops: Launcher, trials: list[_Trial], timer: Timer) -> float:
    """The geometric mean, so that small steps count as much as large ones. Infinite if the tile is wrong."""
    try:
        if any(difference(trial.calls[0](), trial.expected, ops.dtype) for trial in trials):
            return math.inf
    except torch.AcceleratorError:  # nothing more can run on this device
        raise
    except (triton.TritonError, RuntimeError) as error:  # too large for this card, or beyond its compiler
        logger.debug("a tile was passed over: %s", error)
        return math.inf
    return math.prod(timer(trial.run) / len(trial.calls) for trial in trials) ** (1 / len(trials))
