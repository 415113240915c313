"""Runs the samples through the original model with transformers, one decoder layer at a time."""

import contextlib
import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate import init_empty_weights
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel
from transformers.activations import ACT2FN

from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.reader import read_finite, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.files.storage import torch_dtype
from fp8_format.models.architecture import text_config, with_whole_rope
from fp8_format.models.layout import Layer, Projection, members
from fp8_format.numerics import cast
from fp8_format.numerics.scheme import Scheme

from ..algorithms.equalisation import equalisable
from .damage import relative_change, rounded_linear, static_scales
from .statistics import InputStatistics

_BATCH_TOKENS = 2048
_PROBE_TOKENS = 128
_ATTENTION = "fp8kit_observed"


@dataclass
class Observed:
    inputs: dict[str, InputStatistics]  # by group name
    kv_amax: Tensor  # [2]: of the keys after RoPE, and of the values
    damage: dict[str, float]  # by role: the relative change that FP8 makes to the output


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
        self.checkpoint = checkpoint = plan.checkpoint
        self.device, self._plan, self._equalise = device, plan, equalise
        layout = checkpoint.layout
        embedding = checkpoint.stored[layout.embedding.name].weight
        self.dtype = fast_dtype(torch_dtype(embedding.dtype), device)
        AttentionInterface.register(_ATTENTION, _observed_attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model = _empty_model(checkpoint)
        self._config = model.config
        if layout.positions:
            table = {"weight": read_matrix(checkpoint, layout.positions).to(self.dtype)}
            model.get_submodule(layout.positions.name.removeprefix(layout.root)).load_state_dict(table, assign=True)
        self._modules = list(model.get_submodule(checkpoint.architecture.family.layers))
        self.hidden: list[Tensor] = []  # per batch, on the CPU
        self._arguments: dict[torch.Size, list[tuple[Any, Any]]] = {}  # per batch shape and layer: masks and angles
        # The last batch is short, and only probes for damage.
        for ids in (*_batches(samples), torch.tensor([max(samples, key=len)[:_PROBE_TOKENS]])):
            self._record_inputs(model, embedding.tensor()[ids].to(self.dtype))

    @torch.no_grad()
    def observe(self, index: int, inputs: dict[str, InputStatistics]) -> Observed:
        """Advance the hidden states through one layer, filling `inputs`."""
        layer, module = self.checkpoint.layout.layers[index], self._modules[index]
        attention = module.get_submodule(self.checkpoint.architecture.family.attention)
        attention.kv_amax = torch.zeros(2, dtype=torch.float32, device=self.device)
        with self._loaded(layer, module) as linears:
            with contextlib.ExitStack() as hooks:
                for group in layer.groups:
                    watch = partial(_watch_input, inputs[group.name])
                    hooks.enter_context(linears[group.members[0].name].register_forward_pre_hook(watch))
                for hidden in self.hidden[:-1]:
                    hidden.copy_(self._forward(index, hidden))
            kv_amax = attention.kv_amax.clone()  # before the probe adds to it
            return Observed(inputs, kv_amax, self._probe(index, linears, inputs))

    def _probe(self, index: int, linears: dict[str, nn.Module], inputs: dict[str, InputStatistics]) -> dict[str, float]:
        """Each role's damage: the last batch runs once as it is, and once with each GEMM alone in FP8."""
        probe, damage = self.hidden[-1], {}
        exact = self._forward(index, probe)
        layer = self.checkpoint.layout.layers[index]
        equalised = equalisable(self._plan, layer) if self._equalise else set()
        for role, stack in layer.stacks.items():
            scales = static_scales({group.name: inputs[group.name] for group in stack}, equalised)
            with contextlib.ExitStack() as hooks:
                for group in stack:
                    for member in group.members:
                        rounded = partial(_rounded_output, member, self._plan.scheme, scales[group.name])
                        hooks.enter_context(linears[member.name].register_forward_hook(rounded))
                damage[role] = relative_change(self._forward(index, probe), exact)
        probe.copy_(exact)
        return damage

    def _forward(self, index: int, hidden: Tensor) -> Tensor:
        args, kwargs = send_to_device(self._arguments[hidden.shape][index], self.device)
        result = self._modules[index](hidden.to(self.device), *args, **kwargs)
        hidden = result[0] if isinstance(result, tuple) else result
        if not cast.all_finite(hidden):
            name = self.checkpoint.layout.layers[index].name
            raise Fp8KitError(f"{name} gives NaN or infinite values on the calibration data, in {self.dtype}")
        return hidden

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
    def _loaded(self, layer: Layer, module: nn.Module) -> Iterator[dict[str, nn.Module]]:
        """Gives the module its weights for a while. Yields each projection's own module."""
        a, entries = self.checkpoint.architecture, self.checkpoint.entries
        linears: dict[str, nn.Module] = {}
        experts = None
        if layer.router and a.family.experts:
            experts = _Experts(layer, ACT2FN[self._config.hidden_act], a.top_k, a.renormalise)
            setattr(module, a.family.experts.memory_block, experts)
            linears = experts.linears
        # The experts are not registered as submodules, and load under their on-disk names.
        for prefix, part in {layer.name: module, **linears}.items():
            weights = {
                name: read_finite(entries[f"{prefix}.{name}"]).to(self.device, self.dtype) for name in part.state_dict()
            }
            part.load_state_dict(weights, assign=True)
        dense = [each.name for unit in layer.units.values() for each in unit if each.name not in linears]
        yield linears | {name: module.get_submodule(name.removeprefix(f"{layer.name}.")) for name in dense}
        for part in (module, *linears.values()):
            part.to("meta")


class _Experts(nn.Module):
    """Stands in for transformers' block, whose stacked experts have no modules to hook."""

    def __init__(self, layer: Layer, activation: Callable[[Tensor], Tensor], top_k: int, renormalise: bool) -> None:
        super().__init__()
        assert layer.router is not None
        self.layer, self.activation, self.top_k, self.renormalise = layer, activation, top_k, renormalise
        self.router = layer.router.name
        self.linears: dict[str, nn.Module] = {
            each.name: nn.Linear(each.columns, each.rows, bias=False, device="meta")
            for each in (layer.router, *members(layer.up), *members(layer.down))
        }

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, -2)
        shares, chosen = self.linears[self.router](x).float().softmax(dim=1).topk(self.top_k, dim=1)
        if self.renormalise:
            shares = shares / shares.sum(dim=1, keepdim=True)
        out = torch.zeros_like(x, dtype=torch.float32)
        for expert, groups in enumerate(zip(self.layer.up, self.layer.down, strict=True)):
            tokens, slots = torch.where(chosen == expert)
            if len(tokens):
                (gate, up, down), rows = (self.linears[each.name] for each in members(groups)), x[tokens]
                out.index_add_(0, tokens, down(self.activation(gate(rows)) * up(rows)) * shares[tokens, slots, None])
        return out.to(hidden.dtype).view_as(hidden)


def _empty_model(checkpoint: Checkpoint) -> Any:
    raw = copy.deepcopy(with_whole_rope(text_config(checkpoint.source.config)))  # transformers fills in nested dicts
    raw.pop("auto_map", None)
    raw["head_dim"] = checkpoint.architecture.head_dim  # Ministral's class does not derive it
    try:
        with init_empty_weights(include_buffers=False):
            return AutoModel.from_config(AutoConfig.for_model(**raw), attn_implementation=_ATTENTION).eval()
    except Exception as error:  # its validators' errors have no common base
        reason = " ".join(str(error).split())
        raise Fp8KitError(f"config.json: transformers, which runs the calibration, rejects it: {reason}") from None


def _watch_input(seen: InputStatistics, _linear: nn.Module, args: tuple[Tensor]) -> None:
    seen.observe(args[0])


def _rounded_output(
    projection: Projection, scheme: Scheme, scale: Tensor, linear: Any, args: tuple[Tensor], _output: Tensor
) -> Tensor:
    weight = linear.weight.T if projection.transposed else linear.weight
    return rounded_linear(args[0], weight, linear.bias, scheme, scale)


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
