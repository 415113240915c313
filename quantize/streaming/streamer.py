"""transformers' own forward, with each layer given its weights only while it runs."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp8_format.models.inventory import Inventory, Layer
from fp8_format.process.heap import release_heap

from ..inputs.data.vision import DecoderCall, ImageSample
from .passes import Call, Pass, hand_over

Step = Callable[[Layer, Call], Any]  # stands in for a layer, and returns its output


class Weights(Protocol):
    """A model whose layers are empty, and the means to fill one."""

    model: Any
    inventory: Inventory
    device: torch.device  # of the layers
    home: torch.device  # of all else
    dtype: torch.dtype

    def loaded(self, layer: Layer) -> AbstractContextManager[None]: ...


class Batch(NamedTuple):
    ids: Tensor  # [windows, tokens]
    call: DecoderCall | None = None  # for one window with images: it replaces what the ids alone would give


def alone(sample: list[int]) -> Batch:
    if not isinstance(sample, ImageSample):
        return Batch(torch.tensor([sample]))
    assert sample.call is not None, "the tower has not run"
    return Batch(torch.tensor([sample]), sample.call)


def decoder_of(model: Any, inventory: Inventory) -> Any:
    """The module that holds the layers."""
    return model.get_submodule(inventory.path(inventory.layers[-1]).rsplit(".", 2)[0])


class States(NamedTuple):
    """What the layers made of a batch. Any checkpoint with the same head can turn it into logits."""

    ids: Tensor  # [windows, tokens]
    output: Any  # of the module that holds the layers
    hidden: Tensor  # [windows, tokens, width]: what the head is given


class LayerStreamer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._model = weights.model
        self._step: Step = self._load_and_run
        self._forwards = {}
        for layer in weights.inventory.layers:
            module = self._model.get_submodule(weights.inventory.path(layer))
            self._forwards[layer.name] = module.forward
            module.forward = partial(self._reach, layer)
        self._body = decoder_of(self._model, weights.inventory)
        self._call: DecoderCall | None = None  # of the batch that is entering the model
        self._body.register_forward_pre_hook(self._enter, with_kwargs=True)

    def run(self, layer: Layer, call: Call) -> Any:
        """A layer that the caller has loaded."""
        args = [_moved(value, self._weights.device) for value in call.args]
        kwargs = {key: _moved(value, self._weights.device) for key, value in call.kwargs.items()}
        return _moved(self._forwards[layer.name](*args, **kwargs), self._weights.home)

    def start(self, batch: Batch) -> Pass:
        """A pass that waits before each layer, so that many batches can share one loading of it."""
        self._step = lambda _layer, call: hand_over(call)
        return Pass(partial(self._forward, batch))

    def states(self, batch: Batch, step: Step | None = None) -> States:
        """One batch through all the layers."""
        self._step = step or self._load_and_run
        outputs, hidden = [], []

        def keep_input(_head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
            hidden.append(args[0])
            return args[0][:1, :1]

        with (
            self._body.register_forward_hook(lambda _body, _args, output: outputs.append(output)),
            self._model.get_output_embeddings().register_forward_pre_hook(keep_input),
        ):
            self._forward(batch)
        release_heap()
        return States(batch.ids, outputs[0], hidden[0])

    def logits(self, states: States, rows: Tensor) -> Tensor:
        """For a few `rows` of `states.hidden`: the head, and whatever the model does to its logits."""
        self._body.forward = lambda *_args, **_kwargs: states.output
        try:
            with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: rows[None]):
                return self._forward(Batch(states.ids)).logits[0].float().cpu()
        finally:
            del self._body.forward

    def _forward(self, batch: Batch) -> Any:
        self._call = batch.call
        return self._model(input_ids=batch.ids.to(self._weights.home), use_cache=False)

    def _enter(self, _body: nn.Module, _args: Any, _kwargs: Any) -> Any:
        def own_copy(tensor: Tensor) -> Tensor:
            dtype = self._weights.dtype if tensor.is_floating_point() else None
            return tensor.to(self._weights.home, dtype, copy=True)

        return self._call and tree_map_only(Tensor, own_copy, tuple(self._call))

    def _reach(self, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        return self._step(layer, Call(args, kwargs))

    def _load_and_run(self, layer: Layer, call: Call) -> Any:
        with self._weights.loaded(layer):
            return self.run(layer, call)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, MutableMapping):  # in place, since later layers read what this one adds
        value.update({key: _moved(item, device) for key, item in value.items()})
        return value
    if isinstance(value, list):
        value[:] = send_to_device(value, device)
        return value
    return send_to_device(value, device)
