"""An original model's weights as plain tensors, for transformers' own arithmetic."""

import contextlib
from collections.abc import Collection, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp8_format.checkpoint.reader import read_finite
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import blank_model, fast_attention, lending_cache
from fp8_format.discovery.names import below
from fp8_format.discovery.parameters import Maker, Parameters, Read
from fp8_format.models.inventory import Layer


class PlainWeights:
    home = torch.device("cpu")

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, with_head: bool = True
    ) -> None:
        self.inventory = inventory = checkpoint.inventory
        self.device = device
        self.dtype = dtype
        self.model = blank_model(inventory.config, dtype, fast_attention(inventory.config))
        self._entries = checkpoint.entries
        self._parameters = Parameters(self.model, inventory, self._entries, dtype)
        self._parameters.hollow([name for name, _ in self.model.named_parameters(remove_duplicate=False)])
        self._load_entrance(dtype)
        if with_head:
            head = self.model.get_output_embeddings()
            stored = checkpoint.stored[inventory.head.name].weight
            head.weight = nn.Parameter(stored.tensor().to(head.weight.dtype), requires_grad=False)

    @contextlib.contextmanager
    def loaded(self, layer: Layer) -> Iterator[None]:
        """Gives one layer its weights for a while."""
        filled = self._parameters.load(self._makers(layer), self._read, self.device)
        for module in self.model.get_submodule(self.inventory.path(layer)).modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.to(self.device))
        yield
        self._parameters.hollow(filled)

    @contextlib.contextmanager
    def changed(self, layer: Layer, names: Collection[str], read: Read) -> Iterator[None]:
        """Replaces some tensors of the loaded layer for a while."""
        makers = [maker for maker in self._makers(layer) if any(name in names for name in maker.sources)]
        self._parameters.load(makers, read, self.device)
        yield
        self._parameters.load(makers, self._read, self.device)

    @contextlib.contextmanager
    def watching_cache(self, modules: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """For each attention module, the largest key and value that it would cache."""
        largest = {path: torch.zeros(2, dtype=torch.float32, device=self.device) for path in modules}
        with contextlib.ExitStack() as hooks:
            for path in modules:
                note = partial(_note_largest, largest[path])
                hooks.enter_context(lending_cache(self.model, path, note))
            yield largest

    def parameter(self, name: str) -> Tensor:
        return self.model.get_parameter(name)

    def _load_entrance(self, dtype: torch.dtype) -> None:
        """Embeddings can be gigabytes, so they stay mapped, and only the rows that are looked up are converted."""
        inventory = self.inventory
        layers, head = below(map(self.inventory.path, inventory.layers)), f"{inventory.head.name}.weight"

        def in_dtype(rows: Tensor) -> Tensor:
            return rows.to(dtype) if rows.is_floating_point() else rows

        for maker in self._parameters.makers:
            targets = [target for target in maker.targets if not target.startswith(layers)]
            modules = {target: self.model.get_submodule(target.rpartition(".")[0]) for target in targets}
            if tables := [target for target in targets if isinstance(modules[target], nn.Embedding)]:
                tensor = next(iter(maker.make(lambda name: self._entries[name].tensor()).values()))
                for target in tables:
                    self._parameters.put(target, tensor)
                    modules[target].register_forward_hook(lambda *call: tree_map_only(Tensor, in_dtype, call[-1]))
            elif targets and not any(name == head or inventory.in_tower(name) for name in maker.sources):
                self._parameters.load([maker], self._read, self.home)

    def _makers(self, layer: Layer) -> list[Maker]:
        inside = f"{self.inventory.path(layer)}."
        return [maker for maker in self._parameters.makers if any(name.startswith(inside) for name in maker.targets)]

    def _read(self, name: str) -> Tensor:
        return read_finite(self._entries[name])


def _note_largest(largest: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    largest.copy_(torch.maximum(largest, torch.stack([keys.abs().amax(), values.abs().amax()]).float()))
    return keys, values
