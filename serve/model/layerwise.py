"""Runs whole windows through a checkpoint while holding one layer at a time, for measuring a model of any size."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_kv_scales
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import fast_attention, lending_cache
from fp8_format.models.inventory import Layer
from fp8_format.numerics import cast
from fp8_format.process.heap import release_heap
from fp8_kernels.backends import create_backend
from fp8_kernels.interface import Backend

from .calls import Calls
from .loader import Loader
from .split import Split


def measuring_backend(device: torch.device) -> Backend:
    """In float32. On a card that is plain torch: it needs no compiler, and no kernel there has been checked yet."""
    return create_backend("auto" if device.type == "cpu" else "reference", device)


class Layerwise:
    def __init__(self, checkpoint: Checkpoint, ops: Backend, spared: Container[str] = ()) -> None:
        """The `spared` projections' activations are not quantized, whatever the checkpoint says."""
        inventory = checkpoint.inventory
        self._loader = Loader(checkpoint, Calls(ops, Split()), spared, fast_attention(inventory.config))
        self._model, self._device = self._loader.model, ops.device
        self._ops = ops
        for layer in inventory.layers:
            module = self._model.get_submodule(path := inventory.path(layer))
            module.forward = partial(self._run, layer, module.forward)
        self._body = self._model.get_submodule(path.rsplit(".", 2)[0])  # what holds the list of layers
        for each in inventory.attentions if checkpoint.quant and checkpoint.quant.kv_cache else ():
            rounded = partial(_rounded, read_kv_scales(checkpoint, each.name) or (1.0, 1.0))
            if each.module == inventory.module(each.name):  # otherwise it reads another's keys
                lending_cache(self._model, inventory.nested(each.module), rounded)

    @torch.no_grad()
    def states(self, ids: Tensor) -> Any:
        """What the head would be given for [windows, tokens]."""
        outputs: list[Any] = []
        with self._body.register_forward_hook(lambda *call: outputs.append(call[-1])):
            self._logits(ids, 0, slice(0))
        release_heap()
        return outputs[0]

    @torch.no_grad()
    def logits(self, ids: Tensor, states: Any, window: int, tokens: slice) -> Tensor:
        """A few rows of them, from the states of this checkpoint or of another with the same head."""
        self._body.forward = lambda *_args, **_kwargs: states
        try:
            return self._logits(ids, window, tokens)
        finally:
            del self._body.forward

    def _logits(self, ids: Tensor, window: int, tokens: slice) -> Tensor:
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _head, args: (args[0][window : window + 1, tokens],)):
            return self._model(input_ids=ids.to(self._device), use_cache=False).logits[0].float().cpu()

    def _run(self, layer: Layer, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        linears = self._loader.linears[layer.name]
        with self._ops.packing_briefly():
            for linear in linears:
                linear.load(Split())
            output = forward(*args, **kwargs)
            for linear in linears:
                linear.weight = None
        return output


def _rounded(scales: tuple[float, float], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return cast.snap(keys / scales[0]) * scales[0], cast.snap(values / scales[1]) * scales[1]
