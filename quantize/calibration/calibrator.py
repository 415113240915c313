"""Runs the samples through the original model with transformers, one decoder layer at a time."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from fp8_format.checkpoint.plan import Plan
from fp8_format.errors import Fp8KitError
from fp8_format.files.storage import torch_dtype
from fp8_format.models.inventory import Matrix
from fp8_format.numerics import cast
from fp8_format.numerics.scheme import Scheme

from ..algorithms.equalisation import equalisable
from .damage import relative_change, rounded_linear, static_scales
from .skeleton import Arguments, Entrance, LoadedLayer, Skeleton
from .statistics import InputStatistics

_BATCH_TOKENS = 2048
_PROBE_TOKENS = 128


@dataclass
class Observed:
    inputs: dict[str, InputStatistics]  # by group name
    kv_amax: Tensor  # [2]: of the keys after RoPE, and of the values
    damage: dict[str, float]  # by GEMM label: the relative change that FP8 makes to the output


def fast_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without bfloat16 instructions emulates them several times slower than float32."""
    if device.type != "cpu":
        emulated = stored == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float32 if emulated else stored
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return stored if stored == torch.bfloat16 and native else torch.float32


class Calibrator:
    """Holds the hidden states between layers, and the weights of no more than one."""

    def __init__(self, plan: Plan, samples: list[list[int]], device: torch.device, equalise: bool) -> None:
        """Damage is measured for the plan's scheme, with or without equalisation."""
        checkpoint, inventory = plan.checkpoint, plan.inventory
        self._plan, self._device, self._equalise = plan, device, equalise
        self._dtype = fast_dtype(torch_dtype(checkpoint.stored[inventory.embedding.name].weight.dtype), device)
        self._skeleton = Skeleton(checkpoint, device, self._dtype)
        self.hidden: list[Tensor] = []  # per batch, on the CPU. The last is short, and only probes for damage
        self._arguments: dict[torch.Size, list[Arguments]] = {}  # per batch shape and layer
        entrance = Entrance(checkpoint, self._dtype)
        for ids in (*_batches(samples), torch.tensor([max(samples, key=len)[:_PROBE_TOKENS]])):
            hidden, arguments = entrance.enter(ids)
            self.hidden.append(hidden)
            self._arguments.setdefault(hidden.shape, arguments)

    @torch.no_grad()
    def observe(self, index: int, inputs: dict[str, InputStatistics]) -> Observed:
        """Advance the hidden states through one layer, filling `inputs`."""
        layer = self._plan.inventory.layers[index]
        with self._skeleton.loaded(layer) as loaded:
            with contextlib.ExitStack() as hooks:
                for group in layer.groups:
                    watch = partial(_watch_input, inputs[group.name])
                    hooks.enter_context(loaded.linears[group.members[0].name].register_forward_pre_hook(watch))
                for hidden in self.hidden[:-1]:
                    hidden.copy_(self._forward(index, loaded, hidden))
            kv_amax = loaded.kv_amax.clone()  # before the probe adds to it
            return Observed(inputs, kv_amax, self._probe(index, loaded, inputs))

    def _probe(self, index: int, loaded: LoadedLayer, inputs: dict[str, InputStatistics]) -> dict[str, float]:
        """Each GEMM's damage: the last batch runs once as it is, and once with each GEMM alone in FP8."""
        layer, probe, damage = self._plan.inventory.layers[index], self.hidden[-1], {}
        exact = self._forward(index, loaded, probe)
        equalised = equalisable(self._plan, layer) if self._equalise else set()
        for gemm in layer.gemms:
            scales = static_scales({group.name: inputs[group.name] for group in gemm.groups}, equalised)
            with contextlib.ExitStack() as hooks:
                for group in gemm.groups:
                    for member in group.members:
                        rounded = partial(_rounded_output, member, self._plan.scheme, scales[group.name])
                        hooks.enter_context(loaded.linears[member.name].register_forward_hook(rounded))
                damage[gemm.label] = relative_change(self._forward(index, loaded, probe), exact)
        probe.copy_(exact)
        return damage

    def _forward(self, index: int, loaded: LoadedLayer, hidden: Tensor) -> Tensor:
        args, kwargs = send_to_device(self._arguments[hidden.shape][index], self._device)
        result = loaded.module(hidden.to(self._device), *args, **kwargs)
        hidden = result[0] if isinstance(result, tuple) else result
        if not cast.all_finite(hidden):
            name = self._plan.inventory.layers[index].name
            raise Fp8KitError(f"{name} gives NaN or infinite values on the calibration data, in {self._dtype}")
        return hidden


def _watch_input(seen: InputStatistics, _linear: nn.Module, args: tuple[Tensor]) -> None:
    seen.observe(args[0])


def _rounded_output(
    matrix: Matrix, scheme: Scheme, scale: Tensor, linear: Any, args: tuple[Tensor], _output: Tensor
) -> Tensor:
    weight = linear.weight.T if matrix.transposed else linear.weight
    return rounded_linear(args[0], weight, linear.bias, scheme, scale)


def _batches(samples: list[list[int]]) -> list[Tensor]:
    """Only samples of equal length share a batch, so there is no padding to leave out."""
    by_length = defaultdict(list)
    for sample in samples:
        by_length[len(sample)].append(sample)
    batches: list[Tensor] = []
    for length, group in by_length.items():
        batches += torch.tensor(group).split(max(_BATCH_TOKENS // length, 1))
    return batches
