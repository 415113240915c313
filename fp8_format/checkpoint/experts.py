"""Presents experts as the layout names them, one 2-D tensor each, however they were saved."""

import re
from dataclasses import replace

from ..files.storage import Entry
from ..models.layout import Layout, Stack

_STACKED_NAMES = {"up": ("input_linear", "experts.gate_up_proj"), "down": ("output_linear", "experts.down_proj")}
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


def with_disk_names(entries: dict[str, Entry], layout: Layout) -> dict[str, Entry]:
    """save_original_format=False writes an expert block under transformers' own names for it."""
    moe = layout.architecture.family.experts
    if moe is None:
        return entries
    router = re.compile(rf"\.{moe.block}\.{moe.memory_router}\.(?=\w+$)")
    renamed = {}
    for name, entry in entries.items():
        wanted = router.sub(f".{moe.block}.{moe.router}.", name.replace(f".{moe.memory_block}.", f".{moe.block}."))
        if moe.stacked:
            for on_disk, in_memory in _STACKED_NAMES.values():
                wanted = re.sub(rf"\.{in_memory}$", f".{on_disk}.weight", wanted)
        # Of a tensor under both names, one is left to be reported as unexpected.
        renamed[name if wanted in entries or layout.in_tower(name) else wanted] = entry
    return renamed


def unstack(entries: dict[str, Entry], layout: Layout) -> dict[str, Entry]:
    """A stacked tensor that does not fit stays as it is, to be reported as unexpected."""
    entries = dict(entries)
    for layer in layout.layers:
        for role, names in _STACKED_NAMES.items() if layer.router else ():
            for stacked, suffix in (
                (f"{layer.mlp}.{name}{end}", to) for name in names for end, to in _SUFFIXES.items()
            ):
                parts = _split(entries[stacked], layer.stacks[role], suffix) if stacked in entries else {}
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
