"""Moves the rotation of queries and keys, and their norms, into the op that writes the cache. It is tried by value."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from fp8_kernels.operands import Attention, Batch, Norm

from ..calls import Calls
from .graph import add_after, aten, calls_to, elements, reshaped, tidy
from .regions import REFERENCE, Probe, agree, dominators, may_overwrite, on_the_cpu

_SIZES = (0.1, 1.0, 1.0, 1.0, 3.0, 30.0, 1e3, 1e5)  # of the rows that are tried: a clamp must show
_TOKENS = len(_SIZES)


class _Reading(NamedTuple):
    """Queries or keys, as what the op would make of an earlier tensor."""

    source: Node
    norm: Norm | None
    angles: Any  # the node that looks them up, or None
    interleaved: bool
    parted: bool  # the model then moves each pair's first to the front, which no product of queries and keys notices


def swap_rotations(graph: Graph) -> None:
    for attend in calls_to(graph, Calls.attend):
        _, joined, layer, *_ = attend.args
        parts = list(joined.args[0])
        if layer.writes and (pair := _readings(parts, layer.whole.head_dim)):
            queries, keys = pair
            table = queries.angles.args[1] if queries.angles else None
            changes = {"rotary": table, "interleaved": queries.interleaved, "q_norm": queries.norm, "k_norm": keys.norm}
            attend.update_arg(2, replace(layer, own=replace(layer.own, **changes)))
            parts[:2] = (
                reshaped(_by_token(reading.source), part.meta["shape"])
                for reading, part in zip(pair, parts, strict=False)
            )
        parts = [_uncopied(part) for part in parts]
        attend.update_arg(1, _uncopied(add_after(joined, aten.cat.default, parts, 1, like=joined)))
    tidy(graph)
    for attend in calls_to(graph, Calls.attend):
        qkv = attend.args[1]
        if not may_overwrite(qkv, attend):
            attend.update_arg(1, add_after(attend.prev, aten.clone.default, qkv, like=qkv))


def _readings(parts: list[Node], width: int) -> tuple[_Reading, _Reading] | None:
    """The pair that leaves least glue, of those that the op can take."""
    for queries, keys in itertools.product(_read(parts[0], width), _read(parts[1], width)):
        same_norms = (queries.norm and queries.norm.eps) == (keys.norm and keys.norm.eps)
        same_order = (queries.interleaved, queries.parted) == (keys.interleaved, keys.parted)
        if same_norms and same_order and queries.angles is keys.angles:
            return queries, keys
    return None


def _read(part: Node, width: int) -> Iterator[_Reading]:
    tried = set()
    for source in _alike(part):
        probe = Probe(_TOKENS)
        axis = _token_axis(source)
        drawn = probe.random(source).movedim(axis, 0)
        x = drawn.reshape(_TOKENS, -1) * torch.tensor(_SIZES)[:, None]
        probe.feed(source, x.view(drawn.shape).movedim(0, axis).contiguous())
        expected = probe(part)
        glue: list[Any] = [node for node in probe.values if node is not source]
        norms = [node.args[2] for node in glue if node.target is Calls.norm]
        tables = [node for node in glue if node.target is Calls.angles]
        if len(norms) > 1 or len(tables) > 1 or (len(norms), len(tables)) in tried:
            continue
        if any(node.op == "placeholder" and "shape" in node.meta for node in glue):
            continue  # a position may matter only far beyond the trial's
        norm = norms[0] if norms else None
        angles = tables[0] if tables else None
        if (norm and (len(norm.weight) != width or norm.bias is not None)) or (
            angles and probe(angles).shape[1] > width
        ):
            continue
        for interleaved, parted in ((False, False), (True, False), (True, True)):
            ours = _rotated(x, width, norm, angles and probe(angles), interleaved)
            if parted and not width % 2:
                ours = ours.unflatten(1, (-1, width // 2, 2)).mT.flatten(1)
            if agree(ours, expected):
                tried.add((len(norms), len(tables)))
                yield _Reading(source, norm, angles, interleaved, parted)
                break


def _token_axis(node: Node) -> int:
    return next(axis for axis, size in enumerate(node.meta["shape"]) if size < 0)


def _by_token(node: Node) -> Node:
    """With the tokens as its outermost axis."""
    shape, axis = node.meta["shape"], _token_axis(node)
    if elements(shape[:axis]) == 1:
        return node
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    return add_after(node, aten.permute.default, node, order, like=node, shape=tuple(shape[other] for other in order))


def _rotated(x: Tensor, width: int, norm: Norm | None, angles: Tensor | None, interleaved: bool) -> Tensor:
    """What the op makes of these rows, as its queries."""
    norm = on_the_cpu(norm)
    spec = Attention(x.shape[1] // width, 1, width, 1.0, 0, angles, norm, norm, interleaved=interleaved)
    rows = torch.arange(len(x), dtype=torch.int32)
    batch = Batch(rows, rows, rows, torch.full_like(rows, -1)[None], rows, rows, rows, rows, len(x))
    qkv = F.pad(x, (0, 2 * width))
    REFERENCE.rope_and_cache(qkv, spec, REFERENCE.new_cache(1, spec), batch)
    return qkv[:, : x.shape[1]]


def _alike(node: Node) -> list[Node]:
    """Its dominators that have as many values, of the same type."""
    size, dtype = elements(node.meta["shape"]), node.meta["dtype"]
    return [
        other for other in dominators(node) if (elements(other.meta["shape"]), other.meta["dtype"]) == (size, dtype)
    ]


def _uncopied(node: Node) -> Node:
    """The earliest tensor that holds the same values in the same order."""
    for source in _alike(node):
        probe = Probe(_TOKENS)
        x = probe.feed(source, 1e5 * probe.random(source))  # beyond any clamp
        if torch.equal(x.flatten(), probe(node).flatten()):
            return reshaped(source, node.meta["shape"])
    return node
