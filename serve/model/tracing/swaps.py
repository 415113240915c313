"""Puts our ops in place of glue that computes the same: activations and routing. Each is tried by value."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fp8_kernels.operands import ACTIVATIONS, Router, Routing

from ..calls import Calls
from .graph import add_after, aten, calls_to
from .regions import REFERENCE, Probe, agree, dominators

_SIZES = (0.1, 1.0, 1.0, 3.0, 30.0, 1e3, 1e5)  # of the rows on which an activation is tried: a clamp must show
_ROUTED_TOKENS = 64


def swap_activations(graph: Graph, calls: Calls) -> None:
    """Between one GEMM and the next."""
    for down in calls_to(graph, Calls.linear):
        result = down.args[1]
        up = dominators(result)[0]
        if up is result or up.target is not Calls.linear:
            continue
        if found := _activation(up, result):
            down.update_arg(1, add_after(up, Calls.activate, calls, up, *found, like=result))


def _activation(up: Node, result: Node) -> tuple[str, bool] | None:
    (rows, width), (result_rows, result_width) = up.meta["shape"], result.meta["shape"]
    if rows != result_rows or width not in (result_width, 2 * result_width) or up.meta["dtype"] != result.meta["dtype"]:
        return None
    probe, gated = Probe(len(_SIZES)), width > result_width
    x = probe.feed(up, probe.random(up) * torch.tensor(_SIZES).repeat(-rows)[:, None])
    for function in ACTIVATIONS:
        if agree(REFERENCE.activate(x, function, gated, None).values, probe(result)):
            return function, gated
    return None


def swap_routers(graph: Graph, calls: Calls) -> None:
    """From a router's logits to the sorted pairs."""
    for pairs in calls_to(graph, Calls.sort_pairs):
        _, chosen, weights, experts = pairs.args
        for logits in dominators(chosen, weights):
            if logits.meta["shape"] != (-1, experts) or logits.meta["dtype"] not in (torch.float32, calls.ops.dtype):
                continue
            if router := _router(logits, pairs):
                pairs.replace_all_uses_with(add_after(pairs, Calls.route, calls, logits, router))
                break


def _router(logits: Node, pairs: Any) -> Router | None:
    _, chosen, weights, experts = pairs.args
    probe = Probe(_ROUTED_TOKENS)
    x = probe.feed(logits, 2 * probe.random(logits))
    expected = torch.zeros_like(x).scatter(1, probe(chosen).long(), probe(weights))
    glue = [node for node in probe.values if node.op == "call_function" and node is not logits and node.meta["varies"]]
    if not all(user in probe.values or user is pairs for node in glue for user in node.users):
        return None  # something else knows the pairs by their order, which ours may not keep
    for router in _candidates(glue, chosen.meta["shape"][1], experts):
        bias = None if router.bias is None else router.bias.cpu()
        ours = _by_expert(REFERENCE.route(x, replace(router, bias=bias)), experts)
        scale = float(f"{float(expected.sum() / ours.sum()):.6g}")
        if agree(ours * scale, expected):
            return replace(router, scale=scale)
    return None


def _candidates(glue: list[Any], top_k: int, experts: int) -> Iterator[Router]:
    """A bias or groups that the glue shows are in every one, since a trial might not reach their effect."""
    vectors = [arg for node in glue for arg in node.args if isinstance(arg, Tensor) and arg.numel() == experts]
    if len(vectors) > 1:
        return
    bias = vectors[0].float().flatten() if vectors else None
    groups = top_groups = 1
    for node in glue:
        if node.target is aten.topk.default and len(shape := node.args[0].meta["shape"]) == 2 and shape[1] < experts:
            groups, top_groups = shape[1], node.args[1]
    for scoring, renormalise, group_top in itertools.product(("softmax", "sigmoid"), (True, False), (2, 1)):
        if experts % groups == 0 and group_top <= experts // groups:
            yield Router(top_k, renormalise, scoring, 1.0, bias, groups, top_groups, group_top)  # type: ignore[arg-type]


def _by_expert(routing: Routing, experts: int) -> Tensor:
    """[tokens, experts]: each one's weight."""
    chosen = torch.empty(len(routing.order), dtype=torch.long)
    chosen[routing.order] = torch.arange(experts).repeat_interleave(routing.starts.diff())
    return torch.zeros(len(routing.weights), experts).scatter(1, chosen.view_as(routing.weights), routing.weights)
