"""Speeds a tower up on a CPU, by standing in for the functions of torch in which it spends its time.

Their results come from a pool: faulting in new pages for each would cost more than a norm or a sum does.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import BFLOAT16_ISAS
from fp8_kernels.cpu.memory import Pool
from fp8_kernels.operands import PAGE, Attention, Batch, Norm, ceil_div

_PIECE_ROWS = 1024  # converted at a time, so that the copies stay in the cache


class HostOps(TorchFunctionMode):
    def __init__(self, isa: str, exact: bool) -> None:
        """Unless they must be `exact`, products are in bfloat16 where the processor has it, as towers are trained."""
        super().__init__()
        self._ops = CpuBackend(isa)  # its own: the engine's may be recording a step, and would keep the memory
        self._pool = Pool()
        self._rounds = not exact and isa in BFLOAT16_ISAS
        self._stand_ins: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
            F.linear: self._linear,
            F.gelu: self._gelu,
            F.layer_norm: self._layer_norm,
            Tensor.add: self._add,
            F.scaled_dot_product_attention: self._attention,
        }

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self._stand_ins and args and args[0].dtype == torch.float32 and args[0].numel():
            result = self._stand_ins[function](*args, **kwargs)
            if result is not None:
                return result
        return function(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._rounds:
            return self._rounded_linear(x, weight.bfloat16(), None if bias is None else bias.bfloat16())
        ops = self._ops
        with ops.packing_briefly():
            packed = ops.pack(weight[None], torch.ones(1, len(weight), 1), bias)
            return ops.scaled_mm(ops.quantize(_rows(x), None), packed).view(*x.shape[:-1], len(weight))

    def _rounded_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = _rows(x)
        out = self._pool.empty((len(rows), len(weight)))
        for piece, result in zip(rows.split(_PIECE_ROWS), out.split(_PIECE_ROWS), strict=True):
            result.copy_(F.linear(piece.bfloat16(), weight, bias))
        return out.view(*x.shape[:-1], len(weight))

    def _gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        function = "gelu" if approximate == "none" else "gelu_tanh"
        return self._ops.activate(_rows(x), function, False, None).values.view(x.shape)

    def _layer_norm(
        self, x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> Tensor | None:
        if weight is None or bias is None or weight.shape != x.shape[-1:]:
            return None
        norm = Norm(weight.float().contiguous(), bias.float().contiguous(), eps)
        return self._ops.add_norm(_rows(x), None, norm, None).values.view(x.shape)

    def _add(self, x: Tensor, other: Any, **options: Any) -> Tensor | None:
        if options or not isinstance(other, Tensor) or (other.shape, other.dtype) != (x.shape, x.dtype):
            return None
        return torch.add(x, other, out=self._pool.empty(tuple(x.shape)))

    def _attention(self, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Tensor | None:
        """Only where every patch of a tile sees every other. All are [tiles, heads, patches, width]."""
        scale = options.pop("scale", None)
        given = [value for value in (*others, *options.values()) if value is not None]
        if (
            any(isinstance(value, Tensor) or value for value in given)
            or q.dim() != 4
            or not q.shape == k.shape == v.shape
        ):
            return None
        tiles, heads, patches, width = q.shape
        ops, spec = self._ops, Attention(heads, heads, width, scale or width**-0.5)
        batch, cache = _whole_tile(patches), ops.new_cache(ceil_div(patches, PAGE), spec)
        out = self._pool.empty((tiles, patches, heads, width))
        parts = self._pool.empty((patches, 3, heads, width))
        for tile in range(tiles):
            qkv = torch.stack([part[tile].transpose(0, 1) for part in (q, k, v)], dim=1, out=parts).flatten(1)
            ops.rope_and_cache(qkv, spec, cache, batch)
            out[tile] = ops.attention(qkv, spec, cache, batch).view(patches, heads, width)
        return out.transpose(1, 2)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _whole_tile(patches: int) -> Batch:
    positions = torch.arange(patches, dtype=torch.int32)
    row = positions[:1]
    return Batch(
        tokens=positions,
        positions=positions,
        angles=positions,
        slots=positions[None],
        starts=positions.new_tensor([0, patches]),
        table_rows=row,
        state_rows=row,
        tables=positions[None, None, : ceil_div(patches, PAGE)],
        longest_run=patches,
        horizons=torch.full_like(positions, patches - 1),
    )
