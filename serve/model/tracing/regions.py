"""Finds the glue between a graph's GEMMs, and tries it on values of our choosing: on the CPU, in float32."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from fp8_kernels.operands import Norm
from fp8_kernels.reference import Reference

from ..calls import Calls
from .graph import aten, is_torch, is_view, times

REFERENCE = Reference(torch.device("cpu"))
SMALL_PRODUCTS = aten.mm.default, aten.addmm.default  # with a matrix that stays in 16 bits, whole on every rank
_FARTHEST = 120  # nodes of glue. More than that is the residual stream, which runs through the whole model


def is_glue(node: Any) -> bool:
    """It has no weight matrix and no state."""
    if node.target is operator.getitem:
        return is_glue(node.args[0])
    return is_torch(node) or node.target in (Calls.norm, Calls.activate)


def _passes_columns(node: Node) -> bool:
    """Glue, as splitting sees it: a convolution keeps to its columns, and a product with a small matrix does not."""
    return node.target is Calls.convolve or (is_glue(node) and node.target not in SMALL_PRODUCTS)


def _varying_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if source.meta.get("varies")]


def dominators(*results: Node) -> list[Node]:
    """The tensors through each of which alone the tokens reach these results, by glue. The farthest is first."""
    found, frontier = [], set(results)
    for _ in range(_FARTHEST):
        latest = max(frontier, default=None)
        if latest is None:
            break
        if len(frontier) == 1 and "shape" in latest.meta:
            found.append(latest)
        if not is_glue(latest):
            break
        frontier.remove(latest)
        frontier.update(_varying_inputs(latest))
    return found[::-1]


def sources(result: Node) -> Iterator[Node]:
    """What the glue that ends here starts from, the latest first."""
    frontier = {result}
    while frontier:
        latest = max(frontier)
        frontier.remove(latest)
        if latest.target is Calls.convolve:
            frontier.add(latest.all_input_nodes[0])
        elif _passes_columns(latest):
            frontier.update(_varying_inputs(latest))
        else:
            yield latest


def consumers(source: Node) -> Iterator[Node]:
    """Where the glue that starts here ends, the earliest first."""
    frontier = set(source.users)
    while frontier:
        earliest = min(frontier)
        frontier.remove(earliest)
        if _passes_columns(earliest):
            frontier.update(earliest.users)
        else:
            yield earliest


def may_overwrite(value: Any, writer: Node, others: Iterable[Node] = ()) -> bool:
    """Whether nothing reads its memory after `writer`, and none of the `others` lies there."""
    while is_view(value):
        value = value.args[0]
    if not isinstance(value, Node) or value.op == "placeholder":
        return False
    aliases = [value]
    for alias in aliases:
        aliases += [user for user in alias.users if is_view(user)]
    last_use = max(user for alias in aliases for user in alias.users)
    return last_use <= writer and not set(others).intersection(aliases)


class Probe:
    """Computes glue for so many tokens, from the values that it is fed."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.values: dict[Node, Any] = {}
        self._random = torch.Generator().manual_seed(0)

    def random(self, node: Node) -> Tensor:
        return torch.randn(
            [-size * self.tokens if size < 0 else size for size in node.meta["shape"]], generator=self._random
        )

    def feed(self, node: Node, value: Tensor | None = None) -> Tensor:
        self.values[node] = self.random(node) if value is None else value
        return self.values[node]

    def __call__(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _compute(self, node: Any) -> Any:
        if node.op == "placeholder":  # the number of tokens, or their positions
            return torch.arange(self.tokens, dtype=torch.int32) if "shape" in node.meta else self.tokens
        if node.target is Calls.angles:  # from all over the table
            table = node.args[1]
            rows = table[:: max(len(table) // self.tokens, 1)].cpu()
            return rows[torch.arange(self.tokens) % len(rows)]
        if node.target is Calls.convolve:  # only splitting looks through it, for the columns that it reads
            return self(node.args[1])
        arguments: Any = map_aggregate((node.args, node.kwargs), self._plain)
        args, kwargs = arguments
        if node.target is Calls.norm:
            return REFERENCE.add_norm(args[1], None, args[2], None).values
        if node.target is Calls.activate:
            return REFERENCE.activate(args[1], args[2], args[3], None).values
        assert is_glue(node) or node.target is times, "it was not fed all of its sources"
        return node.target(*args, **kwargs)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Node):
            return self(value)
        return on_the_cpu(value)


def on_the_cpu(value: Any) -> Any:
    """A constant, a dtype or a device, for float32 there."""
    if isinstance(value, Tensor):
        return value.cpu().float() if value.is_floating_point() else value.cpu()
    if isinstance(value, Norm):
        return replace(value, weight=on_the_cpu(value.weight), bias=on_the_cpu(value.bias))
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    return REFERENCE.device if isinstance(value, torch.device) else value


def agree(ours: Tensor, theirs: Tensor) -> bool:
    """Row by row, to what float32 allows."""
    if ours.shape != theirs.shape:
        return False
    return bool(((ours - theirs).abs().amax(dim=-1) <= 2e-5 * theirs.abs().amax(dim=-1)).all())
