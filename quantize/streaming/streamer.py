"""transformers' own forward, with each layer given its weights only while it runs."""

from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from fp8_format.models.inventory import Inventory, Layer
from fp8_format.process.heap import release_heap

from .passes import Call, Pass, hand_over

Step = Callable[[Layer, Call], Any]  # stands in for a layer, and returns its output


class Weights(Protocol):
    """A model whose layers are empty, and the means to fill one."""

    model: Any
    inventory: Inventory
    device: torch.device  # of the layers
    home: torch.device  # of all else

    def loaded(self, layer: Layer) -> AbstractContextManager[None]: ...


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
        paths = [weights.inventory.path(layer) for layer in weights.inventory.layers]
        for layer, path in zip(weights.inventory.layers, paths, strict=True):
            module = self._model.get_submodule(path)
            self._forwards[layer.name] = module.forward
            module.forward = partial(self._reach, layer)
        self._body = self._model.get_submodule(paths[-1].rsplit(".", 2)[0])

    def run(self, layer: Layer, call: Call) -> Any:
        """A layer that the caller has loaded."""
        args = [_moved(value, self._weights.device) for value in call.args]
        kwargs = {key: _moved(value, self._weights.device) for key, value in call.kwargs.items()}
        return _moved(self._forwards[layer.name](*args, **kwargs), self._weights.home)

    def start(self, ids: Tensor) -> Pass:
        """A pass that waits before each layer, so that many batches can share one loading of it."""
        self._step = lambda _layer, call: hand_over(call)
        return Pass(partial(self._forward, ids))

    def states(self, ids: Tensor, step: Step | None = None) -> States:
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
            self._forward(ids)
        release_heap()
        return States(ids, outputs[0], hidden[0])

    def logits(self, states: States, rows: Tensor) -> Tensor:
        """For a few `rows` of `states.hidden`: the head, and whatever the model does to its logits."""
        self._body.forward = lambda *_args, **_kwargs: states.output
        try:
            with self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: rows[None]):
                return self._forward(states.ids).logits[0].float().cpu()
        finally:
            del self._body.forward

    def _forward(self, ids: Tensor) -> Any:
        return self._model(input_ids=ids.to(self._weights.home), use_cache=False)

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
