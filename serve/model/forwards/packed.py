"""Puts all of a step's tokens through transformers' model in one row. Whatever looks along that row is ours."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8_format.discovery.blank import cache_argument
from fp8_format.discovery.mixing import AttentionCall, Mixing, Unpackable, attending, unexpanded
from fp8_format.discovery.recurrent import recurring
from fp8_kernels.operands import Attention, Batch, Recurrence

from ..caches import Caches, CacheSpec, grouped
from ..calls import Calls
from ..images.encoded import ImageLayout
from ..layers import AttentionLayer, StateLayer
from .base import selecting
from .latent import absorb
from .states import States


class Packed:
    states: States | None = None

    def __init__(
        self,
        model: Any,
        mixing: Mixing,
        calls: Calls,
        kv_scales: dict[str, tuple[float, float]],
        length: int,
        images: ImageLayout | None,
    ) -> None:
        """No sequence is longer than `length`."""
        if mixing.unpackable:
            raise Unpackable(mixing.unpackable)
        self._model = model
        self._mixing = mixing
        self._calls = calls
        self._layers = _attention_layers(model, mixing, calls, kv_scales, length)
        self._has_axes = bool(images and images.axes > 1)
        self._image_levels = []  # the modules whose results images change
        if images:
            self._image_levels = [model.get_input_embeddings(), *map(model.get_submodule, images.inner)]
            two_way = tuple(f"{layer}." for layer in images.two_way)
            for index, call in enumerate(mixing.calls):
                self._layers[index] = replace(self._layers[index], two_way=call.module.startswith(two_way))
        self._latent = [model.get_submodule(call.module) for call in mixing.calls if call.expansion]
        self.linears = [linear for layer in self._layers for linear in layer.absorbed or ()]  # not yet loaded
        self.attentions = [(layer.own, layer.absorbed is not None) for layer in self._layers]  # and whether latent
        self._states = [StateLayer.of(call, index, calls.split) for index, call in enumerate(mixing.states)]
        attentions = tuple(layer.own for layer in self._layers if layer.writes)
        self.caches = CacheSpec(attentions, tuple(layer.shape for layer in self._states))

    def __call__(self, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        model = self._model
        step = _Step(self._calls, self._layers, self._states, batch, caches)
        ids, positions = batch.tokens[None].long(), batch.positions[None].long()
        with contextlib.ExitStack() as changes:
            changes.enter_context(attending(model, step.attend))
            changes.enter_context(recurring(model, self._mixing.mixers, step))
            changes.enter_context(unexpanded(self._latent))
            changes.enter_context(selecting(model, wanted))
            for module in map(model.get_submodule, self._mixing.counters):
                changes.enter_context(module.register_forward_pre_hook(partial(_count, positions[0]), with_kwargs=True))
            for level, module in enumerate(self._image_levels):
                changes.enter_context(module.register_forward_hook(partial(step.place, level)))
            places = self._calls.places(batch) if self._has_axes else positions
            return model(input_ids=ids, position_ids=places, use_cache=False).logits[0]


class _Step:
    """What the model calls in one pass. Its n-th attention has the n-th layer, and likewise for the states."""

    def __init__(
        self, calls: Calls, layers: list[AttentionLayer], states: list[StateLayer], batch: Batch, caches: Caches
    ) -> None:
        self._calls = calls
        self._layers = iter(layers)
        self._states = iter(states)
        self._batch = batch
        self._caches = caches

    def attend(self, _module: Any, *args: Any, **_: Any) -> tuple[Tensor, None]:
        """Queries, keys and values come as [1, heads, tokens, width], already rotated."""
        calls, layer = self._calls, next(self._layers)
        queries, keys, values = args[:3]
        latent: list[Any] = []
        if layer.absorbed:
            unrotated, queries = queries.split_with_sizes([layer.absorbed.to_latent.columns, keys.shape[3]], dim=3)
            latent = [self._rows(unrotated), calls.by_head(self._batch, len(layer.heads))]
        parts: list[Any] = [self._rows(part) for part in (queries, keys, values)]
        if layer.absorbed:
            parts[2] = calls.linear(parts[2], layer.absorbed.rounding)
        qkv = torch.cat(parts, dim=1)
        mixed = calls.attend(qkv, layer, self._batch, self._caches, *latent)
        return mixed.view(1, len(mixed), layer.whole.heads, -1).to(queries.dtype), None

    def place(self, level: int, _module: Any, _args: Any, x: Tensor) -> Tensor:
        if x.shape[:-1] != (1, len(self._batch.tokens)):  # a wrapper may also look up a token of its own
            return x
        return self._calls.place(x[0], level, self._batch)[None]

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        rows = x.to(self._calls.ops.dtype)
        return self._calls.convolve(rows, taps, bias, silu, next(self._states), self._batch, self._caches).to(x.dtype)

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, delta: bool, normalise: bool = False
    ) -> Tensor:
        spec = Recurrence(delta, normalise, k.shape[2] ** -0.5 if delta else 1.0)
        queries, keys, values = (x.to(self._calls.ops.dtype) for x in (q, k, v))
        y = self._calls.recur(
            queries, keys, values, log_decay, beta, spec, next(self._states), self._batch, self._caches
        )
        return y.to(v.dtype)

    def _rows(self, heads: Tensor) -> Tensor:
        return heads[0].transpose(0, 1).flatten(1).to(self._calls.ops.dtype)


class _Positions:
    """A cache that keeps nothing. Its length, added to each token's place in the row, is that token's position."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions

    def get_seq_length(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return self._positions - torch.arange(len(self._positions), device=self._positions.device)

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def _count(positions: Tensor, module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return args, {**kwargs, cache_argument(module): _Positions(positions)}


def _attention_layers(
    model: Any, mixing: Mixing, calls: Calls, kv_scales: dict[str, tuple[float, float]], length: int
) -> list[AttentionLayer]:
    writers = [index for index, call in enumerate(mixing.calls) if call.writer == index]
    written = [mixing.calls[index] for index in writers]
    stored = grouped([_attention(model, call, kv_scales.get(call.module, (1.0, 1.0))) for call in written], length)
    layers = []
    for index, call in enumerate(mixing.calls):
        cache = writers.index(call.writer)
        if (call.window, call.chunked) != (written[cache].window, written[cache].chunked):
            raise Unpackable(f"{call.module} reads the cache of a layer with another window")
        own = _attention(model, call, (stored[cache].k_scale, stored[cache].v_scale))
        spec = replace(own, window=stored[cache].window, chunked=stored[cache].chunked, group=stored[cache].group)
        layer = AttentionLayer.of(spec, cache, call.writer == index, calls.split, calls.ops.device)
        if call.expansion:
            layer = replace(layer, absorbed=absorb(model.get_submodule(call.module), call, layer.heads, calls))
        layers.append(layer)
    return layers


def _attention(model: Any, call: AttentionCall, kv_scales: tuple[float, float]) -> Attention:
    return Attention(
        heads=call.heads,
        kv_heads=call.kv_heads,
        head_dim=call.head_dim,
        scale=call.scale,
        window=call.window,
        chunked=call.chunked,
        k_scale=kv_scales[0],
        v_scale=kv_scales[0] if call.expansion else kv_scales[1],  # vLLM has one scale for a latent and its key
        softcap=call.softcap,
        sinks=model.get_parameter(call.sinks).float().reshape(call.heads) if call.sinks else None,
        value_dim=call.value_dim if call.value_dim != call.head_dim else 0,
    )
