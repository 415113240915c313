"""The ops of `Backend` on the C core. Each call names the fields of its struct in calls.h, in order."""

# ruff: noqa: C408
# dict(name=...) reads like the keywords that it joins.

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from ..costs import StepCosts
from ..operands import (
    ACTIVATIONS,
    FP8,
    PAGE,
    Activations,
    Attention,
    Batch,
    KVCache,
    Norm,
    Quantizer,
    Recurrence,
    Router,
    Routing,
    Screen,
    Weight,
    ceil_div,
    round_up,
)
from ..reference import Reference
from .calls import Arguments
from .elementwise import Elementwise
from .library import BFLOAT16_ISAS, Library
from .memory import Arena, Pool, lazy_zeros
from .recording import Recording

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
# The unit that one lane of a panel holds: two columns of FP8 or bfloat16, one of the others.
_LANE_TYPES = {torch.float32: torch.int32, torch.bfloat16: torch.int32, torch.float16: torch.int16, FP8: torch.int16}
_BFLOAT16_FREE_ROWS = 5.0  # fitted to SmolLM2's steps of 1, 8 and 16 tokens; larger models have more
_SAMPLED_ROWS = 1024  # of a head, which give its columns' centres and spreads
_HEAP_BYTES = 32 << 10  # well below the size at which malloc maps or trims


class CpuBackend(Reference):
    name = "cpu"
    graphs = True

    def __init__(self, isa: str | None = None, narrow: bool = False) -> None:
        """If `narrow`, it takes 16 bits where that is faster: for the cache, and for rows that meet FP8 unquantized."""
        super().__init__(torch.device("cpu"))
        self._narrow = self._narrow_rows = narrow
        self.library = Library(isa)
        self._arena = Arena()
        self._eager_pool, self._recorded_pool = Pool(_HEAP_BYTES), Pool()
        self._recording: Recording | None = None

    @property
    def costs(self) -> StepCosts:
        costs = dataclasses.replace(super().costs, exact=True)
        return dataclasses.replace(costs, free_rows=_BFLOAT16_FREE_ROWS) if self.library.isa in BFLOAT16_ISAS else costs

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.float16 if self._narrow else self.dtype

    @property
    def torch_kernels(self) -> Mapping[OpOverload, Callable[..., Tensor]]:
        return Elementwise(self._empty, self._call).kernels()

    @contextlib.contextmanager
    def as_reference(self) -> Iterator[None]:
        """torch cannot read its weights, but its products can keep to float32."""
        before, self._narrow_rows = self._narrow_rows, False
        try:
            yield
        finally:
            self._narrow_rows = before

    def packing_briefly(self) -> contextlib.AbstractContextManager[None]:
        return self._arena.lending()

    def pack(
        self, data: Tensor, scale: Tensor, bias: Tensor | None = None, group: int = 0, in_blocks: bool = False
    ) -> Weight:
        (experts, rows, columns), panel = data.shape, self.library.panel
        missing = -rows % panel
        raw = data.contiguous().view(torch.uint8)
        if missing or columns % 2:
            raw = F.pad(raw, (0, columns % 2 * data.itemsize, 0, missing))
        lanes = raw.view(_LANE_TYPES[data.dtype]).unflatten(1, (-1, panel)).transpose(2, 3)
        packed = self._arena.store(lanes).view(data.dtype)
        scale = self._arena.store(F.pad(scale.float().transpose(1, 2), (0, missing)))
        bias = None if bias is None else self._arena.store(F.pad(bias.float().expand(experts, rows), (0, missing)))
        return Weight(packed, scale, bias, experts, rows, columns, group)

    def screened(self, head: Weight, leading: Tensor, ceiling: float) -> Weight:
        sample = self.embed(torch.arange(0, head.rows, ceil_div(head.rows, _SAMPLED_ROWS), dtype=torch.int32), head)
        spread, centre = torch.std_mean(F.pad(sample, (0, head.columns % 2)), dim=0, correction=0)
        spread.clamp_(min=max(float(spread.mean()) / 100, 1e-10))
        rows = round_up(head.rows, self.library.panel)
        codes, factors = self._arena.empty((rows, len(centre)), torch.int8), self._arena.empty((rows, 3), torch.float32)
        copy = dict(centre=centre, spread=spread, codes=codes, factors=factors)
        matrix = dict(weight=head.data, type=_TYPES[head.data.dtype], width=head.rows, columns=head.columns)
        self._call("pack_screen", **matrix, **copy)
        return dataclasses.replace(head, screen=Screen(leading, ceiling, copy))

    def screen_bytes(self, head: Weight) -> int:
        rows, columns = round_up(head.rows, self.library.panel), round_up(head.columns, 2)
        return rows * (columns + 3 * 4) + columns * 2 * 4 + 4  # codes, factors, centres, spreads and the count

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return lazy_zeros(shape, dtype)

    def _page_shapes(self, spec: Attention) -> tuple[tuple[int, ...], tuple[int, ...]]:
        keys = spec.kv_heads, round_up(spec.head_dim, 16), PAGE
        return keys, (spec.kv_heads, PAGE, round_up(spec.value_width, 16))

    def _as_cache(self, spec: Attention, keys: Tensor, values: Tensor) -> KVCache:
        return KVCache(keys.transpose(2, 3)[..., : spec.head_dim], values[..., : spec.value_width])

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A list of our C calls and the torch ops between them. All share one pool, since one runs at a time."""
        self._recording = Recording(self.library, self._recorded_pool)
        try:
            return self._recording.record(step)
        finally:
            self._recording = None

    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        out = self._empty((len(ids), table.columns))
        matrix = dict(table=table.data, type=_TYPES[table.data.dtype], rows=table.rows, columns=table.columns)
        self._call("embed", ids=ids, **matrix, first=first, multiplier=float(multiplier), out=out, count=len(ids))
        return out

    def quantize(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        rows, width = x.shape
        return Activations(x) if quantizer is None else self._row_op("quantize", rows, width, quantizer, x=x)

    def scaled_mm(
        self,
        x: Activations,
        weight: Weight,
        routing: Routing | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        rows = x.values.shape[0]
        pairs = rows if routing is None else routing.order.shape[0]
        out = self._empty((pairs, weight.rows)) if out is None else out
        gemm = dict(
            x=x.values,
            x_stride=x.values.stride(0) * x.values.itemsize,
            x_scale=x.scale,
            x_groups=1 if x.scale is None else x.scale.shape[1],
            weight=weight.data,
            type=_TYPES[weight.data.dtype],
            scale=weight.scale,
            groups=weight.scale.shape[1],
            bias=weight.bias,
            out=out,
            pairs=pairs,
            width=weight.rows,
            columns=weight.columns,
            group=x.group or weight.group,
            order=None if routing is None else routing.order,
            starts=None if routing is None else routing.starts,
            experts=weight.experts,
            pairs_per_row=pairs // max(rows, 1),
            narrow=self._narrow_rows,
        )
        if screen := weight.screen:
            bounds = self._empty((rows, weight.data.shape[1]))
            for op in ("bound_logits", "settle_logits"):
                self._call(op, **gemm, **screen.copy, leading=screen.leading, ceiling=screen.ceiling, bounds=bounds)
        else:
            self._call("scaled_mm", **gemm)
        return out if dtype in (None, torch.float32) else out.to(dtype)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, quantizer: Quantizer | None) -> Activations:
        rows, width = residual.shape
        return self._row_op(
            "add_norm",
            rows,
            width,
            quantizer,
            residual=residual,
            delta=delta,
            weight=norm.weight,
            bias=norm.bias,
            eps=float(norm.eps),
        )

    def activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        rows, width = x.shape[0], x.shape[1] // (1 + gated)
        return self._row_op("activate", rows, width, quantizer, x=x, function=ACTIVATIONS.index(function), gated=gated)

    def rope_and_cache(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
        half = 0 if spec.rotary is None else spec.rotary.shape[1] // 2
        norms: Arguments = dict(q_norm=None, k_norm=None, eps=0.0)
        if spec.q_norm and spec.k_norm:
            norms = dict(q_norm=spec.q_norm.weight, k_norm=spec.k_norm.weight, eps=float(spec.q_norm.eps))
        tokens = dict(tokens=qkv.shape[0], slots=batch.slots[spec.group], angles=batch.angles)
        rotation = dict(rotary=spec.rotary, half=half, interleaved=spec.interleaved)
        self._call("rope_and_cache", **_layer(qkv, spec, cache, batch), **tokens, **rotation, **norms)

    def attention(
        self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None = None
    ) -> Tensor:
        out = self._empty((qkv.shape[0], spec.heads * spec.value_width))
        self._call(
            "attention",
            **_layer(qkv, spec, cache, batch),
            sequences=batch.table_rows.shape[0],
            horizons=batch.last_seen,
            starts=batch.starts,
            table_rows=batch.table_rows,
            tables=batch.tables[spec.group],
            table_stride=batch.tables.stride(1),
            window=spec.window,
            chunked=spec.chunked,
            scale=float(spec.scale),
            softcap=float(spec.softcap),
            sinks=spec.sinks,
            absorbed=absorbed,
            out=out,
        )
        return out

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: Batch) -> Tensor:
        out = self._empty(x.shape)
        inputs = dict(x=x, x_stride=x.stride(0), columns=x.shape[1], width=len(taps), taps=taps, bias=bias)
        self._call("convolve", **_runs(state, batch), **inputs, silu=silu, out=out)
        return out

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        spec: Recurrence,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        out = self._empty(v.shape)
        inputs = dict(q=q, k=k, v=v, log_decay=log_decay, beta=beta)
        strides = dict(q_stride=q.stride(0), k_stride=k.stride(0), v_stride=v.stride(0))
        strides |= dict(decay_stride=log_decay.stride(0), beta_stride=beta.stride(0))
        sizes = dict(heads=v.shape[1], key_heads=k.shape[1], key_dim=k.shape[2], value_dim=v.shape[2])
        rule = dict(per_key=log_decay.dim() == 3, delta=spec.delta, normalise=spec.normalise, scale=float(spec.scale))
        self._call("recur", **_runs(state, batch), **inputs, **strides, **sizes, **rule, out=out)
        return out

    def route(self, logits: Tensor, router: Router) -> Routing:
        rows, experts = logits.shape
        router.check(experts)
        weights, chosen = self._empty((rows, router.top_k)), self._empty((rows, router.top_k), torch.int32)
        self._call(
            "choose_experts",
            logits=logits.contiguous(),
            bias=router.bias,
            rows=rows,
            experts=experts,
            top_k=router.top_k,
            renormalise=router.renormalise,
            sigmoid=router.scoring == "sigmoid",
            groups=router.groups,
            top_groups=router.top_groups,
            group_top=router.group_top,
            scale=float(router.scale),
            weights=weights,
            chosen=chosen,
        )
        return self.sort_pairs(chosen, weights, experts)

    def sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        pairs = chosen.numel()
        order, starts = self._empty((pairs,), torch.int32), self._empty((experts + 1,), torch.int32)
        self._call("sort_pairs", chosen=chosen.contiguous(), pairs=pairs, experts=experts, order=order, starts=starts)
        return Routing(weights.contiguous(), order, starts)

    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        (rows, top_k), width = routing.weights.shape, pairs.shape[1]
        out = self._empty((rows, width))
        self._call("combine", pairs=pairs, weights=routing.weights, out=out, rows=rows, top_k=top_k, width=width)
        return out

    def penalise(self, logits: Tensor, counts: Tensor, count_rows: Tensor, penalties: Tensor) -> Tensor:
        out = self._empty(logits.shape)
        settings = dict(counts=counts, count_rows=count_rows, penalties=penalties)
        self._call("penalise", **_logits(logits), **settings, out=out)
        return out

    def draw(self, logits: Tensor, draws: Tensor, filters: Tensor | None) -> Tensor:
        tokens = self._empty((len(logits),), torch.int32)
        self._call("draw", **_logits(logits), draws=draws, filters=filters, tokens=tokens)
        return tokens.long()

    def _row_op(self, op: str, rows: int, width: int, quantizer: Quantizer | None, **arguments: object) -> Activations:
        if quantizer is None:
            quantizer, out = Quantizer(), Activations(self._empty((rows, width)))
        else:
            scale = self._empty((rows, quantizer.groups(width)))
            out = Activations(self._empty((rows, width), FP8), scale, quantizer.group)
        sink = dict(values=out.values, scale=out.scale, rows=rows, width=width)
        self._call(op, **sink, group=quantizer.group, fixed=quantizer.scale, limit=float(quantizer.limit), **arguments)
        return out

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return (self._eager_pool if self._recording is None else self._recorded_pool).empty(shape, dtype)

    def _call(self, op: str, **arguments: object) -> None:
        call = self.library.encoders[op].encode(arguments)
        self.library.run(call)
        if self._recording is not None:
            self._recording.add_call(call, arguments)


def _layer(qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Arguments:
    fp8 = cache.keys.dtype == FP8
    return dict(
        qkv=qkv,
        keys=cache.keys,
        values=cache.values,
        type=_TYPES[cache.keys.dtype],
        heads=spec.heads,
        kv_heads=spec.kv_heads,
        dim=spec.head_dim,
        value_dim=spec.value_width,
        padded_dim=cache.keys.stride(1) // PAGE,
        padded_value_dim=cache.values.stride(2),
        block_stride=cache.keys.stride(0),
        k_scale=float(spec.k_scale) if fp8 else 1.0,
        v_scale=float(spec.v_scale) if fp8 else 1.0,
        positions=batch.positions,
    )


def _logits(logits: Tensor) -> Arguments:
    return dict(logits=logits.contiguous(), rows=logits.shape[0], width=logits.shape[1])


def _runs(state: Tensor, batch: Batch) -> Arguments:
    return dict(
        sequences=batch.table_rows.shape[0],
        starts=batch.starts,
        positions=batch.positions,
        table_rows=batch.table_rows,
        state_rows=batch.state_rows,
        state=state,
        state_stride=state.stride(0),
    )
