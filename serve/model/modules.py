"""What runs in place of a model's Linears, experts and tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from fp8_format.discovery.products import as_product, base, expert_of
from fp8_kernels.operands import Routing, Weight

from .calls import Calls
from .layers import Linear

EXPERTS = "fp8kit"


class Fused:
    """Linears that read the same input. The first to be called computes them all."""

    def __init__(self, calls: Calls, linear: Linear, widths: list[int]) -> None:
        self._calls = calls
        self._linear = linear
        self._widths = widths
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    def forward(self, index: int, x: Tensor) -> Tensor:
        if len(self._widths) == 1:
            return self._compute(x)
        if x is not self._input or index not in self._waiting:
            self._waiting = dict(enumerate(self._compute(x).split_with_sizes(self._widths, -1)))
        y = self._waiting.pop(index).contiguous()
        self._input = x if self._waiting else None
        return y

    def _compute(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._calls.ops.dtype)
        y = self._calls.linear(rows, self._linear).view(*x.shape[:-1], self._linear.rows)
        return y if self._linear.precise else y.to(x.dtype)


@dataclass
class Experts:
    """For transformers' ExpertsInterface."""

    calls: Calls
    count: int
    up: Linear
    down: Linear

    def forward(self, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        calls, dtype = self.calls, self.calls.ops.dtype
        routing = calls.sort_pairs(chosen, weights, self.count)
        y = calls.linear(x.to(dtype), self.up, routing)
        y = module._apply_gate(y) if module.has_gate else module.act_fn(y)
        y = calls.linear(y.to(dtype), self.down, routing)
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, chosen.flatten())
        return calls.combine(y.to(dtype), routing).to(x.dtype)


def _experts_forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    own = module.fp8kit.forward if hasattr(module, "fp8kit") else ALL_EXPERTS_FUNCTIONS["batched_mm"]
    return own(module, *args, *kwargs.values())


ALL_EXPERTS_FUNCTIONS.register(EXPERTS, _experts_forward)


class Intercepted(TorchFunctionMode):
    """A module's own forward, in which a look-up or a product with one of its packed weights is ours."""

    def __init__(self, calls: Calls, forward: Callable[..., Any]) -> None:
        super().__init__()
        self._calls = calls
        self._forward = forward
        # By the id of the parameter that stands for each.
        self.tables: dict[int, tuple[Weight, int]] = {}  # with the first row that this rank holds
        self.stacks: dict[int, tuple[Linear, int]] = {}  # with the number of experts
        self._routing: Routing | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._forward(*args, **kwargs)

    def routed(self, routing: Routing, pairs: Tensor) -> Any:
        """The forward, on a row for each pair of this routing."""
        self._routing = routing
        try:
            return self(pairs)
        finally:
            self._routing = None

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and id(args[1]) in self.tables:
            table, first = self.tables[id(args[1])]
            return self._calls.embed(args[0].flatten(), table, first).view(*args[0].shape, table.columns)
        product = as_product(function, args, kwargs)
        if product is None or id(base(product.weight)) not in self.stacks:
            return function(*args, **kwargs)
        y = self._through_experts(product.x, product.weight, *self.stacks[id(base(product.weight))])
        return y if product.bias is None else y + product.bias

    def _through_experts(self, x: Tensor, weight: Tensor, stack: Linear, experts: int) -> Tensor:
        """A model that sends every token to every expert zeroes those that it did not choose, so they are left out."""
        calls, rows = self._calls, x.reshape(-1, x.shape[-1])
        if self._routing:
            pairs: Any = calls.linear(rows.to(calls.ops.dtype), stack, self._routing)
            return pairs.to(x.dtype).view(*x.shape[:-1], stack.rows)
        live = rows.any(dim=1).nonzero()
        chosen = live // x.shape[1] if weight.dim() == 3 else torch.full_like(live, expert_of(weight))
        y = rows.new_zeros(len(rows), stack.rows)
        if len(live):
            routing = calls.sort_pairs(chosen, torch.ones_like(chosen), experts)
            y[live[:, 0]] = calls.linear(rows[live[:, 0]].to(calls.ops.dtype), stack, routing).to(y.dtype)
        return y.view(*x.shape[:-1], stack.rows)
