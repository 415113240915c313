"""The native decoder. Every family, dialect and backend runs this forward pass."""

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
class DecoderLayer:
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
    layers: list[DecoderLayer]
    final_norm: Norm
    head: Weight
    sum_ranks: Callable[[Tensor], Tensor]  # adds up every rank's part

    mode = "packed"
    replayable = True
    states = None  # nothing is kept outside the paged cache
    state_bytes = token_bytes = 0

    @property
    def attentions(self) -> list[Attention]:
        return [layer.attention for layer in self.layers]

    @property
    def vocabulary(self) -> int:
        return self.architecture.vocab

    @property
    def logit_columns(self) -> int:
        """Those that this rank computes."""
        return self.head.rows

    def forward(
        self, batch: Batch, caches: list[KVCache], wanted: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Logits in float32, of the `wanted` rows or of all. Unless put in `out`, they last until the next call."""
        ops = self.ops
        multiplier = self.architecture.embedding_multiplier
        residual = self.sum_ranks(ops.embed(batch.tokens, self.embedding, multiplier, self.first_token))
        delta = None if self.positions is None else ops.embed(batch.positions, self.positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = ops.add_norm(residual, delta, layer.attention_norm, layer.qkv.quantizer)
            qkv = ops.scaled_mm(x, layer.qkv.weight)
            ops.rope_and_cache(qkv, layer.attention, cache, batch)
            mixed = ops.attention(qkv, layer.attention, cache, batch)
            if wanted is not None and layer is self.layers[-1]:  # the other rows have filled the cache, and are done
                residual, mixed = residual[wanted], mixed[wanted]
            delta = self.sum_ranks(ops.scaled_mm(ops.quantize(mixed, layer.out.quantizer), layer.out.weight))
            delta = self.sum_ranks(self._mlp(layer, residual, delta))
        x = ops.add_norm(residual, delta, self.final_norm, None)
        return ops.scaled_mm(x, self.head, dtype=torch.float32, out=out)

    def _mlp(self, layer: DecoderLayer, residual: Tensor, delta: Tensor) -> Tensor:
        ops, a, routing = self.ops, self.architecture, None
        if layer.router is None:
            x = ops.add_norm(residual, delta, layer.mlp_norm, layer.up.quantizer)
        else:  # the router reads its input before that is quantized
            x = ops.add_norm(residual, delta, layer.mlp_norm, None)
            routing = ops.route(ops.scaled_mm(x, layer.router), a.top_k, a.renormalise)
            x = ops.quantize(x.values, layer.up.quantizer)
        x = ops.activate(ops.scaled_mm(x, layer.up.weight, routing), a.activation, a.family.gated, layer.down.quantizer)
        y = ops.scaled_mm(x, layer.down.weight, routing)
        return y if routing is None else ops.combine(y, routing)
