"""The ops of `Backend` as Triton launches: on a GPU, or interpreted on a CPU."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import next_power_of_2

from ..operands import (
    FP8,
    Activations,
    Attention,
    Batch,
    KVCache,
    Norm,
    Quantizer,
    Recurrence,
    Router,
    Routing,
    Weight,
    ceil_div,
    round_up,
)
from . import recurrent, tuning, verify
from .attention import launch as attention_launch
from .gemm import launch as gemm_launch
from .gemm import tiles
from .launcher import Launcher
from .routing import choose_experts_kernel, combine_kernel, embed_kernel, sort_pairs_kernel
from .rows import activate_kernel, add_norm_kernel
from .sampling import cutoff_kernel, penalise_kernel
from .target import Target

_BLOCK_ROWS = 128  # of the usual block scale


class TritonBackend(Launcher):
    name = "triton"

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32, target: Target | None = None) -> None:
        super().__init__(device, dtype, target, tuning.load(device))
        self.graphs = not self.interpreted
        self._counters = torch.zeros(tiles.MOST_FILL, dtype=torch.int32, device=device)
        self._pool = None if self.interpreted else torch.cuda.graph_pool_handle()

    def as_reference(self) -> contextlib.AbstractContextManager[None]:
        return verify.replacing(self, partial(verify.reference_op, self))

    def pack(
        self, data: Tensor, scale: Tensor, bias: Tensor | None = None, group: int = 0, in_blocks: bool = False
    ) -> Weight:
        experts, rows, columns = data.shape
        data = data.to(self.device).contiguous()
        if missing := -columns % tiles.ALIGNMENT:
            data = F.pad(data.view(torch.uint8), (0, missing * data.itemsize)).view(data.dtype)
        if data.dtype == FP8 and self.fp8 != FP8:
            data, scale = to_fnuz(data), scale * self.fp8_gain
        scale_rows = _BLOCK_ROWS if group and (in_blocks or _in_blocks(scale)) else 1
        packed = super().pack(data, scale[:, ::scale_rows], bias, group)
        return Weight(packed.data, packed.scale, packed.bias, experts, rows, columns, group, scale_rows, self._counters)

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A CUDA graph. All share one memory pool, since only one runs at a time.

        A failed capture leaves torch's allocator capturing. So a step that waits for the device, to read a value
        or to upload one, fails in the run before, which also compiles and loads its kernels.
        """
        with _refusing_waits():
            step()
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                result = step()
        finally:
            torch.cuda.set_stream(stream)  # after a failure, torch stays on the capture's own

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        out = self.empty(len(ids), table.columns)
        sizes = (first, table.rows, table.columns, table.data.stride(1))
        self.launch(
            embed_kernel,
            (len(ids), ceil_div(table.columns, 1024)),
            ids,
            table.data,
            out,
            float(multiplier),
            *sizes,
            BLOCK=1024,
        )
        return out

    def quantize(self, x: Tensor, quantizer: Quantizer | None) -> Activations:
        if quantizer is None and x.shape[1] % tiles.ALIGNMENT == 0:
            return Activations(x)
        return self._activate(x, "identity", False, quantizer)

    def scaled_mm(
        self,
        x: Activations,
        weight: Weight,
        routing: Routing | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is None:
            out = self.empty(len(x.values if routing is None else routing.order), weight.rows, dtype=dtype)
        gemm_launch.scaled_mm(self, x, weight, routing, out)
        return out

    def add_norm(self, residual: Tensor, delta: Tensor | None, norm: Norm, quantizer: Quantizer | None) -> Activations:
        rows, width = residual.shape
        inputs = (residual, delta, norm.weight, norm.bias, norm.eps)
        return self._row_op(add_norm_kernel, inputs, rows, width, next_power_of_2(width), quantizer)

    def activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        return self._activate(x, function, gated, quantizer)

    def rope_and_cache(self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch) -> None:
        attention_launch.rope_and_cache(self, qkv, spec, cache, batch)

    def attention(
        self, qkv: Tensor, spec: Attention, cache: KVCache, batch: Batch, absorbed: Tensor | None = None
    ) -> Tensor:
        return attention_launch.attention(self, qkv, spec, cache, batch, absorbed)

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool, state: Tensor, batch: Batch) -> Tensor:
        return recurrent.convolve(self, x, taps, bias, silu, state, batch)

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
        return recurrent.recur(self, q, k, v, log_decay, beta, spec, state, batch)

    def route(self, logits: Tensor, router: Router) -> Routing:
        tokens, experts = logits.shape
        router.check(experts)
        weights = self.empty(tokens, router.top_k, dtype=torch.float32)
        chosen = self.empty(tokens, router.top_k, dtype=torch.int32)
        self.launch(
            choose_experts_kernel,
            (tokens,),
            *(logits.contiguous(), router.bias, weights, chosen, float(router.scale)),
            EXPERTS=experts,
            TOP_K=router.top_k,
            RENORMALISE=router.renormalise,
            SIGMOID=router.scoring == "sigmoid",
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            GROUP_TOP=router.group_top,
            BLOCK=next_power_of_2(experts),
            num_warps=1,
        )
        return self._sort_pairs(chosen, weights, experts)

    def sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        return self._sort_pairs(chosen.contiguous(), weights.contiguous(), experts)

    def combine(self, pairs: Tensor, routing: Routing) -> Tensor:
        (tokens, top_k), width = routing.weights.shape, pairs.shape[1]
        out = self.empty(tokens, width)
        self.launch(
            combine_kernel, (tokens, ceil_div(width, 1024)), pairs, routing.weights, out, width, TOP_K=top_k, BLOCK=1024
        )
        return out

    def penalise(self, logits: Tensor, counts: Tensor, count_rows: Tensor, penalties: Tensor) -> Tensor:
        (rows, width), out = logits.shape, torch.empty_like(logits)
        operands = (logits, counts, count_rows, penalties, out, width)
        self.launch(penalise_kernel, (rows, ceil_div(width, 2048)), *operands, BLOCK=2048)
        return out

    def cutoff(self, probabilities: Tensor, filters: Tensor) -> Tensor:
        rows, width = probabilities.shape
        out = self.empty(rows, 1, dtype=torch.float32)
        self.launch(cutoff_kernel, (rows,), probabilities, filters, out, width, BLOCK=2048, num_warps=16)
        return out

    def _sort_pairs(self, chosen: Tensor, weights: Tensor, experts: int) -> Routing:
        order, starts = self.empty(chosen.numel(), dtype=torch.int32), self.empty(experts + 1, dtype=torch.int32)
        self.launch(sort_pairs_kernel, (experts + 1,), chosen, order, starts, len(order), BLOCK=1024)
        return Routing(weights, order, starts)

    def _activate(self, x: Tensor, function: str, gated: bool, quantizer: Quantizer | None) -> Activations:
        rows, width = len(x), x.shape[1] // (1 + gated)
        block = min(next_power_of_2(width), 8192)
        inputs = (x, x.stride(0))
        return self._row_op(activate_kernel, inputs, rows, width, block, quantizer, FUNCTION=function, GATED=gated)

    def _row_op(
        self,
        kernel: Any,
        inputs: tuple[object, ...],
        rows: int,
        width: int,
        block: int,
        quantizer: Quantizer | None,
        **options: object,
    ) -> Activations:
        padded = round_up(width, tiles.ALIGNMENT)
        out = self.empty(rows, padded, dtype=self.fp8 if quantizer else None)
        scale = out.new_empty(rows, quantizer.groups(width), dtype=torch.float32) if quantizer else None
        quantizer = quantizer or Quantizer()
        block = max(block, tiles.ALIGNMENT, quantizer.group)
        limit = min(quantizer.limit, torch.finfo(torch.float32).max)
        sink = (self.writable(out), scale, quantizer.scale, limit, width, padded)
        options |= self.target.warp_options(min(max(block // 512, 1), 16))
        self.launch(kernel, (rows,), *inputs, *sink, GROUP=quantizer.group, BLOCK=block, **options)
        return Activations(out[:, :width], scale, quantizer.group, padded=True)


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _in_blocks(scale: Tensor) -> bool:
    """Whether each block of rows has one scale. Not so if a fused member or a rank's slice starts inside a block."""
    return torch.equal(scale[:, ::_BLOCK_ROWS].repeat_interleave(_BLOCK_ROWS, 1)[:, : scale.shape[1]], scale)


def to_fnuz(codes: Tensor) -> Tensor:
    """e4m3fn codes as e4m3fnuz codes of half the value, for MI300."""
    raw = codes.view(torch.uint8)
    if bool(((raw & 0x7F) == 0x7F).any()):
        raise ValueError("the FP8 values hold NaN, which e4m3fnuz would read as 240")
    return raw.masked_fill(raw == 0x80, 0).view(torch.float8_e4m3fnuz)  # negative zero is its NaN
