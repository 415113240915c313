"""Decides, from what a model was seen to do, which of its parameters may be FP8, and why the others may not."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..models.config import model_config
from ..models.inventory import REASONS, Kind
from .blank import blank_model, refusing
from .mixing import Mixing, watch_mixing
from .watch import Seen, Use, layer_lists, watch

_TILE = 16  # a matrix with fewer rows or columns does not fill a tensor core
_GATE_ROWS, _GATE_RATIO = 512, 16  # a gate has an output per head or so: under that many, and that many times fewer


@dataclass(frozen=True)
class Structure:
    """Everything here is named as in memory."""

    model: Any  # for its names and shapes only
    seen: Seen
    layers: tuple[str, ...]  # in the order that they run
    towers: tuple[str, ...]
    kept: dict[str, tuple[Kind, str]]  # each parameter of two or more dimensions that stays in 16 bits, and why
    fused: dict[str, list[list[str]]]  # by layer: the remaining parameters, by the input that they share
    stacks: frozenset[str]  # those of them that hold many experts

    @cached_property
    def mixing(self) -> Mixing:
        """Only serving needs it, so its pass waits until then."""
        return watch_mixing(self.model)


def structure_of(config: Mapping[str, Any]) -> Structure:
    plain = {key: value for key, value in model_config(config).items() if key != "quantization_config"}
    return _structure(json.dumps(plain))


@lru_cache(maxsize=8)  # a job opens its source and then its output
@torch.inference_mode(False)  # the watch reads tensors' versions
def _structure(config: str) -> Structure:
    raw = json.loads(config)
    model = blank_model(raw)
    with refusing(str(raw.get("model_type")), "cannot run text through it", raw):
        seen = watch(model)
    matrices = {name: parameter for name, parameter in model.named_parameters() if parameter.dim() > 1}
    lists = layer_lists(model)
    members = [name for name in seen.called if f"{name.rpartition('.')[0]}." in lists]
    layers = tuple(name for name in members if any(use.layer == name for use in seen.uses.values()))
    towers = _towers(matrices, seen, layers)
    stacks = frozenset(name for name, use in seen.uses.items() if _is_stack(model, name, use))
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    verdicts = {name: _reason_to_keep(model, name, seen, towers, name in stacks, name in tied) for name in matrices}
    by_input = defaultdict(list)
    for name, use in seen.uses.items():
        if verdicts[name] is None:  # engines fuse only within a module
            by_input[use.layer, use.input, use.module if name in stacks else use.module.rpartition(".")[0]].append(name)
    fused: dict[str, list[list[str]]] = {layer: [] for layer in layers}
    for (layer, *_), names in by_input.items():
        fused[layer].append(names)
    kept = {name: verdict for name, verdict in verdicts.items() if verdict}
    return Structure(model, seen, layers, towers, kept, fused, stacks - kept.keys())


def prefixes(name: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`"""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _towers(matrices: dict[str, Any], seen: Seen, layers: tuple[str, ...]) -> tuple[str, ...]:
    """The largest modules with matrices that text never enters."""
    reached = (*seen.called, *seen.uses, *seen.read_directly, *seen.looked_up)
    live, inside = {prefix for name in reached for prefix in prefixes(name)}, tuple(f"{layer}." for layer in layers)
    outside = (name.rpartition(".")[0] for name in matrices if not name.startswith(inside))
    largest = (next((prefix for prefix in prefixes(name) if prefix not in live), None) for name in outside)
    return tuple(dict.fromkeys(filter(None, largest)))


def _is_stack(model: nn.Module, name: str, use: Use) -> bool:
    parameter = model.get_parameter(name)
    count, rest = divmod(parameter.numel(), use.rows * use.columns)
    several = (count > 1 or parameter.dim() == 3) and not rest
    return use.routed and several and not isinstance(model.get_submodule(use.module), nn.Linear)


def _reason_to_keep(
    model: Any, name: str, seen: Seen, towers: tuple[str, ...], stack: bool, tied: bool
) -> tuple[Kind, str] | None:
    module, use = model.get_submodule(name.rpartition(".")[0]), seen.uses.get(name)
    kinds: dict[Kind, bool] = {
        "tower": name.startswith(tuple(f"{tower}." for tower in towers)),
        "embedding": name in seen.looked_up,
        "head": module is model.get_output_embeddings(),
        "router": name in seen.choosers - seen.cached,
    }
    if kind := next((kind for kind, applies in kinds.items() if applies), None):
        return kind, REASONS[kind]
    if isinstance(module, nn.modules.conv._ConvNd):
        return "other", "it is a convolution"
    if use is None:
        return "other", "the model reads it directly" if name in seen.read_directly else "text never reaches it"
    narrow = use.rows < _GATE_ROWS and use.rows * _GATE_RATIO <= use.columns
    reasons = {
        "it lies outside the decoder's layers": not use.layer,
        "layers share it": tied,
        "it is a small gate": not stack and name not in seen.cached and (narrow or min(use.rows, use.columns) < _TILE),
        "the model reads it directly": not stack and (name in seen.read_directly or not _is_plain_product(module)),
    }
    return next((("other", reason) for reason, applies in reasons.items() if applies), None)


def _is_plain_product(module: nn.Module) -> bool:
    """A subclass with a forward of its own is tried by value."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward):
        return True
    if not isinstance(module, nn.Linear):
        return False
    x, weight, bias = torch.linspace(-9, 9, 24).view(3, 8).sin().mul(4).split([1, 1, 1])
    trial = {"weight": weight.T * x} | ({} if module.bias is None else {"bias": bias[0]})
    try:
        return torch.allclose(torch.func.functional_call(module, trial, x), F.linear(x, **trial))
    except (RuntimeError, TypeError, ValueError, IndexError):  # it has other arguments, results or shapes
        return False
