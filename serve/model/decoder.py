"""The one decoder. Every family, dialect and backend runs this forward pass."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fp8_format.models.architecture import Architecture
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, Batch, KVCache, Norm, Quantizer, Weight


@dataclass(frozen=True)
class Linear:
    weight: Weight
    quantizer: Quantizer | None  # of its input


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    router: Weight | None
    up: Linear
    down: Linear


@dataclass
class Decoder:
    architecture: Architecture
    ops: Backend
    embedding: Weight
    first_token: int  # of this rank's share of the vocabulary
    positions: Weight | None
    blocks: list[Block]
    final_norm: Norm
    head: Weight
    sum_ranks: Callable[[Tensor], Tensor] = lambda partial: partial

    def forward(
        self, batch: Batch, caches: list[KVCache], wanted: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Logits in float32, of the `wanted` rows or of all. Unless put in `out`, they last until the next call."""
        ops = self.ops
        multiplier = self.architecture.embedding_multiplier
        residual = self.sum_ranks(ops.embed(batch.tokens, self.embedding, multiplier, self.first_token))
        delta = None if self.positions is None else ops.embed(batch.positions, self.positions)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = ops.add_norm(residual, delta, block.attention_norm, block.qkv.quantizer)
            qkv = ops.scaled_mm(x, block.qkv.weight)
            ops.rope_and_cache(qkv, block.attention, cache, batch)
            mixed = ops.attention(qkv, block.attention, cache, batch)
            if wanted is not None and block is self.blocks[-1]:  # the other rows have filled the cache, and are done
                residual, mixed = residual[wanted], mixed[wanted]
            delta = self.sum_ranks(ops.scaled_mm(ops.quantize(mixed, block.out.quantizer), block.out.weight))
            delta = self.sum_ranks(self._mlp(block, residual, delta))
        x = ops.add_norm(residual, delta, self.final_norm, None)
        return ops.scaled_mm(x, self.head, dtype=torch.float32, out=out)

    def _mlp(self, block: Block, residual: Tensor, delta: Tensor) -> Tensor:
        ops, a, routing = self.ops, self.architecture, None
        if block.router is None:
            x = ops.add_norm(residual, delta, block.mlp_norm, block.up.quantizer)
        else:  # the router reads its input before that is quantized
            x = ops.add_norm(residual, delta, block.mlp_norm, None)
            routing = ops.route(ops.scaled_mm(x, block.router), a.top_k, a.renormalise)
            x = ops.quantize(x.values, block.up.quantizer)
        x = ops.activate(ops.scaled_mm(x, block.up.weight, routing), a.activation, a.family.gated, block.down.quantizer)
        y = ops.scaled_mm(x, block.down.weight, routing)
        return y if routing is None else ops.combine(y, routing)
