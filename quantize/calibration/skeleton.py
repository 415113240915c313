"""transformers' model with no weights: what it passes to its layers, and one layer at a time brought to life."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel
from transformers.activations import ACT2FN

from fp8_format.checkpoint.reader import read_finite, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.models.inventory import Inventory, Layer, Mixture, members

_ATTENTION = "fp8kit_observed"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # what a layer takes after its hidden states: masks and angles


class Entrance:
    """The model up to its first layer. It builds its own masks and angles, for layers that only take note of them."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        inventory = checkpoint.inventory
        self._embedding, self._dtype = checkpoint.stored[inventory.embedding.name].weight, dtype
        self._model = _empty_model(inventory)
        self._calls: list[tuple[Tensor, Arguments]] = []
        if inventory.positions:
            table = {"weight": read_matrix(checkpoint, inventory.positions).to(dtype)}
            self._model.get_submodule(_path(inventory, inventory.positions.name)).load_state_dict(table, assign=True)
        for layer in inventory.layers:
            self._model.get_submodule(_path(inventory, layer.name)).forward = self._take_note
        self._model.set_submodule(_path(inventory, inventory.final_norm), nn.Identity())

    @torch.no_grad()
    def enter(self, ids: Tensor) -> tuple[Tensor, list[Arguments]]:
        """For [samples, tokens]: the first layer's hidden states, and every layer's other arguments."""
        self._model(inputs_embeds=self._embedding.tensor()[ids].to(self._dtype), use_cache=False)
        calls, self._calls = self._calls, []
        return calls[0][0].contiguous(), [arguments for _, arguments in calls]

    def _take_note(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._calls.append((hidden, (args, kwargs)))
        return hidden


@dataclass(frozen=True)
class LoadedLayer:
    module: nn.Module
    linears: dict[str, nn.Module]  # by matrix name
    kv_amax: Tensor  # [2]: the largest key and value so far


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._entries, self._inventory = checkpoint.entries, checkpoint.inventory
        self._device, self._dtype = device, dtype
        self._model = _empty_model(checkpoint.inventory)

    @contextlib.contextmanager
    def loaded(self, layer: Layer) -> Iterator[LoadedLayer]:
        """Gives one layer its weights for a while."""
        module, kv_amax = self._find(layer.name), torch.zeros(2, dtype=torch.float32, device=self._device)
        if layer.attention:
            self._find(layer.attention.name).kv_amax = kv_amax
        experts: dict[str, nn.Module] = {}  # no submodules of the layer, so they load under their own names
        if layer.mixture:
            block = _Experts(layer, layer.mixture, ACT2FN[self._model.config.hidden_act])
            self._model.set_submodule(layer.mixture.module.removeprefix(self._inventory.decoder), block)
            experts = block.linears
        parts = {layer.name: module, **experts}
        for name, part in parts.items():
            part.load_state_dict({key: self._read(f"{name}.{key}") for key in part.state_dict()}, assign=True)
        dense = {
            matrix.name: self._find(matrix.name) for gemm in layer.gemms if not gemm.routed for matrix in gemm.matrices
        }
        yield LoadedLayer(module, dense | experts, kv_amax)
        for part in parts.values():
            part.to("meta")

    def _find(self, name: str) -> Any:
        return self._model.get_submodule(_path(self._inventory, name))

    def _read(self, name: str) -> Tensor:
        return read_finite(self._entries[name]).to(self._device, self._dtype)


class _Experts(nn.Module):
    """Stands in for transformers' block, whose stacked experts have no modules to hook. Each is a gated MLP."""

    def __init__(self, layer: Layer, mixture: Mixture, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.mixture, self.activation = mixture, activation
        routed = [gemm for gemm in layer.gemms if gemm.routed]
        self.linears: dict[str, nn.Module] = {
            matrix.name: nn.Linear(matrix.columns, matrix.rows, bias=False, device="meta")
            for matrix in (mixture.router, *(matrix for gemm in routed for matrix in gemm.matrices))
        }
        self.experts = [members(groups) for groups in zip(*(gemm.groups for gemm in routed), strict=True)]

    def forward(self, hidden: Tensor) -> Tensor:
        x, router = hidden.flatten(0, -2), self.linears[self.mixture.router.name]
        shares, chosen = router(x).float().softmax(dim=1).topk(self.mixture.top_k, dim=1)
        if self.mixture.renormalise:
            shares = shares / shares.sum(dim=1, keepdim=True)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert, matrices in enumerate(self.experts):
            tokens, slots = torch.where(chosen == expert)
            if len(tokens):
                gate, value, back = (self.linears[matrix.name] for matrix in matrices)
                rows = x[tokens]
                y = back(self.activation(gate(rows)) * value(rows))
                total.index_add_(0, tokens, y * shares[tokens, slots, None])
        return total.to(hidden.dtype).view_as(hidden)


def _path(inventory: Inventory, name: str) -> str:
    """Where a module is in the language model alone, without its head or wrapper."""
    return inventory.module(name).removeprefix(inventory.decoder)


def _empty_model(inventory: Inventory) -> Any:
    AttentionInterface.register(_ATTENTION, _observed_attention)
    AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
    raw = copy.deepcopy(dict(inventory.config))  # transformers fills in nested dicts
    raw.pop("auto_map", None)
    try:
        with init_empty_weights(include_buffers=False):
            return AutoModel.from_config(AutoConfig.for_model(**raw), attn_implementation=_ATTENTION).eval()
    except Exception as error:  # its validators' errors have no common base
        reason = " ".join(str(error).split())
        raise Fp8KitError(f"config.json: transformers, which runs the calibration, rejects it: {reason}") from None


def _observed_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    seen = torch.stack([key.abs().amax(), value.abs().amax()]).float()
    module.kv_amax.copy_(torch.maximum(module.kv_amax, seen))
    return AttentionInterface()["sdpa"](module, query, key, value, *args, **kwargs)
