"""A checkpoint's weights as the server packs and multiplies them, one layer at a time, for the quantizer's verdict."""

import contextlib
from collections.abc import Container, Iterator
from functools import partial

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import read_kv_scales
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import fast_attention, lending_cache
from fp8_format.models.inventory import Layer
from fp8_format.numerics import cast
from fp8_kernels.backends import create_backend

from ..model.calls import Calls
from ..model.loader import Loader
from ..model.split import Split


class PackedWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, spared: Container[str] = ()) -> None:
        """The `spared` projections' activations are not quantized, whatever the checkpoint says."""
        # In float32. On a card that is plain torch: it needs no compiler, and no kernel there has been checked yet.
        self._ops = create_backend("auto" if device.type == "cpu" else "reference", device)
        self.device = self.home = self._ops.device
        self.dtype = self._ops.dtype
        self.inventory = checkpoint.inventory
        loader = Loader(checkpoint, Calls(self._ops, Split()), spared, fast_attention(self.inventory.config))
        self.model = loader.model
        self._linears = loader.linears
        if checkpoint.quant and checkpoint.quant.kv_cache:
            self._round_keys_and_values(checkpoint)

    @contextlib.contextmanager
    def loaded(self, layer: Layer) -> Iterator[None]:
        with self._ops.packing_briefly():
            for linear in self._linears[layer.name]:
                linear.load(Split())
            yield
            for linear in self._linears[layer.name]:
                linear.weight = None

    def _round_keys_and_values(self, checkpoint: Checkpoint) -> None:
        for attention in self.inventory.attentions:
            if attention.module == self.inventory.module(attention.name):  # otherwise it reads another's keys
                scales = read_kv_scales(checkpoint, attention.name) or (1.0, 1.0)
                lending_cache(self.model, attention.module, partial(_rounded, scales))


def _rounded(scales: tuple[float, float], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return cast.snap(keys / scales[0]) * scales[0], cast.snap(values / scales[1]) * scales[1]
