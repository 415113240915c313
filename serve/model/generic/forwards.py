"""The ways to put a step's sequences through transformers' model. The start-up proof chooses among them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from fp8_format.discovery.blank import cache_argument
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, Batch, KVCache

from .states import States
from .survey import PAGED, Survey, Unpackable, attending, use_attention


class Forward:
    """It changes the model until it is closed."""

    mode: str

    def __init__(self, model: Any, ops: Backend) -> None:
        self._model, self._ops = model, ops
        self.attentions: list[Attention] = []  # one for each paged cache
        self.states: States | None = None
        self._wanted: Tensor | None = None
        self._hook = model.get_output_embeddings().register_forward_pre_hook(self._select)

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None) -> Tensor:
        raise NotImplementedError

    def close(self) -> None:
        self._hook.remove()
        use_attention(self._model, "eager")

    def _select(self, _head: Any, args: tuple[Tensor]) -> tuple[Tensor]:
        return args if self._wanted is None else (args[0][:, self._wanted],)


class Packed(Forward):
    """All tokens in one row, with our paged attention. In a hybrid, the other mixers alone run once per sequence."""

    def __init__(self, model: Any, ops: Backend, kv_scales: dict[str, tuple[float, float]]) -> None:
        try:
            survey = Survey(model, ops.device)
        finally:
            use_attention(model, "eager")
        if not survey.calls and not survey.mixers:
            raise Unpackable("it attends in its own way")
        super().__init__(model, ops)
        use_attention(model, PAGED)
        writers = [index for index, call in enumerate(survey.calls) if call.writer == index]
        self._calls = []  # each one's constants, its cache, and whether it fills that
        for index, call in enumerate(survey.calls):
            k_scale, v_scale = kv_scales.get(survey.calls[call.writer].module, (1.0, 1.0))
            spec = replace(call.spec, k_scale=k_scale, v_scale=v_scale)
            self._calls.append((spec, writers.index(call.writer), call.writer == index))
        self.attentions = [spec for spec, _, writes in self._calls if writes]
        self._mixers = [model.get_submodule(path) for path in survey.mixers]
        self.mode = "hybrid" if self._mixers else "packed"
        if self._mixers:
            self.states = States(attends=False)
            for mixer in self._mixers:
                mixer.forward = self.states.by_sequence(mixer, partial(DynamicCache, config=model.config))

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None) -> Tensor:
        if self.states:
            self.states.begin(batch)
        self._wanted, ids, positions = wanted, batch.tokens[None].long(), batch.positions[None].long()
        with attending(partial(self._attend, batch, caches, iter(self._calls))):
            return self._model(input_ids=ids, position_ids=positions, use_cache=False).logits[0]

    def close(self) -> None:
        super().close()
        for mixer in self._mixers:
            del mixer.forward

    def _attend(
        self, batch: Batch, caches: list[KVCache], calls: Iterator[Any], _module: Any, *args: Any, **_: Any
    ) -> Any:
        """Queries, keys and values come as [1, heads, tokens, width], already rotated."""
        (spec, index, writes), query = next(calls), args[0]
        qkv = torch.cat([each.transpose(1, 2).flatten(2) for each in args[:3]], dim=2)[0].to(self._ops.dtype)
        if writes:
            self._ops.rope_and_cache(qkv, spec, caches[index], batch)
        mixed = self._ops.attention(qkv, spec, caches[index], batch)
        return mixed.view(1, len(qkv), spec.heads, -1).to(query.dtype, copy=True), None


class BySequence(Forward):
    """The whole model once for each sequence, with transformers' own attention and cache."""

    mode = "per-sequence"
    states: States

    def __init__(self, model: Any, ops: Backend) -> None:
        if not (name := cache_argument(model)):
            raise Unpackable("its forward takes no cache")
        super().__init__(model, ops)
        self._cache_name, self.states = name, States(attends=True)

    def __call__(self, batch: Batch, caches: list[KVCache], wanted: Tensor | None) -> Tensor:
        self.states.begin(batch)
        logits = []
        for row, run in self.states.runs:
            self._wanted = None if wanted is None else wanted[(run.start <= wanted) & (wanted < run.stop)] - run.start
            cache = {self._cache_name: self.states.caches.get(row)}
            output = self._model(input_ids=batch.tokens[None, run].long(), use_cache=True, **cache)
            found = (value for name, value in output.items() if isinstance(value, Cache) or name == self._cache_name)
            self.states.caches[row] = next(found, None)
            logits.append(output.logits[0])
        return torch.cat(logits)
