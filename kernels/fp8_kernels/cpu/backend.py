"""The ops of `reference.Backend` on the C core. Argument order mirrors the structs in the C files."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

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
    Routing,
    Weight,
    round_up,
)
from ..reference import Backend
from .library import Argument, Library
from .memory import Arena, lazy_zeros

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, FP8: 3}
# The unit that one lane of a panel holds: two columns of FP8 or bfloat16, one of the others.
_LANE_TYPES = {torch.float32: torch.int32, torch.bfloat16: torch.int32, torch.float16: torch.int16, FP8: torch.int16}


class CpuBackend(Backend):
    name = "cpu"
    graphs = True

    def __init__(self, isa: str | None = None) -> None:
        super().__init__(torch.device("cpu"))
        self.library = Library(isa)
        self._arena = Arena()
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._recording: list[tuple[str, tuple[Argument, ...]]] | None = None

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
        bias = None if bias is None else self._arena.store(F.pad(bias.float(), (0, missing)))
        return Weight(packed, scale, bias, experts, rows, columns, group)

    def new_cache(self, blocks: int, spec: Attention, fp8: bool = False) -> KVCache:
        padded, dtype = round_up(spec.head_dim, 16), FP8 if fp8 else torch.float32
        keys = lazy_zeros((blocks, spec.kv_heads, padded, PAGE), dtype).transpose(2, 3)
        values = lazy_zeros((blocks, spec.kv_heads, PAGE, padded), dtype)
        return KVCache(keys[..., : spec.head_dim], values[..., : spec.head_dim])

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the calls of `step`, which may use only these ops, to replay them without Python."""
        recorded: list[tuple[str, tuple[Argument, ...]]] = []
        self._recording = recorded
        try:
            result = step()
        finally:
            self._recording = None
        program = b"".join(self.library.encode(*call) for call in recorded)
        # The program holds bare addresses, so the replay must keep their memory alive.
        storages = {a.data_ptr(): a for _, arguments in recorded for a in arguments if isinstance(a, Tensor)}

        def replay(_alive: object = storages) -> Tensor:
            self.library.run(program)
            return result

        return replay

    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        # A step embeds twice, tokens and positions, and needs both results at once.
        out = self._buffer(f"embed {table.data.data_ptr()}", len(ids), table.columns)
        kind = _TYPES[table.data.dtype]
        self._call("embed", ids, table.data, kind, table.rows, table.columns, first, float(multiplier), out, len(ids))
        return out

    def quantize(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        rows, width = x.shape
        return Activations(x) if quantizer is None else self._row_op("quantize", rows, width, quantizer, (x,))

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
        out = self._buffer("scaled_mm", pairs, weight.rows) if out is None else out
        self._call(
            "scaled_mm",
            *(x.values, x.values.stride(0) * x.values.itemsize, x.scale, 1 if x.scale is None else x.scale.shape[1]),
            *(weight.data, _TYPES[weight.data.dtype], weight.scale, weight.scale.shape[1], weight.bias),
            *(out, pairs, weight.rows, weight.columns, x.group or weight.group),
            *((None, None) if routing is None else (routing.order, routing.starts)),
            *(weight.experts, pairs // max(rows, 1)),
        )
        return out if dtype in (None, torch.float32) else out.to(dtype)

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, quantizer: Quantizer | None) -> Activations:
        rows, width = residual.shape
        return self._row_op(
            "add_norm", rows, width, quantizer, (residual, delta, norm.weight, norm.bias, float(norm.eps))
        )

    def activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        rows, width = x.shape
        return self._row_op("activate", rows, width // (1 + gated), quantizer, (x, ACTIVATIONS.index(function), gated))

    def rope_and_cache(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
        half = 0 if spec.rotary is None else spec.rotary.shape[1] // 2
        norms: tuple[Argument, ...] = ()
        if spec.q_norm and spec.k_norm:
            norms = (spec.q_norm.weight, spec.k_norm.weight, float(spec.q_norm.eps))
        layer = _layer(qkv, spec, cache, batch)
        self._call("rope_and_cache", *layer, qkv.shape[0], batch.slots, batch.angles, spec.rotary, half, *norms)

    def attention(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> Tensor:
        out = self._buffer("attention", qkv.shape[0], spec.heads * spec.head_dim)
        sequences = (batch.table_rows.shape[0], batch.starts, batch.table_rows, batch.tables, batch.tables.stride(0))
        self._call("attention", *_layer(qkv, spec, cache, batch), *sequences, spec.window, float(spec.scale), out)
        return out

    def route(self, logits: Tensor, top_k: int, renormalise: bool) -> Routing:
        rows, experts = logits.shape
        weights = self._buffer("route", rows, top_k)
        chosen, order = self._buffer("route", 2, rows * top_k, torch.int32)
        starts = self._buffer("starts", 1, experts + 1, torch.int32)[0]
        for op in ("choose_experts", "sort_pairs"):
            self._call(op, logits, rows, experts, top_k, renormalise, weights, chosen, order, starts)
        return Routing(weights, order, starts)

    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        (rows, top_k), width = routing.weights.shape, pairs.shape[1]
        out = self._buffer("combine", rows, width)
        self._call("combine", pairs, routing.weights, out, rows, top_k, width)
        return out

    def _row_op(
        self, op: str, rows: int, width: int, quantizer: Quantizer | None, arguments: tuple[Argument, ...]
    ) -> Activations:
        if quantizer is None:
            quantizer, out = Quantizer(), Activations(self._buffer(op, rows, width))
        else:
            scale = self._buffer(f"{op} scale", rows, quantizer.groups(width))
            out = Activations(self._buffer(op, rows, width, FP8), scale, quantizer.group)
        sink = (out.values, out.scale, rows, width, quantizer.group, quantizer.scale, float(quantizer.limit))
        self._call(op, *sink, *arguments)
        return out

    def _buffer(self, owner: str, rows: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        buffer = self._buffers.get((owner, dtype))
        if buffer is None or buffer.numel() < rows * width:
            size = 2 ** math.ceil(math.log2(rows * width + 1))
            buffer = self._buffers[owner, dtype] = torch.empty(size, dtype=dtype)
        return buffer.as_strided((rows, width), (width, 1))

    def _call(self, op: str, *arguments: Argument) -> None:
        if self._recording is None:
            self.library.run(self.library.encode(op, arguments))
        else:
            self._recording.append((op, arguments))


def _layer(qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> tuple[Argument, ...]:
    fp8 = cache.keys.dtype == FP8
    scales = (float(spec.k_scale), float(spec.v_scale)) if fp8 else (1.0, 1.0)
    shape = (spec.heads, spec.kv_heads, spec.head_dim, cache.values.stride(2))
    return qkv, cache.keys, cache.values, fp8, *shape, *scales, batch.positions
