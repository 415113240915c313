"""The ways to put a step's sequences through transformers' model in Python. The start-up proof chooses among them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from fp8_format.discovery.blank import cache_argument
from fp8_format.discovery.mixing import AttentionCall, Mixing, Unpackable, attending
from fp8_kernels.operands import Attention, Batch, KVCache

from .calls import Calls
from .layers import AttentionLayer
from .states import States


class Forward(Protocol):
    mode: str
    attentions: list[Attention]  # this rank's heads, for each paged cache
    states: States | None

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        """The logits of the `wanted` rows, or of all. They may or may not be in `out`."""


class Packed:
    """All tokens in one row, with our paged attention. In a hybrid, the other mixers alone run once per sequence."""

    def __init__(self, model: Any, mixing: Mixing, calls: Calls, kv_scales: dict[str, tuple[float, float]]) -> None:
        self._model = model
        self._calls = calls
        if mixing.unpackable:
            raise Unpackable(mixing.unpackable)
        writers = [index for index, call in enumerate(mixing.calls) if call.writer == index]
        self._layers = []
        for index, call in enumerate(mixing.calls):
            spec = _attention(model, call, kv_scales.get(mixing.calls[call.writer].module, (1.0, 1.0)))
            cache = writers.index(call.writer)
            self._layers.append(AttentionLayer.of(spec, cache, call.writer == index, calls.split, calls.ops.device))
        self.attentions = [layer.own for layer in self._layers if layer.writes]
        self.mode = "hybrid" if mixing.mixers else "packed"
        self.states = States(attends=False) if mixing.mixers else None
        self._mixers = {}
        for mixer in map(model.get_submodule, mixing.mixers):
            assert self.states is not None
            in_turn = self.states.by_sequence(mixer, partial(DynamicCache, config=model.config))
            self._mixers[mixer] = partial(self._mix, in_turn)

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        if self.states:
            self.states.begin(batch)
        return self.logits(batch, caches, wanted)

    def logits(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None = None) -> Tensor:
        """All of a step but what the host does for the states, and so what a trace records."""
        ids, positions = batch.tokens[None].long(), batch.positions[None].long()
        attend = partial(self._attend, batch, caches, iter(self._layers))
        with attending(self._model, attend), replaced(self._mixers), _selecting(self._model, wanted):
            return self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]

    def _attend(
        self, batch: Batch, caches: list[KVCache], layers: Iterator[AttentionLayer], _module: Any, *args: Any, **_: Any
    ) -> tuple[Tensor, None]:
        """Queries, keys and values come as [1, heads, tokens, width], already rotated."""
        layer, dtype = next(layers), self._calls.ops.dtype
        parts = [part[0].transpose(0, 1).flatten(1).to(dtype) for part in args[:3]]
        mixed = self._calls.attend(torch.cat(parts, dim=1), layer, batch, caches)
        return mixed.view(1, len(mixed), layer.whole.heads, -1).to(args[0].dtype), None

    def _mix(self, in_turn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._calls.by_sequence(in_turn, args, kwargs)


class BySequence:
    """The whole model once for each sequence, with transformers' own attention and cache."""

    mode = "per-sequence"

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache_name = cache_argument(model) or ""
        if not self._cache_name:
            raise Unpackable("its forward takes no cache")
        self.attentions: list[Attention] = []
        self._states = States(attends=True)
        self.states: States | None = self._states

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        states = self._states
        states.begin(batch)
        logits = []
        for row, run in states.runs:
            own = None if wanted is None else wanted[(run.start <= wanted) & (wanted < run.stop)] - run.start
            cache = {self._cache_name: states.caches.get(row)}
            with _selecting(self._model, own):
                output = self._model(input_ids=batch.tokens[None, run].long(), use_cache=True, **cache)
            found = (value for name, value in output.items() if isinstance(value, Cache) or name == self._cache_name)
            states.caches[row] = next(found, None)
            logits.append(output.logits[0])
        return torch.cat(logits)


@contextlib.contextmanager
def replaced(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Gives modules another forward for a while."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward


def _attention(model: Any, call: AttentionCall, kv_scales: tuple[float, float]) -> Attention:
    return Attention(
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_dim=call.head_dim,
        scale=call.scale,
        window=call.window,
        k_scale=kv_scales[0],
        v_scale=kv_scales[1],
        softcap=call.softcap,
        sinks=model.get_parameter(call.sinks).float().reshape(call.heads) if call.sinks else None,
        value_dim=call.value_dim if call.value_dim != call.head_dim else 0,
    )


def _selecting(model: Any, wanted: Tensor | None) -> contextlib.AbstractContextManager[Any]:
    """Only these rows reach the head."""
    if wanted is None:
        return contextlib.nullcontext()
    return model.get_output_embeddings().register_forward_pre_hook(lambda _head, args: (args[0][:, wanted],))
