"""Removes copies that only a model's own layout needed. Our calls take rows with strides, or copy for themselves."""

from typing import Any

from torch.fx import Graph, Node

from ..calls import Calls
from .graph import RESHAPE, aten, calls_to, is_view, tidy

_TAKE_STRIDES = (Calls.convolve, Calls.recur, aten.cat.default, aten.silu.default, aten.sigmoid.default)


def drop_copies(graph: Graph) -> None:
    for joined in calls_to(graph, aten.cat.default):
        parts = joined.args[0]
        dim = joined.args[1] if len(joined.args) > 1 else 0
        if len(parts) == 1 and isinstance(parts[0], Node):
            joined.replace_all_uses_with(parts[0])
        for cut in [user for user in joined.users if user.target is aten.split_with_sizes.default]:
            _take_parts(cut, parts, dim)
    for copy in calls_to(graph, aten.clone.default):
        if isinstance(copy.args[0], Node) and _needs_no_layout(copy):
            copy.replace_all_uses_with(copy.args[0])
    tidy(graph)


def _take_parts(cut: Any, parts: list[Any], dim: int) -> None:
    """If it cuts just where these were joined."""
    sizes = cut.args[1]
    axis = cut.args[2] if len(cut.args) > 2 else 0
    if not all(isinstance(part, Node) and part.meta["dtype"] == cut.args[0].meta["dtype"] for part in parts):
        return
    rank = len(parts[0].meta["shape"])
    if axis % rank == dim % rank and list(sizes) == [part.meta["shape"][dim] for part in parts]:
        for piece in list(cut.users):
            piece.replace_all_uses_with(parts[piece.args[1]])


def _needs_no_layout(value: Node) -> bool:
    for user in value.users:
        if user.target is RESHAPE and not _keeps_rows(user):
            return False  # it would copy in the clone's place
        if not (_needs_no_layout(user) if is_view(user) else user.target in _TAKE_STRIDES):
            return False
    return True


def _keeps_rows(reshape: Any) -> bool:
    """Its axis for the tokens is not joined with another."""
    shapes = reshape.meta["shape"], reshape.args[0].meta["shape"]
    return all(-1 in shape for shape in shapes)
