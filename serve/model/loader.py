"""Builds the decoder from a checkpoint: reads this rank's slices and packs them for the backend."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8_format.checkpoint.reader import GemmWeights, read_finite, read_kv_scales, read_linear, read_matrix
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.models.inventory import Matrix, Stack
from fp8_format.models.rope import rotary_table
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Attention, Norm, Quantizer, Weight

from ..parallel.partition import Partition
from .decoder import Decoder, DecoderLayer, Linear


def quantizer_for(stored: GemmWeights, device: torch.device) -> Quantizer | None:
    if stored.activations == "none":
        return None
    static = None if stored.input_scale is None else stored.scale.new_tensor([stored.input_scale]).to(device)
    return Quantizer(stored.activation_group, static, stored.activation_limit)


class Loader:
    def __init__(
        self, checkpoint: Checkpoint, ops: Backend, partition: Partition, weight_only: bool, length: int
    ) -> None:
        """`length` is the most positions that a sequence will have."""
        self.checkpoint = checkpoint
        self.architecture = checkpoint.architecture
        self.ops = ops
        self.partition = partition
        self.weight_only = weight_only
        rope = self.architecture.rope
        self.rotary = None if rope is None else rotary_table(rope, length).to(ops.device)

    def load(self, sum_ranks: Callable[[Tensor], Tensor] = lambda whole: whole) -> Decoder:
        a, layout = self.architecture, self.checkpoint.layout
        vocabulary = self.partition.share(a.vocab)
        head = self._plain(layout.head, vocabulary, a.logits_multiplier)
        return Decoder(
            architecture=a,
            ops=self.ops,
            embedding=head if self._tied(vocabulary) else self._plain(layout.embedding, vocabulary),
            first_token=vocabulary.start,
            positions=self._plain(layout.positions) if layout.positions else None,
            layers=[self.layer(index) for index in range(len(layout.layers))],
            final_norm=self._norm(layout.final_norm),
            head=head,
            sum_ranks=sum_ranks,
        )

    def layer(self, index: int) -> DecoderLayer:
        names, partition = self.checkpoint.layout.layers[index], self.partition
        width = self.architecture.mlp_widths[index]
        return DecoderLayer(
            attention_norm=self._norm(names.attention_norm),
            qkv=self._split_by_rows((names.qkv,), partition.qkv_rows),
            attention=self._attention(index, names.attention),
            out=self._split_by_columns((names.out,), partition.head_rows(partition.heads)),
            mlp_norm=self._norm(names.mlp_norm),
            router=self._plain(names.router) if names.router else None,
            up=self._split_by_rows(names.up, partition.up_rows(width)),
            down=self._split_by_columns(names.down, partition.mlp_share(width)),
        )

    def _attention(self, index: int, name: str) -> Attention:
        a = self.architecture
        k_scale, v_scale = read_kv_scales(self.checkpoint, name) or (1.0, 1.0)
        return Attention(
            heads=len(self.partition.heads),
            kv_heads=len(self.partition.kv_heads),
            head_dim=a.head_dim,
            scale=a.attention_scales[index],
            window=a.windows[index],
            rotary=self.rotary,
            q_norm=self._norm(f"{name}.q_norm") if a.family.qk_norm else None,
            k_norm=self._norm(f"{name}.k_norm") if a.family.qk_norm else None,
            k_scale=k_scale,
            v_scale=v_scale,
        )

    def _split_by_rows(self, stack: Stack, rows: Sequence[range]) -> Linear:
        stored = read_linear(self.checkpoint, stack, rows, None)
        return Linear(self.ops.pack(stored.weight, stored.scale, stored.bias, stored.group), self._quantizer(stored))

    def _split_by_columns(self, stack: Stack, columns: range) -> Linear:
        """Its output is summed over the ranks, so only the first adds the bias. The sum joins the residual stream."""
        stored = read_linear(self.checkpoint, stack, None, columns)
        multiplier = self.architecture.residual_multiplier
        bias = None if stored.bias is None or self.partition.rank else stored.bias * multiplier
        weight = self.ops.pack(stored.weight, stored.scale * multiplier, bias, stored.group)
        return Linear(weight, self._quantizer(stored))

    def _quantizer(self, stored: GemmWeights) -> Quantizer | None:
        return None if self.weight_only else quantizer_for(stored, self.ops.device)

    def _plain(self, projection: Matrix, rows: range | None = None, multiplier: float = 1.0) -> Weight:
        matrix = read_matrix(self.checkpoint, projection, rows)
        return self.ops.pack(matrix[None], torch.full((1, len(matrix), 1), multiplier, dtype=torch.float32))

    def _tied(self, rows: range) -> bool:
        """Some files store a tied head twice."""
        checkpoint = self.checkpoint
        embedding, head = checkpoint.layout.embedding, checkpoint.layout.head
        if checkpoint.stored[embedding.name] is checkpoint.stored[head.name]:
            return True
        if not self.architecture.tied:
            return False
        return torch.equal(read_matrix(checkpoint, embedding, rows), read_matrix(checkpoint, head, rows))

    def _norm(self, name: str) -> Norm:
        weight = self._vector(f"{name}.weight")
        bias = self._vector(f"{name}.bias") if f"{name}.bias" in self.checkpoint.entries else None
        return Norm(weight, bias, self.architecture.eps)

    def _vector(self, name: str) -> Tensor:
        return read_finite(self.checkpoint.entries[name]).to(self.ops.device, torch.float32, copy=True)
