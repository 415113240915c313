"""Runs a graph for any number of tokens. After its last mixer, only the rows whose logits are wanted go on."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fp8_kernels.operands import Batch

from ..caches import Caches
from .graph import calls_to, inputs_of, result_of, times


class _Step(NamedTuple):
    node: Node
    function: Callable[..., Any]
    arguments: Any
    finished: list[Node]  # values that nothing later reads


class Program:
    def __init__(self, graph: Graph) -> None:
        self._inputs = inputs_of(graph)
        self._result = result_of(graph)
        sizes = calls_to(graph, times)
        nodes = [node for node in graph.nodes if node.op == "call_function" and node not in sizes]
        cut, self._crossing = _cut(nodes, self._inputs.batch)
        self._sizes = {node: node.args[1] for node in sizes} | {self._inputs.length: 1}
        self._body = [self._step(node) for node in nodes[:cut]]
        self._tail = [self._step(node) for node in nodes[cut:]]

    def __call__(self, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None) -> Tensor:
        given = (batch.tokens, batch.positions, batch, caches, None, out)
        values: dict[Node, Any] = dict(zip(self._inputs, given, strict=True))
        self._run(self._body, values, len(batch.tokens))
        if wanted is None:
            self._run(self._tail, values, len(batch.tokens))
        elif len(wanted):
            for node, dim in self._crossing.items():
                values[node] = values[node].index_select(dim, wanted)
            self._run(self._tail, values, len(wanted))
        else:
            return wanted.new_empty(0, self._result.meta["shape"][1], dtype=self._result.meta["dtype"])
        return values[self._result]

    def _run(self, steps: list[_Step], values: dict[Node, Any], tokens: int) -> None:
        for node, factor in self._sizes.items():
            values[node] = tokens * factor
        look_up = values.__getitem__
        for node, function, arguments, finished in steps:
            args, kwargs = map_arg(arguments, look_up)
            values[node] = function(*args, **kwargs)
            for value in finished:
                del values[value]

    def _step(self, node: Any) -> _Step:
        finished = [value for value in node.all_input_nodes if value not in self._sizes and max(value.users) is node]
        return _Step(node, node.target, (node.args, node.kwargs), finished)


def _cut(nodes: list[Node], batch: Node) -> tuple[int, dict[Node, int]]:
    """The first place after which every op works row by row, and each tensor that crosses it with its axis of rows."""
    mixing = [index for index, node in enumerate(nodes) if batch in node.all_input_nodes]
    for cut in range(mixing[-1] + 1, len(nodes) + 1):
        tail = {*nodes[cut:], nodes[-1].graph.output_node()}
        crossing = {value for node in tail for value in node.all_input_nodes if value not in tail}
        crossing = {value for value in crossing if value.target not in (times, "length", "out")}
        if all(map(_has_rows, crossing)) and not (cut < len(nodes) and nodes[cut].target is operator.getitem):
            return cut, {value: value.meta["shape"].index(-1) for value in crossing}
    raise AssertionError("the logits have a row for each token")


def _has_rows(value: Node) -> bool:
    return [size for size in value.meta.get("shape", ()) if size < 0] == [-1]
