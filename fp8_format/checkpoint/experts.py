"""Presents experts as the inventory names them, one 2-D tensor each, however they were saved."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..files.storage import E4M3, Entry
from ..models.inventory import UNLOADED, Gemm, Inventory, Matrix, Stack, Stacked

_BLOCK = re.compile(r".*\.experts(?=\.)")
_SUFFIXES = {  # stacked: per expert
    "": "weight",
    ".weight": "weight",
    ".weight_scale": "weight_scale",
    "_scale": "weight_scale",
    "_weight_scale": "weight_scale",  # ModelOpt
    ".weight_scale_inv": "weight_scale_inv",
    "_scale_inv": "weight_scale_inv",
    ".input_scale": "input_scale",
    "_input_scale": "input_scale",
    "_activation_scale": "input_scale",
}


def unstack(entries: dict[str, Entry], gemms: Iterable[Gemm]) -> dict[str, Entry]:
    """A stacked tensor that does not fit stays as it is, to be reported as unexpected."""
    entries = dict(entries)
    for gemm in gemms:
        for stacked, (end, suffix) in itertools.product(gemm.stacked, _SUFFIXES.items()):
            name = stacked.name + end
            parts = _split(entries[name], gemm.groups, stacked, suffix) if name in entries else {}
            if parts and not any(part in entries for part in parts):
                del entries[name]
                entries |= parts
    return entries


def unstack_unloaded(entries: dict[str, Entry], inventory: Inventory) -> tuple[dict[str, Entry], Inventory]:
    """The FP8 experts of extra layers, such as multi-token prediction, become matrices as the model's own do."""
    split = unstack(entries, _unloaded_gemms(entries, inventory))
    added = [name for name in split if name not in entries]
    shapes = {name.removesuffix(".weight"): split[name].shape for name in added if name.endswith(".weight")}
    matrices = [Matrix(name, name, rows, columns, "other", UNLOADED) for name, (rows, columns) in shapes.items()]
    if not matrices:
        return entries, inventory
    unloaded = frozenset(name for name in (*inventory.unloaded, *added) if name in split)
    return split, replace(inventory, others=(*inventory.others, *matrices), unloaded=unloaded)


def _unloaded_gemms(entries: dict[str, Entry], inventory: Inventory) -> Iterator[Gemm]:
    """The model's own experts say how a stack is laid out, and what its parts are called."""
    stacks = (name for name in inventory.unloaded if entries[name].dtype == E4M3 and len(entries[name].shape) == 3)
    blocks = {block[0] for block in map(_BLOCK.match, stacks) if block}
    routed = {gemm.label: gemm for gemm in inventory.gemms if gemm.routed}
    for block, gemm in itertools.product(sorted(blocks), routed.values()):
        groups = []
        for group in gemm.groups:
            members = (replace(member, name=_BLOCK.sub(block, member.name)) for member in group.members)
            groups.append(replace(group, members=tuple(members)))
        stacked = (stack._replace(name=_BLOCK.sub(block, stack.name)) for stack in gemm.stacked or gemm.in_memory)
        yield replace(gemm, groups=tuple(groups), stacked=tuple(stacked))


def _split(entry: Entry, stack: Stack, stacked: Stacked, suffix: str) -> dict[str, Entry]:
    shared, count = entry.size == 1 and suffix != "weight", len(stacked.members)
    if suffix == "weight" and len(entry.shape) == 2 and not entry.shape[0] % len(stack):  # one below the other
        entry = replace(entry, shape=(len(stack), entry.shape[0] // len(stack), entry.shape[1]))
    if not shared and entry.shape[:1] != (len(stack),):
        return {}
    parts = {}
    for index, group in enumerate(stack):
        expert = entry if shared else replace(entry.rows(index, index + 1), shape=entry.shape[1:])
        if stacked.transposed and len(expert.shape) == 2 and (suffix == "weight" or expert.shape[1] > 1):
            expert = replace(expert, shape=expert.shape[::-1], strides=(1, expert.shape[1]))
        if expert.size > 1 and expert.shape[0] % count:
            return {}
        for position, member in enumerate(stacked.members):
            share = _share(expert, position, count, stacked.interleaved) if expert.size > 1 else expert
            parts[f"{group.members[member].name}.{suffix}"] = share
    return parts


def _share(expert: Entry, position: int, count: int, interleaved: bool) -> Entry:
    """The rows of one of `count` members."""
    height = expert.shape[0] // count
    if not interleaved:
        return expert.rows(position * height, (position + 1) * height)
    per_row, *across = expert.strides or (expert.size // expert.shape[0], 1)[: len(expert.shape)]
    return replace(expert.rows(position, position + height), strides=(per_row * count, *across))
