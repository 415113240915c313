"""What runs in place of a model's Linears, experts and tables."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fp8_format.discovery.products import as_product, base, expert_of
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Routing, Weight

from ..decoder import Linear

EXPERTS = "fp8kit"


@dataclass
class Arithmetic:
    """Shared by all of a model's products. Only the start-up proof sets the switches."""

    ops: Backend
    sum_ranks: Callable[[Tensor], Tensor]
    unrounded: bool = False  # activations are not quantized
    whole: bool = False  # the model's own math sees whole tensors, as on one device
    jitter: float = 0.0  # every other input is made larger by this share

    @contextlib.contextmanager
    def switched(self, **switches: float) -> Iterator[None]:
        before = vars(self).copy()
        vars(self).update(switches)
        try:
            yield
        finally:
            vars(self).update(before)

    def multiply(self, x: Tensor, linear: Linear, routing: Routing | None = None, precise: bool = False) -> Tensor:
        """[M, K] to [pairs, N], in memory of its own. `precise` is float32."""
        ops, out = self.ops, None
        x = x.to(ops.dtype).contiguous()
        if self.jitter:
            x = x * (1 + self.jitter * (torch.arange(x.shape[1], device=x.device) % 2)).to(x.dtype)
        if precise or ops.dtype == torch.float32:
            out = x.new_empty(len(x if routing is None else routing.order), linear.weight.rows, dtype=torch.float32)
        codes = ops.quantize(x, None if self.unrounded else linear.quantizer)
        return ops.scaled_mm(codes, linear.weight, routing, out=out)


class Part(NamedTuple):
    """One Linear's outputs."""

    rows: range  # those that this rank computes
    total: int
    gathered: bool  # every rank needs them all


class Fused:
    """Linears that read the same input. The first to be called computes them all."""

    def __init__(
        self, arithmetic: Arithmetic, linear: Linear, parts: list[Part], columns: range | None, precise: bool = False
    ) -> None:
        """With `columns`, this rank holds only those, and the results are summed."""
        self._arithmetic, self._linear, self._parts, self._columns = arithmetic, linear, parts, columns
        self._widths, self._precise = [len(part.rows) for part in parts], precise
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def forward(self, index: int, x: Tensor) -> Tensor:
        if len(self._parts) == 1:
            y = self._compute(x)
        else:
            if x is not self._input or index not in self._waiting:
                self._waiting = dict(enumerate(self._compute(x).split_with_sizes(self._widths, -1)))
            y = self._waiting.pop(index).contiguous()
            self._input = x if self._waiting else None
        rows, total, gathered = self._parts[index]
        if len(rows) < total and (gathered or self._arithmetic.whole):
            return self._arithmetic.sum_ranks(F.pad(y, (rows.start, total - rows.stop)))
        return y

    def _compute(self, x: Tensor) -> Tensor:
        if (columns := self._columns) and x.shape[-1] > len(columns):
            x = x[..., columns.start : columns.stop]
        y = self._arithmetic.multiply(x.reshape(-1, x.shape[-1]), self._linear, precise=self._precise)
        y = self._arithmetic.sum_ranks(y) if columns else y
        return y.view(*x.shape[:-1], y.shape[1]).to(y.dtype if self._precise else x.dtype)


@dataclass
class Experts:
    """For transformers' ExpertsInterface. If `split`, this rank holds a share of each expert's width."""

    arithmetic: Arithmetic
    up: Linear
    down: Linear
    split: bool

    def forward(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        arithmetic, ids = self.arithmetic, chosen.flatten()
        routing = _routing(ids, weights.float().contiguous(), self.up.weight.experts)
        y = arithmetic.multiply(x, self.up, routing)
        if module.has_bias:
            y += (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[ids]
        y = arithmetic.multiply(module._apply_gate(y) if module.has_gate else module.act_fn(y), self.down, routing)
        normed = getattr(module, "has_post_expert_norm", False)
        early = module.has_bias or normed  # those need the whole sum. Otherwise there is less to send after combining
        y = arithmetic.sum_ranks(y) if self.split and early else y
        y = y + module.down_proj_bias[ids] if module.has_bias else y
        y = module._apply_post_expert_norm(y, ids) if normed else y
        y = arithmetic.ops.combine(y.to(arithmetic.ops.dtype), routing).to(x.dtype, copy=True)
        return arithmetic.sum_ranks(y) if self.split and not early else y


def _experts_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    own = module.fp8kit.forward if hasattr(module, "fp8kit") else ALL_EXPERTS_FUNCTIONS["batched_mm"]
    return own(module, *args, *kwargs.values())


ALL_EXPERTS_FUNCTIONS.register(EXPERTS, _experts_forward)


class Intercepted(TorchFunctionMode):
    """A module's own forward, in which a look-up or a product with one of its packed weights is ours."""

    def __init__(self, arithmetic: Arithmetic, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._arithmetic, self._forward = arithmetic, forward
        # By the id of the parameter that stands for each.
        self.tables: dict[int, tuple[Weight, int]] = {}  # with the first row that this rank holds
        self.stacks: dict[int, Linear] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._forward(*args, **kwargs)

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, ops = kwargs or {}, self._arithmetic.ops
        if function is F.embedding and id(args[1]) in self.tables:
            table, first = self.tables[id(args[1])]
            rows = ops.embed(args[0].flatten().int().contiguous(), table, 1.0, first).clone()
            return self._arithmetic.sum_ranks(rows).view(*args[0].shape, table.columns)
        if (product := as_product(function, args, kwargs)) and (stack := self.stacks.get(id(base(product.weight)))):
            y = self._through_experts(product.x, product.weight, stack)
            return y if product.bias is None else y + product.bias
        return function(*args, **kwargs)

    def _through_experts(self, x: Tensor, weight: Tensor, stack: Linear) -> Tensor:
        """A model that sends every token to every expert zeroes those that it did not choose, so they are left out."""
        rows = x.reshape(-1, x.shape[-1])
        live = rows.any(dim=1).nonzero()[:, 0]
        ids = live // x.shape[1] if weight.dim() == 3 else torch.full_like(live, expert_of(weight))
        y = rows.new_zeros(len(rows), stack.weight.rows)
        if len(live):
            y[live] = self._arithmetic.multiply(rows[live], stack, _routing(ids, y, stack.weight.experts)).to(y.dtype)
        return y.view(*x.shape[:-1], y.shape[1])


def _routing(ids: Tensor, weights: Tensor, experts: int) -> Routing:
    ordered, order = ids.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(experts + 1, device=ids.device), out_int32=True)
    return Routing(weights, order.int(), starts)
