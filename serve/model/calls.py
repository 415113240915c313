"""What a model's forward calls in place of its own math. A trace holds these, and the torch ops between them.

Tensors here are [rows, width]. Each call takes and gives what one device would, however its weight is split,
unless the trace has shown that less will do.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8_kernels.interface import Backend
from fp8_kernels.operands import Activations, Batch, Norm, Quantizer, Recurrence, Router, Routing, Weight

from .caches import Caches
from .images.batch import ImageBatch
from .layers import AttentionLayer, Linear, StateLayer, columns_of
from .split import Split

Method = TypeVar("Method", bound=Callable[..., Any])


class Reach(enum.Enum):
    """How much of a result this rank needs."""

    WHOLE = enum.auto()
    PADDED = enum.auto()  # its own columns, with zeros in the others' places
    OWN = enum.auto()  # its own columns alone, or its own term of the sum


def traced(method: Method) -> Method:
    """A trace records the call, and nothing that happens inside."""

    @functools.wraps(method)
    def call(calls: "Calls", *args: Any, **kwargs: Any) -> Any:
        if calls.tracer is None:
            return method(calls, *args, **kwargs)
        return calls.tracer.record(call, method, (calls, *args), kwargs)

    return cast(Method, call)


@dataclass(eq=False)
class Calls:
    ops: Backend
    split: Split
    # Only start-up sets these.
    tracer: Any = None
    unrounded: bool = False  # activations are not quantized
    jitter: float = 0.0  # every other input of a GEMM is made larger by this share

    @contextlib.contextmanager
    def switched(self, **switches: Any) -> Iterator[None]:
        before = vars(self).copy()
        vars(self).update(switches)
        try:
            yield
        finally:
            vars(self).update(before)

    @traced
    def embed(self, ids: Tensor, table: Weight, first: int) -> Tensor:
        """`first` is the first row of the table that this rank holds."""
        return self.split.sum(self.ops.embed(ids.int().contiguous(), table, 1.0, first))

    @traced
    def angles(self, table: Tensor, batch: Batch) -> Tensor:
        return _rotation(table, batch).index_select(0, batch.angles)

    @traced
    def places(self, batch: Batch) -> Tensor:
        """The positions of a rotation with several axes, which images move. A traced model uses `angles`."""
        if isinstance(batch, ImageBatch) and batch.places is not None:
            return batch.places[:, None]
        return batch.angles[None].long()

    @traced
    def place(self, x: Tensor, level: int, batch: Batch) -> Tensor:
        """Images' rows take the place of their tokens' embeddings at level 0, and are added at the others."""
        if not isinstance(batch, ImageBatch) or not len(batch.replaced):
            return x
        rows = batch.rows[level].to(x.dtype)
        return x.index_add(0, batch.replaced, rows) if level else x.index_copy(0, batch.replaced, rows)

    @traced
    def linear(
        self,
        x: Tensor | Activations,
        linear: Linear,
        routing: Routing | None = None,
        reach: Reach = Reach.WHOLE,
        out: Tensor | None = None,
        factor: float = 1.0,
    ) -> Tensor:
        """With `routing`, a row for each pair of a token and an expert. The result may or may not be in `out`."""
        dtype = torch.float32 if linear.precise else self.ops.dtype
        if linear.weight is None:
            return _stand_in(len(x if routing is None else routing.order), linear.rows, dtype, self.ops.device)
        if isinstance(x, Tensor):
            x = self._quantize(x, linear)
        weight = linear.times(factor)
        if linear.own_rows is None:
            y = self.ops.scaled_mm(x, weight, routing, dtype, out)
            return self.split.sum(y) if linear.own_columns and reach is Reach.WHOLE else y
        y = self.ops.scaled_mm(x, weight, routing, dtype)
        return y if reach is Reach.OWN else self._spread(y, linear, linear.own_rows, reach)

    @traced
    def norm(self, x: Tensor, norm: Norm, into: Linear | None = None) -> Tensor | Activations:
        """Here and below, a result that only goes `into` a GEMM is quantized for it in the same pass."""
        result = self.ops.add_norm(x.contiguous(), None, norm, self._quantizer(into))
        return result if into else result.values

    @traced
    def add_norm(
        self, residual: Tensor, delta: Tensor, norm: Norm, into: Linear | None = None
    ) -> tuple[Tensor, Tensor | Activations]:
        """The sum, which overwrites `residual`, and its norm."""
        residual = residual.contiguous()
        result = self.ops.add_norm(residual, delta.contiguous(), norm, self._quantizer(into))
        return residual, result if into else result.values

    @traced
    def activate(self, x: Tensor, function: str, gated: bool, into: Linear | None = None) -> Tensor | Activations:
        result = self.ops.activate(x.contiguous(), function, gated, self._quantizer(into))
        return result if into else result.values

    @traced
    def attend(
        self,
        qkv: Tensor,
        layer: AttentionLayer,
        batch: Batch,
        caches: Caches,
        unrotated: Tensor | None = None,
        by_head: Routing | None = None,
        reach: Reach = Reach.WHOLE,
    ) -> Tensor:
        """It overwrites `qkv`, which may hold every head or this rank's alone.

        In latent attention, that has only the rotated part of each query, and the rest is `unrotated`.
        """
        if layer.inputs is not None and qkv.shape[1] > len(layer.inputs):
            qkv = qkv.index_select(1, layer.inputs)
        qkv, cache = qkv.contiguous(), caches.paged[layer.cache]
        spec = layer.own
        if isinstance(batch, ImageBatch):
            if spec.rotary is not None:
                spec = replace(spec, rotary=_rotation(spec.rotary, batch))
            if layer.two_way:
                batch = replace(batch, horizons=batch.image_horizons)
        if layer.writes:
            self.ops.rope_and_cache(qkv, spec, cache, batch)
        if layer.absorbed and unrotated is not None:
            own = columns_of(layer.heads, layer.absorbed.to_latent.columns)
            absorbed = self._per_head(unrotated[:, own.start : own.stop], layer.absorbed.to_latent, by_head)
            latents = self.ops.attention(qkv, spec, cache, batch, absorbed)
            mixed = self._per_head(latents, layer.absorbed.from_latent, by_head)
        else:
            mixed = self.ops.attention(qkv, spec, cache, batch)
        if layer.inputs is None or reach is Reach.OWN:
            return mixed
        width = layer.whole.heads * layer.result_width
        padded = F.pad(mixed, (layer.outputs.start, width - layer.outputs.stop))
        return self.split.sum(padded) if reach is Reach.WHOLE else padded

    @traced
    def by_head(self, batch: Batch, heads: int) -> Routing:
        """Sends each head of each token to the expert of its number."""
        tokens, device = len(batch.tokens), self.ops.device
        pairs = torch.arange(tokens * heads, dtype=torch.int32, device=device).view(tokens, heads)
        starts = torch.arange(0, tokens * heads + 1, tokens, dtype=torch.int32, device=device)
        return Routing(torch.ones(tokens, heads, device=device), pairs.T.contiguous().view(-1), starts)

    @traced
    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, layer: StateLayer, batch: Batch, caches: Caches
    ) -> Tensor:
        return self.ops.convolve(_dense_rows(x), taps, bias, silu, caches.states[layer.index], batch)

    @traced
    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        spec: Recurrence,
        layer: StateLayer,
        batch: Batch,
        caches: Caches,
        reach: Reach = Reach.WHOLE,
    ) -> Tensor:
        """These have an axis for the heads, as the op's."""
        all_heads = v.shape[1]
        if layer.heads and layer.key_heads:
            q, k = (x[:, layer.key_heads.start : layer.key_heads.stop] for x in (q, k))
            v, log_decay, beta = (x[:, layer.heads.start : layer.heads.stop] for x in (v, log_decay, beta))
        q, k, v, log_decay, beta = map(_dense_rows, (q, k, v, log_decay, beta))
        y = self.ops.recur(q, k, v, log_decay, beta, spec, caches.states[layer.index], batch)
        if layer.heads is None:
            return y
        padded = F.pad(y, (0, 0, layer.heads.start, all_heads - layer.heads.stop))
        return self.split.sum(padded) if reach is Reach.WHOLE else padded

    @traced
    def route(self, logits: Tensor, router: Router) -> Routing:
        return self.ops.route(logits.contiguous(), router)

    @traced
    def sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        return self.ops.sort_pairs(chosen.int().contiguous(), weights.float().contiguous(), experts)

    @traced
    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        return self.ops.combine(pairs.contiguous(), routing)

    @traced
    def total(self, term: Tensor) -> Tensor:
        """Over the ranks. It may overwrite `term`."""
        return self.split.sum(term.contiguous())

    def _per_head(self, x: Tensor, linear: Linear, by_head: Routing | None) -> Tensor:
        pairs: Any = self.linear(x.reshape(-1, linear.columns), linear, by_head)
        return pairs.view(len(x), -1)

    def _quantizer(self, linear: Linear | None) -> Quantizer | None:
        return None if linear is None or self.unrounded else linear.quantizer

    def _quantize(self, x: Tensor, linear: Linear) -> Activations:
        if linear.own_columns and x.shape[1] == linear.columns:
            x = x[:, linear.own_columns.start : linear.own_columns.stop]
        if self.jitter:
            x = x * (1 + self.jitter * (torch.arange(x.shape[1], device=x.device) % 2)).to(x.dtype)
        return self.ops.quantize(x.contiguous(), self._quantizer(linear))

    def _spread(self, y: Tensor, linear: Linear, places: Tensor, reach: Reach) -> Tensor:
        padded = y.new_zeros(len(y), linear.rows).index_copy_(1, places, y)
        if reach is Reach.PADDED:
            return padded
        if linear.overlaps:
            holders = self.split.sum(y.new_zeros(linear.rows).index_fill_(0, places, 1))
            padded /= holders.clamp(min=1)
        return self.split.sum(padded)


def _rotation(table: Tensor, batch: Batch) -> Tensor:
    return batch.rotations.get(id(table), table) if isinstance(batch, ImageBatch) else table


def _dense_rows(x: Tensor) -> Tensor:
    """Some columns of a wider tensor need no copy."""
    return x if x[0].is_contiguous() else x.contiguous()


def _stand_in(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a product whose weight is not loaded yet. The rows differ, so that a router's choices do."""
    return torch.arange(rows * width, device=device).view(rows, width).sin().to(dtype)
