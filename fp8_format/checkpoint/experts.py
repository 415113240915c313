"""Presents experts as the inventory names them, one 2-D tensor each, however they were saved."""

import re
from dataclasses import replace

from ..files.storage import Entry
from ..models.inventory import Inventory, Stack

_SUFFIXES = {  # stacked: per expert
    "": "weight",
    ".weight": "weight",
    ".weight_scale": "weight_scale",
    "_scale": "weight_scale",
    ".weight_scale_inv": "weight_scale_inv",
    "_scale_inv": "weight_scale_inv",
    ".input_scale": "input_scale",
    "_activation_scale": "input_scale",
}


def with_disk_names(entries: dict[str, Entry], inventory: Inventory) -> dict[str, Entry]:
    renamed = {}
    for name, entry in entries.items():
        wanted = name
        for pattern, replacement in inventory.renames:
            wanted = re.sub(pattern, replacement, wanted)
        # Of a tensor under both names, one is left to be reported as unexpected.
        renamed[name if wanted in entries or inventory.in_tower(name) else wanted] = entry
    return renamed


def unstack(entries: dict[str, Entry], inventory: Inventory) -> dict[str, Entry]:
    """A stacked tensor that does not fit stays as it is, to be reported as unexpected."""
    entries = dict(entries)
    for gemm in inventory.gemms:
        suffixes = {name + end: suffix for name in gemm.stacked for end, suffix in _SUFFIXES.items()}
        for stacked, suffix in suffixes.items():
            parts = _split(entries[stacked], gemm.groups, suffix) if stacked in entries else {}
            if parts and not parts.keys() & entries.keys():
                del entries[stacked]
                entries |= parts
    return entries


def _split(entry: Entry, stack: Stack, suffix: str) -> dict[str, Entry]:
    shared = entry.size == 1 and suffix != "weight"
    if not shared and entry.shape[:1] != (len(stack),):
        return {}
    parts = {}
    for index, group in enumerate(stack):
        expert = entry if shared else replace(entry.rows(index, index + 1), shape=entry.shape[1:])
        height, uneven = divmod(expert.shape[0], len(group.members)) if expert.size > 1 else (0, 0)
        if uneven:
            return {}
        for position, member in enumerate(group.members):
            parts[f"{member.name}.{suffix}"] = (
                expert.rows(position * height, (position + 1) * height) if height else expert
            )
    return parts
