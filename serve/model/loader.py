"""Builds the decoder from a checkpoint: reads this rank's slices and packs them for the backend."""

from collections.abc import Sequence

import torch

from fp8_format.checkpoint.reader import read_finite, read_kv_scales, read_linear, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.models.layout import Projection, Stack
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, Norm, Quantizer, Weight

from ..parallel.partition import Partition
from .decoder import Block, Decoder, Linear
from .rope import rotary_table


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, ops: Backend, partition: Partition, weight_only: bool, length: int
    ) -> None:
        self.checkpoint, self.ops, self.partition, self.weight_only = checkpoint, ops, partition, weight_only
        self.architecture = checkpoint.architecture
        rope = self.architecture.rope
        self.rotary = None if rope is None else rotary_table(rope, length).to(ops.device)

    def load(self) -> Decoder:
        a, layout = self.architecture, self.checkpoint.layout
        vocabulary = self.partition.share(a.vocab)
        head = self._plain(layout.head, vocabulary, a.logits_multiplier)
        return Decoder(
            architecture=a,
            ops=self.ops,
            embedding=head if self._tied(vocabulary) else self._plain(layout.embedding, vocabulary),
            first_token=vocabulary.start,
            positions=self._plain(layout.positions) if layout.positions else None,
            blocks=[self.block(index) for index in range(len(layout.layers))],
            final_norm=self._norm(layout.final_norm),
            head=head,
        )

    def _tied(self, rows: range) -> bool:
        """Some files store a tied head twice."""
        pair = self.checkpoint.layout.embedding, self.checkpoint.layout.head
        if self.checkpoint.stored[pair[0].name] is self.checkpoint.stored[pair[1].name]:
            return True
        return self.architecture.tied and torch.equal(*(read_matrix(self.checkpoint, each, rows) for each in pair))

    def block(self, index: int) -> Block:
        layer = self.checkpoint.layout.layers[index]
        a, partition, width = self.architecture, self.partition, self.architecture.mlp_widths[index]
        k_scale, v_scale = read_kv_scales(self.checkpoint, layer.attention) or (1.0, 1.0)
        attention = Attention(
            heads=len(partition.heads),
            kv_heads=len(partition.kv_heads),
            head_dim=a.head_dim,
            scale=a.attention_scales[index],
            window=a.windows[index],
            rotary=self.rotary,
            q_norm=self._norm(f"{layer.attention}.q_norm") if a.family.qk_norm else None,
            k_norm=self._norm(f"{layer.attention}.k_norm") if a.family.qk_norm else None,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        return Block(
            attention_norm=self._norm(layer.attention_norm),
            qkv=self._linear((layer.qkv,), rows=partition.qkv_rows),
            attention=attention,
            out=self._linear((layer.out,), columns=partition.head_rows(partition.heads)),
            mlp_norm=self._norm(layer.mlp_norm),
            router=self._plain(layer.router) if layer.router else None,
            up=self._linear(layer.up, rows=partition.up_rows(width)),
            down=self._linear(layer.down, columns=partition.mlp_share(width)),
        )

    def _linear(self, stack: Stack, rows: Sequence[range] | None = None, columns: range | None = None) -> Linear:
        stored = read_linear(self.checkpoint, stack, rows, columns)
        scale, bias = stored.scale, stored.bias
        if columns is not None:  # its output is summed over the ranks, then added to the residual stream
            scale = scale * self.architecture.residual_multiplier
            bias = None if bias is None or self.partition.rank else bias * self.architecture.residual_multiplier
        quantizer = None
        if stored.activations != "none" and not self.weight_only:
            static = None if stored.input_scale is None else scale.new_tensor([stored.input_scale]).to(self.ops.device)
            quantizer = Quantizer(stored.activation_group, static, stored.activation_limit)
        return Linear(self.ops.pack(stored.weight, scale, bias, stored.group), quantizer)

    def _plain(self, projection: Projection, rows: range | None = None, multiplier: float = 1.0) -> Weight:
        matrix = read_matrix(self.checkpoint, projection, rows)
        return self.ops.pack(matrix[None], torch.full((1, len(matrix), 1), multiplier, dtype=torch.float32))

    def _norm(self, name: str) -> Norm:
        entries = self.checkpoint.entries
        weight, *bias = (
            read_finite(entries[part]).to(self.ops.device, torch.float32, copy=True)
            for part in (f"{name}.weight", f"{name}.bias")
            if part in entries
        )
        return Norm(weight, bias[0] if bias else None, self.architecture.eps)
