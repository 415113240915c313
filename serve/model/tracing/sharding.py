"""Splits a graph's GEMMs over the ranks so that they talk as seldom as they can. It needs no plan from the model.

A mixer takes this rank's heads, and the GEMM that ends a block takes this rank's columns and sums. Whatever feeds
only those computes just the rows that they read, which a gradient shows. Any other GEMM gathers its rows.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..calls import Calls, Reach
from ..layers import columns_of, indices
from ..split import Split
from .graph import RESHAPE, add_after, aten, calls_to
from .regions import SMALL_PRODUCTS, Probe, consumers, sources

_TOKENS = 64  # a ReLU hides a column from each token with even odds
_MIXERS = Calls.attend, Calls.recur

Needs = dict[Node, Tensor]  # for each source, a mask of the columns that are read


def shard(graph: Graph, split: Split) -> None:
    nodes = calls_to(graph, *_MIXERS, Calls.linear)
    needs: dict[Node, Needs] = {}  # by each call that takes only a share of its input
    for node in nodes:
        found = _split_columns(node, needs, split) if node.target is Calls.linear else _mixer_needs(node)
        if found:
            needs[node] = found
    for node in nodes:
        if _may_be_local(node, needs) and all(consumer in needs for consumer in consumers(node)):
            read = torch.stack([needs[consumer][node] for consumer in consumers(node)]).any(dim=0)
            _keep_local(node, read, split)
    for node in calls_to(graph, Calls.linear):
        if node.args[2].own_columns:
            _sum_late(node)


def _mixer_needs(mixer: Any) -> Needs:
    """For this rank's heads."""
    shares = []  # each input, with what is read of its second axis
    if mixer.target is Calls.attend:
        _, qkv, layer, _, _, *latent = mixer.args
        shares.append((qkv, layer.inputs.cpu()))
        if layer.absorbed:
            shares.append((latent[0], indices(columns_of(layer.heads, layer.absorbed.to_latent.columns))))
    else:
        _, q, k, v, log_decay, beta, _, layer, *_ = mixer.args
        if layer.heads:
            shares += [(x, indices(layer.key_heads)) for x in (q, k)]
            shares += [(x, indices(layer.heads)) for x in (v, log_decay, beta)]
    needs: Needs = {}
    for x, columns in shares:
        for source, read in _needs(x, columns).items():
            needs[source] = needs.get(source, read) | read
    return needs


def _may_be_local(node: Any, needs: dict[Node, Needs]) -> bool:
    if node.target is Calls.linear:
        return node.args[2].weight is None and node not in needs
    return node.target in _MIXERS and node in needs


def _split_columns(gemm: Any, needs: dict[Node, Needs], split: Split) -> Needs | None:
    """If a share of its input needs only a share of each source, but for those that every rank has anyway."""
    _, x, linear, *_ = gemm.args
    if linear.weight is not None:
        return None
    if linear.derived:  # it takes all of its input, which need not stop a source from keeping to its other rows
        return _needs(x, torch.arange(linear.columns))
    if not all(_may_be_local(source, needs) or source.target in SMALL_PRODUCTS for source in sources(x)):
        return None
    shared = [source for source in sources(x) if source.target not in SMALL_PRODUCTS]
    by_head = any(source.target in _MIXERS for source in shared)
    columns = split.share(linear.columns) if by_head else split.aligned_share(linear.columns)
    own, everything = _needs(x, indices(columns)), _needs(x, torch.arange(linear.columns))
    narrower = bool(shared) and all(own[source].sum() < everything[source].sum() for source in shared)
    if not split.least(bool(columns) and columns.start % 2 == 0 and narrower):
        return None
    linear.own_columns = columns
    return own


@torch.enable_grad()
def _needs(x: Node, columns: Tensor) -> Needs:
    probe = Probe(_TOKENS)
    fed = {source: probe.feed(source).requires_grad_() for source in sources(x) if source.op != "placeholder"}
    total = (probe(x) * probe.random(x))[:, columns].sum()
    slopes = torch.autograd.grad(total, list(fed.values()), materialize_grads=True)
    return {source: (slope != 0).flatten(1).any(dim=0) for source, slope in zip(fed, slopes, strict=True)}


def _keep_local(node: Any, read: Tensor, split: Split) -> None:
    """Its result is no longer gathered, if this rank can compute all that is `read` of it."""
    rows = read.nonzero()[:, 0]
    held = node.args[2]
    if node.target is Calls.attend:
        local = torch.equal(rows, indices(held.outputs))
    elif node.target is Calls.recur:
        local = torch.equal(rows, indices(columns_of(node.args[7].heads, node.meta["shape"][2])))
    else:  # a norm over all heads would have every rank hold nearly all
        local = 0 < len(rows) <= held.rows * (1 + 1 / split.size) / 2
    if not split.least(local):
        return
    if node.target is Calls.linear:
        held.own_rows, held.overlaps = rows, True
    node.update_kwarg("reach", Reach.OWN if _mark_direct(node) else Reach.PADDED)


def _mark_direct(node: Node) -> bool:
    """Whether no glue needs the columns in their places: its one consumer follows at once, or after an activation."""
    user = _only_user(node)
    between = None
    if user and user.target is Calls.activate:
        between, user = user, _only_user(user)
    if not user or user.target not in (Calls.attend, Calls.linear) or user.args[1] is not (between or node):
        return False
    if between:
        between.meta["own"] = True
    return True


def _sum_late(gemm: Any) -> None:
    """After the weighing of experts, when there is less to send, and together with a term that it is added to."""
    gemm.update_kwarg("reach", Reach.OWN)
    term = gemm
    term.meta["term"] = True
    while (user := _only_user(term)) and _takes_a_term(user, term):
        term = user
        term.meta["term"] = True
    total = add_after(term, Calls.total, gemm.args[0], term, like=term, term=False)
    term.replace_all_uses_with(total, lambda reader: reader is not total)


def _takes_a_term(node: Any, term: Node) -> bool:
    """Whether the sum may come after this node. If the node adds another sum, that one is put off too."""
    others = [arg for arg in node.args if arg is not term]
    if node.target in (RESHAPE, Calls.combine):
        return True
    if len(others) != 1 or node.kwargs:
        return False
    other = others[0]
    if node.target is aten.mul.Tensor:
        return not (isinstance(other, Node) and other.meta.get("term"))
    is_total = isinstance(other, Node) and other.target is Calls.total and len(other.users) == 1
    if node.target is aten.add.Tensor and is_total:
        other.replace_all_uses_with(other.args[1])
        node.graph.erase_node(other)
        return True
    return False


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None
