"""transformers' model with no weights in its layers, and one layer at a time brought to life."""

import contextlib
from collections.abc import Callable, Collection, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp8_format.checkpoint.reader import read_finite
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import blank_model, fast_attention, lending_cache
from fp8_format.discovery.names import below
from fp8_format.discovery.parameters import Maker, Parameters, Read
from fp8_format.models.inventory import Layer

from .passes import Call, Pass, hand_over

_CPU = torch.device("cpu")


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self._entries, self._inventory, self._device = checkpoint.entries, checkpoint.inventory, device
        self._model = model = blank_model(self._inventory.config, dtype, fast_attention(self._inventory.config))
        self._parameters = Parameters(model, self._inventory, self._entries, dtype)
        self._parameters.hollow([name for name, _ in model.named_parameters(remove_duplicate=False)])
        self._head, self._forwards = checkpoint.stored[self._inventory.head.name].weight, {}
        for layer in self._inventory.layers:
            module = model.get_submodule(self._inventory.path(layer))
            self._forwards[layer.name], module.forward = module.forward, hand_over
        self._load_entrance(dtype)

    def start(self, ids: Tensor) -> Pass:
        """For [samples, tokens]. All but the layers runs on the CPU."""
        return Pass(partial(self._model, input_ids=ids, use_cache=False))

    def whole(self, step: Callable[[Layer, Call], Any]) -> tuple[Any, nn.Module]:
        """The model, and its part that holds the layers, with `step` in each layer's place. No pass can follow."""

        def forward(layer: Layer, *args: Any, **kwargs: Any) -> Any:
            return step(layer, Call(args, kwargs))

        for layer in self._inventory.layers:
            self._model.get_submodule(self._inventory.path(layer)).forward = partial(forward, layer)
        head = self._model.get_output_embeddings()
        head.weight = nn.Parameter(self._head.tensor().to(head.weight.dtype), False)
        body = self._inventory.path(self._inventory.layers[-1]).rsplit(".", 2)[0]
        return self._model, self._model.get_submodule(body)

    @contextlib.contextmanager
    def loaded(self, layer: Layer) -> Iterator[None]:
        """Gives one layer its weights for a while."""
        filled = self._parameters.load(self._makers(layer), self._read, self._device)
        for module in self._model.get_submodule(self._inventory.path(layer)).modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.to(self._device))
        yield
        self._parameters.hollow(filled)

    @contextlib.contextmanager
    def changed(self, layer: Layer, names: Collection[str], read: Read) -> Iterator[None]:
        """Replaces some tensors of the loaded layer for a while."""
        makers = [maker for maker in self._makers(layer) if any(name in names for name in maker.sources)]
        self._parameters.load(makers, read, self._device)
        yield
        self._parameters.load(makers, self._read, self._device)

    @contextlib.contextmanager
    def watching_cache(self, modules: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """For each attention module, the largest key and value that it would cache."""
        largest = {path: torch.zeros(2, dtype=torch.float32, device=self._device) for path in modules}
        with contextlib.ExitStack() as hooks:
            for path in modules:
                note = partial(_note_largest, largest[path])
                hooks.enter_context(lending_cache(self._model, path, note))
            yield largest

    def parameter(self, name: str) -> Tensor:
        return self._model.get_parameter(name)

    def run(self, layer: Layer, call: Call) -> Any:
        args = [_moved(value, self._device) for value in call.args]
        kwargs = {key: _moved(value, self._device) for key, value in call.kwargs.items()}
        return _moved(self._forwards[layer.name](*args, **kwargs), _CPU)

    def _load_entrance(self, dtype: torch.dtype) -> None:
        """Embeddings can be gigabytes, so they stay mapped, and only the rows that are looked up are converted."""
        inventory = self._inventory
        layers, head = below(map(self._inventory.path, inventory.layers)), f"{inventory.head.name}.weight"

        def in_dtype(rows: Tensor) -> Tensor:
            return rows.to(dtype) if rows.is_floating_point() else rows

        for maker in self._parameters.makers:
            targets = [target for target in maker.targets if not target.startswith(layers)]
            modules = {target: self._model.get_submodule(target.rpartition(".")[0]) for target in targets}
            if tables := [target for target in targets if isinstance(modules[target], nn.Embedding)]:
                tensor = next(iter(maker.make(lambda name: self._entries[name].tensor()).values()))
                for target in tables:
                    self._parameters.put(target, tensor)
                    modules[target].register_forward_hook(lambda *call: tree_map_only(Tensor, in_dtype, call[-1]))
            elif targets and not any(name == head or inventory.in_tower(name) for name in maker.sources):
                self._parameters.load([maker], self._read, _CPU)

    def _makers(self, layer: Layer) -> list[Maker]:
        inside = f"{self._inventory.path(layer)}."
        return [maker for maker in self._parameters.makers if any(name.startswith(inside) for name in maker.targets)]

    def _read(self, name: str) -> Tensor:
        return read_finite(self._entries[name])


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, MutableMapping):  # in place, since later layers read what this one adds
        value.update({key: _moved(item, device) for key, item in value.items()})
        return value
    if isinstance(value, list):
        value[:] = send_to_device(value, device)
        return value
    return send_to_device(value, device)


def _note_largest(largest: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    largest.copy_(torch.maximum(largest, torch.stack([keys.abs().amax(), values.abs().amax()]).float()))
    return keys, values
