"""Joins neighbouring calls into one kernel, and hands the backend the torch ops that it has kernels for."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..calls import Calls
from ..layers import Linear
from .graph import RESHAPE, add_after, aten, calls_to, inputs_of, is_torch, reshaped, result_of, tidy
from .regions import SMALL_PRODUCTS, may_overwrite

_TANH_RISES_UP_TO = 4.0  # in float32, with every step of a thousandth


def fold_factors(graph: Graph) -> None:
    """A constant that multiplies or divides a GEMM's result goes into its scales, if nothing else reads that result."""
    for node in calls_to(graph, aten.mul.Tensor, aten.div.Tensor):
        result, constant = node.args
        if not (isinstance(result, Node) and isinstance(constant, int | float) and constant > 0):
            continue
        gemm: Any = result
        while gemm.target in (RESHAPE, Calls.combine) and len(gemm.users) == 1:
            gemm = gemm.args[0 if gemm.target is RESHAPE else 1]
        if gemm.target is Calls.linear and len(gemm.users) == 1 and "factor" not in gemm.kwargs:
            gemm.update_kwarg("factor", constant if node.target is aten.mul.Tensor else 1 / constant)
            node.replace_all_uses_with(result)
    tidy(graph)


def place_in_deltas(graph: Graph) -> None:
    """Images' rows are added to a layer's last term, not to its sum, which can then be fused with the next norm."""
    for place in calls_to(graph, Calls.place):
        calls, rows, level, batch = place.args
        total = _unshaped(rows)
        if not level or total.target is not aten.add.Tensor or total.kwargs or len(total.users) + len(rows.users) > 2:
            continue
        if all(_same(term, total) for term in total.args):
            delta = reshaped(total.args[1], rows.meta["shape"])
            placed = add_after(total.prev, Calls.place, calls, delta, level, batch, like=place)
            total.update_arg(1, reshaped(placed, total.meta["shape"]))
            place.replace_all_uses_with(rows)
    tidy(graph)


def fuse_residuals(graph: Graph) -> None:
    """A sum with the norm that follows it."""
    for norm in calls_to(graph, Calls.norm):
        calls, rows, constants = norm.args
        total = _unshaped(rows)
        if total.target is not aten.add.Tensor or total.kwargs or not all(_same(term, total) for term in total.args):
            continue
        for residual, delta in (total.args, total.args[::-1]):
            if may_overwrite(residual, total, [delta]):
                terms = (reshaped(term, rows.meta["shape"]) for term in (residual, delta))
                both = add_after(total, Calls.add_norm, calls, *terms, constants)
                norm.replace_all_uses_with(add_after(both, operator.getitem, both, 1, like=norm))
                summed = add_after(both, operator.getitem, both, 0, like=rows)
                total.replace_all_uses_with(reshaped(summed, total.meta["shape"]))
                break
    tidy(graph)


def _same(term: Any, total: Node) -> bool:
    return isinstance(term, Node) and all(term.meta.get(key) == total.meta[key] for key in ("shape", "dtype"))


def fuse_quantizing(graph: Graph) -> None:
    """A norm or an activation with the rounding of its result, if one GEMM alone reads all of that."""
    for gemm in calls_to(graph, Calls.linear):
        _, x, linear, *_ = gemm.args
        maker = x.args[0] if x.target is operator.getitem and x.args[1] == 1 else x
        if maker.target not in (Calls.norm, Calls.add_norm, Calls.activate) or len(x.users) > 1:
            continue
        if linear.own_columns is None or x.meta.get("own"):
            maker.update_kwarg("into", linear)
            del x.meta["shape"]  # it is no longer a tensor


def embed_tokens_directly(graph: Graph) -> None:
    """transformers takes them as int64, and our kernel as they are."""
    tokens = inputs_of(graph).tokens
    for embed in calls_to(graph, Calls.embed):
        source = embed.args[1]
        while isinstance(source, Node) and source.target in (RESHAPE, aten._to_copy.default):
            source = source.args[0]
        if source is tokens:
            embed.update_arg(1, tokens)
    tidy(graph)


def write_logits_in_place(graph: Graph) -> None:
    head = result_of(graph)
    if head.target is Calls.linear and head.args[2].precise:
        head.update_kwarg("out", inputs_of(graph).out)


class Screenable(NamedTuple):
    head: Linear
    ceiling: float  # the size up to which its results keep their order on the way to the logits


def screenable(graph: Graph) -> Screenable | None:
    """If the logits are the head's results, or their soft cap, then its highest results are the highest logits."""
    node, ceiling = _unshaped(result_of(graph)), math.inf
    if node.target is aten.mul.Tensor and isinstance(node.args[1], int | float) and node.args[1] > 0:
        capped = _unshaped(node.args[0])
        if capped.target is aten.tanh.default:
            node, ceiling = capped.args[0], _TANH_RISES_UP_TO
    node = _unshaped(node)
    if node.target is Calls.linear and node.args[2].precise and len(node.users) == 1:
        return Screenable(node.args[2], ceiling)
    return None


def _unshaped(node: Any) -> Any:
    return node.args[0] if node.target is RESHAPE else node


def use_backend_kernels(graph: Graph, calls: Calls) -> None:
    """On a CPU these need no Python when they are replayed, and give the same bits in any batch."""
    kernels = calls.ops.torch_kernels
    for node in filter(is_torch, graph.nodes):
        if node.target in kernels and node.meta.get("dtype") == torch.float32:
            node.target = kernels[node.target]


def pack_constants(graph: Graph, calls: Calls) -> None:
    """Likewise for products with a router, or with another matrix that stays in 16 bits."""
    if calls.ops.torch_kernels:
        for node in calls_to(graph, *SMALL_PRODUCTS):
            _multiply_by_constant(node, calls)
        tidy(graph)


def _multiply_by_constant(node: Any, calls: Calls) -> None:
    *biases, x, weight = node.args
    constant = all(isinstance(operand, Tensor) for operand in (*biases, weight))
    if not constant or node.kwargs or node.meta["dtype"] != calls.ops.dtype or any(bias.dim() != 1 for bias in biases):
        return
    matrix = weight.T
    if torch.equal(matrix.bfloat16().float(), matrix):  # as it was stored
        matrix = matrix.bfloat16()
    packed = calls.ops.pack(matrix[None], torch.ones(1, len(matrix), 1), *biases)
    linear = Linear(packed.rows, packed.columns, lambda _rows, _columns: (packed, None), weight=packed)
    node.replace_all_uses_with(add_after(node, Calls.linear, calls, x, linear, like=node))
