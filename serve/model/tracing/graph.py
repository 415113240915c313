"""Makes one graph for any number of tokens from recordings at two, and keeps it tidy.

A node's meta has `shape` and `dtype` if it is a tensor, and `varies` if it depends on the tokens or their positions.
In a shape, -n stands for n times the number of tokens.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fp8_format.discovery.mixing import Unpackable

from ..calls import Calls
from .recorder import Ref, TracedCall

aten = torch.ops.aten
RESHAPE = aten.reshape.default
Shape = tuple[int, ...]


class Inputs(NamedTuple):
    """A graph's placeholders. The first four are a recording's inputs."""

    tokens: Node
    positions: Node
    batch: Node
    caches: Node
    length: Node  # in tokens
    out: Node  # where the logits may go


class Trace(NamedTuple):
    records: list[TracedCall]
    result: Ref
    tokens: int


def times(count: int, factor: int) -> int:
    """A size that grows with the tokens."""
    return count * factor


def inputs_of(graph: Graph) -> Inputs:
    return Inputs(*(node for node in graph.nodes if node.op == "placeholder"))


def result_of(graph: Graph) -> Any:
    return graph.output_node().args[0]


def calls_to(graph: Graph, *functions: Callable[..., Any]) -> list[Any]:
    return [node for node in graph.nodes if node.target in functions]


def is_torch(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_view(node: Any) -> bool:
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return is_torch(node) and node.target.is_view


def add_after(anchor: Node, function: Callable[..., Any], *args: Any, like: Node | None = None, **meta: Any) -> Node:
    """A new node. Its meta is that of `like`, with changes."""
    with anchor.graph.inserting_after(anchor):
        node = anchor.graph.create_node("call_function", function, args, name="call")
    node.meta = {"varies": True, **(like.meta if like else {}), **meta}
    return node


def reshaped(node: Node, shape: Shape) -> Node:
    if node.meta["shape"] == shape:
        return node
    return add_after(node, RESHAPE, node, [max(size, -1) for size in shape], like=node, shape=shape)


def tidy(graph: Graph) -> None:
    """Joins reshapes, and removes what nothing uses."""
    for node in calls_to(graph, RESHAPE):
        source = node.args[0]
        while source.target is RESHAPE:
            source = source.args[0]
        node.update_arg(0, source)
        if source.meta["shape"] == node.meta["shape"]:
            node.replace_all_uses_with(source)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not Calls.attend:
            graph.erase_node(node)


def merge(first: Trace, second: Trace) -> Graph:
    """Whatever depends on constants alone is computed now, and the same op on the same values only once."""
    if [record.function for record in first.records] != [record.function for record in second.records]:
        raise Unpackable("its steps depend on the tokens")
    builder = _Builder(first.tokens, second.tokens)
    for one, other in zip(first.records, second.records, strict=True):
        builder.add(one, other)
    builder.graph.output(builder.values[first.result.index])
    tidy(builder.graph)
    return builder.graph


class _Builder:
    def __init__(self, tokens: int, other_tokens: int) -> None:
        self.graph = Graph()
        self.values: list[Any] = []  # each record's node, or its constant
        self._tokens = tokens, other_tokens
        self._inputs = Inputs(*map(self.graph.placeholder, Inputs._fields))
        self._sizes: dict[int, Node] = {1: self._inputs.length}
        self._known: dict[object, Node] = {}

    def add(self, one: TracedCall, other: TracedCall) -> None:
        meta: dict[str, Any] = {"varies": one.varies}
        if isinstance(one.result, Tensor):
            sizes = zip(one.result.shape, other.result.shape, strict=True)
            meta["shape"] = tuple(size if size == twin else -self._factor(size, twin) for size, twin in sizes)
            meta["dtype"] = one.result.dtype
        if one.function is None:
            self.values.append(self._inputs[len(self.values)])
            self.values[-1].meta = meta
            return
        twins = iter(_leaves((other.args, other.kwargs)))
        arguments: Any = map_aggregate((one.args, one.kwargs), lambda leaf: self._merged(leaf, next(twins)))
        args, kwargs = arguments
        if "device" in kwargs:
            kwargs = {**kwargs, "device": one.result.device}
        self.values.append(self._value(one, args, kwargs, meta))

    def _value(self, record: TracedCall, args: Any, kwargs: Any, meta: dict[str, Any]) -> Any:
        function: Any = record.function
        sources = [leaf for leaf in _leaves((args, kwargs)) if isinstance(leaf, Node)]
        if not sources:
            return function(*args, **kwargs)
        if self._only_reshapes(function, args, record.result, meta):
            function, args, kwargs = RESHAPE, (args[0], [max(size, -1) for size in meta["shape"]]), {}
        meta["varies"] = function is not Calls.angles and any(source.meta.get("varies") for source in sources)
        key = function, _identity(_leaves(args)), tuple(kwargs), _identity(_leaves(kwargs))
        if key not in self._known:
            self._known[key] = self.graph.create_node("call_function", function, args, kwargs, name="call")
            self._known[key].meta = meta
        node = self._known[key]
        node.meta["contiguous"] = isinstance(record.result, Tensor) and record.result.is_contiguous()
        return node

    def _only_reshapes(self, function: Any, args: Any, result: Any, meta: dict[str, Any]) -> bool:
        """A view becomes a reshape, which copies if it must, so that no later op relies on a layout."""
        if function in (aten.view.default, aten._unsafe_view.default):
            return isinstance(args[0], Node)
        if not (getattr(function, "is_view", False) and isinstance(result, Tensor) and isinstance(args[0], Node)):
            return False
        source = args[0].meta
        same_values = source["dtype"] == meta["dtype"] and elements(source["shape"]) == elements(meta["shape"])
        return same_values and source.get("contiguous", True) and result.is_contiguous()

    def _merged(self, leaf: Any, twin: Any) -> Any:
        if isinstance(leaf, Ref):
            if leaf != twin:
                raise Unpackable("its steps depend on the tokens")
            return self.values[leaf.index]
        if type(leaf) is int and leaf != twin:
            return self._size(self._factor(leaf, twin))
        if isinstance(leaf, float) and leaf != twin:
            raise Unpackable("it computes with the number of tokens")
        if isinstance(leaf, Tensor) and leaf is not twin and not leaf.is_meta and not torch.equal(leaf, twin):
            raise Unpackable("it makes a tensor from values on the host")
        return leaf

    def _factor(self, size: int, twin: int) -> int:
        factor = size // self._tokens[0]
        if factor < 1 or [size, twin] != [factor * count for count in self._tokens]:
            raise Unpackable("a size in it is no multiple of the number of tokens")
        return factor

    def _size(self, factor: int) -> Node:
        if factor not in self._sizes:
            self._sizes[factor] = add_after(self._inputs.out, times, self._inputs.length, factor, varies=False)
        return self._sizes[factor]


def elements(shape: Shape) -> int:
    """In the same notation."""
    count = 1
    for size in shape:
        count *= size
    return count


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves


def _identity(leaves: Iterable[Any]) -> tuple[object, ...]:
    return tuple(repr(leaf) if isinstance(leaf, int | float) else id(leaf) for leaf in leaves)
