"""Runs the samples through the original model with transformers, one decoder layer at a time."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel
from transformers.activations import ACT2FN

from fp8_format.architecture import text_config
from fp8_format.checkpoint import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.layout import Group, Layer
from fp8_format.reader import read_finite, read_matrix
from fp8_format.storage import torch_dtype

from .statistics import InputStatistics

_BATCH_TOKENS = 2048
_ATTENTION = "fp8kit_observed"


@dataclass
class Observed:
    inputs: dict[str, InputStatistics]  # by group name
    kv_amax: Tensor  # [2]: of the keys after RoPE, and of the values


def fast_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """A CPU without bfloat16 instructions emulates them several times slower than float32."""
    if device.type != "cpu":
        emulated = stored == torch.bfloat16 and device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
        return torch.float32 if emulated else stored
    native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return stored if stored == torch.bfloat16 and native else torch.float32


class Calibrator:
    """Holds the hidden states between layers, and the weights of no more than one."""

    def __init__(self, checkpoint: Checkpoint, samples: list[list[int]], device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        layout = checkpoint.layout
        embedding = checkpoint.stored[layout.embedding.name].weight
        self.dtype = fast_dtype(torch_dtype(embedding.dtype), device)
        AttentionInterface.register(_ATTENTION, _observed_attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        raw = {key: value for key, value in text_config(checkpoint.source.config).items() if key != "auto_map"}
        self._config = AutoConfig.for_model(**raw)
        with init_empty_weights(include_buffers=False):
            model = AutoModel.from_config(self._config, attn_implementation=_ATTENTION).eval()
        if layout.positions:
            table = {"weight": read_matrix(checkpoint, layout.positions).to(self.dtype)}
            model.get_submodule(layout.positions.name.removeprefix(layout.root)).load_state_dict(table, assign=True)
        self._modules = list(model.get_submodule(checkpoint.architecture.family.layers))
        self.hidden: list[Tensor] = []  # per batch, on the CPU
        self._arguments: dict[torch.Size, list[tuple[Any, Any]]] = {}  # per batch shape and layer: masks and angles
        for ids in _batches(samples):
            self._record_inputs(model, embedding.tensor()[ids].to(self.dtype))

    @torch.no_grad()
    def observe(self, index: int, correlations: bool = False) -> Observed:
        """Advance the hidden states through one layer."""
        layer, module = self.checkpoint.layout.layers[index], self._modules[index]
        groups = [group for stack in layer.stacks.values() for group in stack]
        inputs = {group.name: InputStatistics(group.columns, self.device, correlations) for group in groups}
        observed = Observed(inputs, torch.zeros(2, device=self.device))
        with self._loaded(layer, module, observed):
            for batch, hidden in enumerate(self.hidden):
                args, kwargs = send_to_device(self._arguments[hidden.shape][index], self.device)
                result = module(hidden.to(self.device), *args, **kwargs)
                hidden = result[0] if isinstance(result, tuple) else result
                if not hidden.isfinite().all():
                    raise Fp8KitError(
                        f"{layer.name} gives NaN or infinite values on the calibration data, in {self.dtype}"
                    )
                self.hidden[batch].copy_(hidden)
        return observed

    @torch.no_grad()
    def _record_inputs(self, model: nn.Module, embeddings: Tensor) -> None:
        """Let the model build its own masks and angles, by running it with layers that only take notes."""
        calls: list[tuple[Any, Any]] = []

        def record(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if len(calls) == len(self._modules):
                self.hidden.append(hidden.contiguous())
                raise StopIteration
            return hidden

        for module in self._modules:
            module.forward = record
        with contextlib.suppress(StopIteration):
            model(inputs_embeds=embeddings, use_cache=False)
        for module in self._modules:
            del module.forward
        self._arguments.setdefault(embeddings.shape, calls)

    @contextlib.contextmanager
    def _loaded(self, layer: Layer, module: nn.Module, observed: Observed) -> Iterator[None]:
        def local(name: str) -> str:
            return name.removeprefix(f"{layer.name}.")

        def load(name: str) -> Tensor:
            return read_finite(self.checkpoint.entries[name]).to(self.device, self.dtype)

        def watch(statistics: InputStatistics, _module: nn.Module, args: tuple[Tensor, ...]) -> None:
            statistics.observe(args[0])

        architecture = self.checkpoint.architecture
        dense: tuple[Group, ...] = (layer.qkv, layer.out)
        if layer.router and architecture.family.experts:
            activation = ACT2FN[self._config.hidden_act]
            experts = _Experts(layer, load, observed, activation, architecture.top_k, architecture.renormalise)
            setattr(module, architecture.family.experts.memory_block, experts)
        else:
            dense += (*layer.up, *layer.down)
        module.load_state_dict({name: load(f"{layer.name}.{name}") for name in module.state_dict()}, assign=True)
        module.get_submodule(local(layer.attention)).kv_amax = observed.kv_amax
        with contextlib.ExitStack() as hooks:
            for group in dense:
                first = module.get_submodule(local(group.members[0].name))
                hooks.enter_context(first.register_forward_pre_hook(partial(watch, observed.inputs[group.name])))
            yield
        if layer.router and architecture.family.experts:
            delattr(module, architecture.family.experts.memory_block)
        module.to("meta")


class _Experts(nn.Module):
    """Stands in for transformers' block, whose stacked experts have no inputs to hook."""

    def __init__(
        self,
        layer: Layer,
        load: Callable[[str], Tensor],
        observed: Observed,
        activation: Any,
        top_k: int,
        renormalise: bool,
    ) -> None:
        super().__init__()
        assert layer.router is not None
        self.layer, self.observed, self.activation = layer, observed, activation
        self.top_k, self.renormalise = top_k, renormalise
        self.router = load(f"{layer.router.name}.weight")
        self.weights = {
            group.name: [load(f"{member.name}.weight") for member in group.members]
            for group in (*layer.up, *layer.down)
        }

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, -2)
        shares, chosen = F.linear(x, self.router).float().softmax(dim=1).topk(self.top_k, dim=1)
        if self.renormalise:
            shares = shares / shares.sum(dim=1, keepdim=True)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert, (up, down) in enumerate(zip(self.layer.up, self.layer.down, strict=True)):
            tokens, slots = torch.where(chosen == expert)
            if len(tokens):
                gate, linear = self._project(up, x[tokens])
                (result,) = self._project(down, self.activation(gate) * linear)
                out[tokens] += result * shares[tokens, slots, None]
        return out.to(hidden.dtype).view_as(hidden)

    def _project(self, group: Group, x: Tensor) -> list[Tensor]:
        self.observed.inputs[group.name].observe(x)
        return [F.linear(x, weight) for weight in self.weights[group.name]]


def _observed_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    seen = torch.stack([key.abs().amax(), value.abs().amax()]).float()
    module.kv_amax.copy_(torch.maximum(module.kv_amax, seen))
    return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)


def _batches(samples: list[list[int]]) -> Iterator[Tensor]:
    """Only samples of equal length share a batch, so there is no padding to leave out."""
    by_length = defaultdict(list)
    for sample in samples:
        by_length[len(sample)].append(sample)
    return itertools.chain.from_iterable(
        torch.tensor(group).split(max(_BATCH_TOKENS // length, 1)) for length, group in by_length.items()
    )
