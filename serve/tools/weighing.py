"""Plans and loads one rank as the server does, with stand-ins for whatever is large, and counts what it then holds."""

import contextlib
import copy
import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload

from fp8_format.checkpoint.reader import GemmWeights, read_linear
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.mixing import Unpackable
from fp8_format.discovery.parameters import Maker, Parameters
from fp8_format.models.inventory import Group, Stack
from fp8_format.numerics.scheme import Scheme
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Activations, Routing, Weight
from fp8_kernels.reference import Reference

from ..model.calls import Calls
from ..model.forwards.base import Forward
from ..model.forwards.by_sequence import BySequence
from ..model.images.tower import Tower
from ..model.layers import Linear
from ..model.loader import TensorReader
from ..model.model import ModelPlan, describe, trying
from ..model.proof import Proof, trial_batch, trial_caches
from ..model.rotary import Rotaries, Rotary
from ..model.split import Split
from .unread import in_fp8

_META = torch.device("meta")
_MOST_REAL_VALUES = 1 << 18  # a smaller stand-in is dense, so that a model may view it in any way


class WeighedRank:
    """It takes the fastest way that traces. Only real weights could prove that, or send the server to a slower one."""

    def __init__(
        self, checkpoint: Checkpoint, layout: Backend, split: Split, length: int, weight_only: bool, swaps: bool
    ) -> None:
        """`layout` is a backend on the CPU, which lays weights out as the one that will serve."""
        self._stand_ins = stand_ins = _StandIns()
        self._layout = layout
        self._reader = _NoReader(checkpoint, stand_ins)
        calls = Calls(_NoWeights(layout, stand_ins), split)
        with trying(checkpoint.inventory.model_type, calls.ops):
            rotaries = partial(_NoTables, stand_ins)
            plan = ModelPlan(checkpoint, calls, length, weight_only, swaps, self._reader, rotaries)
            for linear in plan.linears:
                linear.load(split)
            proof = Proof(plan.module, calls)
            self.spec = describe(plan, _run_once(plan, proof, calls.ops), proof, layout, split)
        self._projections = [linear for linear in plan.linears if not linear.derived]
        self.weight_bytes = stand_ins.nbytes(plan)
        if plan.compiled and plan.compiled.screenable:
            self.weight_bytes += layout.screen_bytes(plan.compiled.screenable.head.times(1))

    def tower_bytes(self) -> int:
        """The weights that the first rank holds for images."""
        with trying(self._reader.checkpoint.inventory.model_type, self._layout):
            return self._stand_ins.nbytes(Tower(self._reader, self._layout).model)

    def weight_bytes_in(self, scheme: Scheme) -> int:
        """If every projection of this 16-bit checkpoint were quantized. The ranks' shares do not depend on that."""
        original = self._reader.checkpoint
        self._reader.checkpoint = in_fp8(original, lambda _matrix, _group: scheme)
        now = [(linear.weight, linear.quantizer) for linear in self._projections]
        then = [linear.read(linear.own_rows, linear.own_columns) for linear in self._projections]
        self._reader.checkpoint = original
        return self.weight_bytes - self._stand_ins.nbytes(now) + self._stand_ins.nbytes(then)


def held_tensors(root: object) -> Iterator[Tensor]:
    """All that it keeps alive on its device. What a Linear keeps for reading a file stays on the host."""
    seen, waiting = {id(root): root}, [root]
    while waiting:
        holder = waiting.pop()
        parts: Iterable[object] = ()
        if isinstance(holder, Tensor):
            yield holder
        elif isinstance(holder, Linear):
            parts = [value for value in vars(holder).values() if value is not holder.read]
        elif isinstance(holder, FunctionType):
            parts = holder.__closure__ or ()
        elif not isinstance(holder, type | ModuleType | Backend | TensorReader):
            parts = gc.get_referents(holder)
        for part in parts:
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append(part)


def _run_once(plan: ModelPlan, proof: Proof, ops: Backend) -> Forward:
    """A first step makes the last of the constants, and shows what transformers' own cache keeps."""
    forward = plan.compiled or plan.packed
    if forward:
        batch = trial_batch(((0, 2), (1, 1)), [0, 0], len(forward.caches.groups), ops.device)
        forward(batch, trial_caches(forward.caches, ops), None)
        return forward
    by_sequence = BySequence(plan.module)
    with contextlib.suppress(Unpackable):  # the logits mean nothing
        proof.check(by_sequence)
    return by_sequence


class _StandIns:
    """Tensors on the CPU that take less memory than they are counted for."""

    def __init__(self) -> None:
        self._sizes: dict[torch.UntypedStorage, int] = {}  # the bytes that each stands for
        self._random = torch.Generator().manual_seed(0)

    def make(self, shape: Sequence[int], dtype: torch.dtype, stored: torch.dtype) -> Tensor:
        """The rows of a large one overlap in memory.

        Its values are exact in `stored`. They differ, or the trials would take a bias or a rotation for none.
        """
        count = math.prod(shape)
        dense = count <= _MOST_REAL_VALUES
        values = torch.rand(count if dense else sum(shape), generator=self._random).to(stored).to(dtype)
        self._sizes[values.untyped_storage()] = count * dtype.itemsize
        return values.view(*shape, 1)[..., 0] if dense else values.as_strided(shape, [1] * len(shape))

    def blank(self, like: Tensor) -> Tensor:
        """For values that nothing reads."""
        value = torch.empty((), dtype=like.dtype)
        self._sizes[value.untyped_storage()] = like.nbytes
        return value.expand(like.shape)

    def nbytes(self, holder: object) -> int:
        """A parameter that is still on the meta device is never loaded."""
        tensors = held_tensors(holder)
        loaded = (tensor for tensor in tensors if not (tensor.is_meta and isinstance(tensor, nn.Parameter)))
        storages = {tensor.untyped_storage() for tensor in loaded}
        return sum(self._sizes.get(storage, storage.nbytes()) for storage in storages)


class _NoReader(TensorReader):
    def __init__(self, checkpoint: Checkpoint, stand_ins: _StandIns) -> None:
        super().__init__(checkpoint)
        self._stand_ins = stand_ins

    def tensor(self, name: str) -> Tensor:
        tensor = self.checkpoint.entries[name].tensor()
        return tensor.float() if tensor.dtype == torch.float8_e4m3fn else tensor  # it would be dequantized

    def fill(self, parameters: Parameters, maker: Maker, device: torch.device) -> None:
        stored = self.tensor(next(iter(maker.sources))).dtype

        def stand_in(made: Tensor, _device: torch.device, dtype: torch.dtype) -> Tensor:
            return self._stand_ins.make(made.shape, dtype, stored)

        parameters.load([maker], self.tensor, device, stand_in)

    def linear(self, stack: Stack, rows: Sequence[range], columns: range | None) -> GemmWeights:
        """Only the first expert has scales."""
        unlike = {self._form(group): group for group in stack}
        found = read_linear(self.checkpoint, tuple(unlike.values()), rows, columns, scales_only=True)
        return replace(found, weight=found.weight.new_empty(len(stack), *found.weight.shape[1:]), scale=found.scale[:1])

    def _form(self, group: Group) -> tuple[object, ...]:
        stored = (self.checkpoint.stored[member.name] for member in group.members)
        return tuple((held.weight.dtype, held.scheme) for held in stored)

    def _same(self, first: str, second: str) -> bool:
        return True  # as the config says


class _NoTables(Rotaries):
    def __init__(self, stand_ins: _StandIns, model: Any, device: torch.device, length: int) -> None:
        super().__init__(model, device, length)
        self._stand_ins = stand_ins

    def _table(self, rotary: Rotary, fold: Callable[[Tensor], Tensor], lengths: list[int], width: int) -> Tensor:
        return self._stand_ins.make((sum(lengths), width), torch.float32, torch.float32)


class _NoWeights(Reference):
    """Another backend packs its weights, on the meta device. A product with one is made up."""

    def __init__(self, layout: Backend, stand_ins: _StandIns) -> None:
        super().__init__(layout.device, layout.dtype)
        self._stand_ins = stand_ins
        self._layout = layout
        self._packer = copy.copy(layout)
        self._packer.device = _META

    @property
    def torch_kernels(self) -> Mapping[OpOverload, Callable[..., Tensor]]:
        return self._layout.torch_kernels

    def pack(
        self, data: Tensor, scale: Tensor, bias: Tensor | None = None, group: int = 0, in_blocks: bool = False
    ) -> Weight:
        """One expert is packed, and stands for all."""

        def for_all(part: Tensor) -> Tensor:
            return torch.empty(len(data), *part.shape[1:], dtype=part.dtype, device=_META)

        first_bias = None if bias is None else bias.reshape(-1, data.shape[1])[:1]
        with self._packer.packing_briefly():
            one = self._packer.pack(data[:1].to(_META), scale[:1], first_bias, group, in_blocks)
        bias = None if one.bias is None else for_all(one.bias)
        codes = self._stand_ins.blank(for_all(one.data))  # not on the meta device, since index tensors follow it
        return replace(one, data=codes, scale=for_all(one.scale), bias=bias, experts=len(data))

    def embed(self, ids: Tensor, table: Weight, multiplier: float = 1.0, first: int = 0) -> Tensor:
        return torch.ones(len(ids), table.columns, dtype=self.dtype)

    def scaled_mm(
        self,
        x: Activations,
        weight: Weight,
        routing: Routing | None = None,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        rows = len(x.values if routing is None else routing.order)
        return torch.ones(rows, weight.rows, dtype=dtype or self.dtype)
