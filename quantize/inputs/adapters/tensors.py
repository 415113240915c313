"""Fits a LoRA's tensors to those in the base model's files."""

import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.files.source import Source
from fp8_format.files.storage import Entry
from fp8_format.models.inventory import Inventory

from .entry import MergedEntry, same_values
from .lora import Lora
from .parameters import wrappers

if TYPE_CHECKING:
    from fp8_format.discovery.names import DiskNames

RESIZED = "if tokens were added, save it with save_embedding_layers=True; or else check the base model"


class Merger:
    """Gives the merged model's `entries` and `config`."""

    def __init__(self, checkpoint: Checkpoint, lora: Lora) -> None:
        self.lora, self.inventory, source = lora, checkpoint.inventory, checkpoint.source
        self.entries, self.config = dict(source.entries), copy.deepcopy(source.config)
        inventory = self.inventory
        self.tables = f"{inventory.embedding.name}.weight", f"{inventory.head.name}.weight"
        keys = {entry: key for key, entry in source.entries.items()}
        self.keys = {name: keys[entry] for name, entry in checkpoint.whole.items()}  # a file may use other names
        self.matrices = {f"{matrix.name}.weight": matrix for matrix in (*inventory.projections, *inventory.others)}
        self.changes = self._by_disk_name(source)
        twins = {name: checkpoint.stored[name.removesuffix(".weight")].weight for name in self.tables}
        tied = inventory.tied and _same(*twins.values()) is not False
        if tied:
            self._share()
        for name, (module, parts) in self.changes.items():
            original = twins.get(name) or checkpoint.whole[name]
            self.entries[self.keys.get(name, name)] = self._entry(name, module, original, parts)
        if self.changes.keys() & twins.keys():
            self._settle_tables(twins, tied)

    def _by_disk_name(self, source: Source) -> dict[str, tuple[str, dict[str, Entry]]]:
        known = _spellings(self.inventory, [*self.keys, *self.tables])
        for parameter, key in _as_transformers_loads(source).items():
            known[parameter] = self.inventory.renames.get(key, key)
        self.lora.check_complete(known)
        changes: dict[str, tuple[str, dict[str, Entry]]] = {}
        remaining = dict(self.lora.changes)
        if self.lora.target_parameters:
            renamed = {key: name for name, key in self.keys.items()}
            for wrapper in wrappers(self.lora, _disk_names(source)):
                del remaining[wrapper.saved_as]
                for key, factors in wrapper.factors.items():
                    changes[renamed[key]] = wrapper.parameter, factors._asdict()
        for parameter, parts in remaining.items():
            name = known.get(parameter, "")
            if (name not in self.tables and name not in self.keys) or name in changes:
                tensor = next(iter(parts.values())).name
                raise self.lora.refusal(f"holds {tensor}, which fits no single tensor in the base model's files")
            changes[name] = parameter.rpartition(".")[0], dict(parts)
        return changes

    def _share(self) -> None:
        """While it trained, the two read one table: a resized one, or new rows in it, served both."""
        for name, twin in (self.tables, self.tables[::-1]):
            module, parts = self.changes.get(name, ("", {}))
            if self.lora.has_own_copy(module) or self.lora.has_own_copy(self.changes.get(twin, ("",))[0]):
                continue
            for role in ("whole", "tokens") if name == self.tables[0] else ("whole",):
                if role in parts:
                    self.changes.setdefault(twin, (module, {}))[1].setdefault(role, parts[role])

    def _entry(self, name: str, module: str, original: Entry, parts: dict[str, Entry]) -> Entry:
        lora, base = self.lora, parts.pop("whole", original)
        resizable = name in (*self.tables, f"{self.inventory.head.name}.bias")
        if base.shape[resizable:] != original.shape[resizable:] or len(base.shape) != len(original.shape):
            raise lora.refusal(f"has {base} for {name}, which is {original}", "check the base model")
        path = original.path if all(part.path for part in (base, *parts.values())) else None
        entry = MergedEntry(name, original.dtype, base.shape, path, base=base)
        if tokens := parts.pop("tokens", None):
            indices = lora.token_indices(module) or lora.token_indices(self.inventory.embedding.module)
            if tokens.shape != (len(indices), *base.shape[1:]) or not 0 <= min(indices) <= max(indices) < base.shape[0]:
                raise lora.refusal(f"has trainable_token_indices that do not fit {name}, which is {base}", RESIZED)
            entry = replace(entry, tokens=tokens, indices=indices)
        if not parts:
            return entry
        if "left" in parts:
            left, right = parts["left"], parts["right"]
            if (*left.shape[:-1], right.shape[-1]) != base.shape:
                raise lora.refusal(f"has a LoRA for {module} that does not fit {name}, which is {base}")
            return replace(entry, factors=(left, right), scale=lora.scale(module, left.shape[-1]))
        looked_up = "embedding_A" in parts
        roles = ("embedding_B", "embedding_A") if looked_up else ("B", "A")
        if parts.keys() != {*roles} or any(len(part.shape) != 2 for part in (base, *parts.values())):
            raise lora.refusal(f"has no whole pair of LoRA matrices for {module}")
        b, a = (parts[role] for role in roles)
        transposed = looked_up or (name in self.matrices and self.matrices[name].transposed)
        if (b.shape[0], a.shape[1])[:: -1 if transposed else 1] != base.shape or b.shape[1] != a.shape[0]:
            remedy = RESIZED if resizable else "check the base model"
            raise lora.refusal(f"has a LoRA of {list(b.shape)} x {list(a.shape)} for {name}, which is {base}", remedy)
        return replace(entry, factors=(b, a), transposed=transposed, scale=lora.scale(module, a.shape[0]))

    def _settle_tables(self, originals: dict[str, Entry], tied: bool) -> None:
        """The config follows the tables: their size, and whether they are still equal."""
        tables = [
            self.entries.get(self.keys.get(name, name)) or self._entry(name, "", original, {})
            for name, original in originals.items()
        ]
        sizes = [table.shape[0] for table in tables]
        if sizes != [original.shape[0] for original in originals.values()]:
            if sizes[0] != sizes[1]:
                raise self.lora.refusal(f"has {sizes[0]} tokens in the embedding and {sizes[1]} in the head", RESIZED)
            self._set("vocab_size", sizes[0])
        if tied and _same(*tables):
            for name in {*self.tables} - self.keys.keys():
                self.entries.pop(name, None)
        elif self.inventory.tied:
            self.entries |= {self.keys.get(name, name): table for name, table in zip(self.tables, tables, strict=True)}
            self._set("tie_word_embeddings", False)
            self.config["tie_word_embeddings"] = False

    def _set(self, key: str, value: Any) -> None:
        text = self.config.get("text_config")
        if isinstance(text, dict):
            text[key] = value
        if key in self.config or not isinstance(text, dict):
            self.config[key] = value


def _same(one: Entry, other: Entry) -> bool | None:
    """None if only the headers are here to tell."""
    return one == other or (same_values(one, other) if one.path and other.path else None)


def _disk_names(source: Source) -> "DiskNames":
    from fp8_format.discovery.names import DiskNames  # these imports take seconds
    from fp8_format.discovery.structure import structure_of

    return DiskNames(source, structure_of(source.config))


def _as_transformers_loads(source: Source) -> dict[str, str]:
    """Each parameter's name on disk, which is empty for one that is rearranged as it is loaded."""
    names = _disk_names(source)
    ends = (names.structure.model.get_input_embeddings(), names.structure.model.get_output_embeddings())
    tables = {f"{path}.weight" for path, module in names.structure.model.named_modules() if module in ends}
    return {name: "" if names.steps(name) else names.sources(name)[0] for name in names.made_by.keys() - tables}


def _spellings(inventory: Inventory, names: list[str]) -> dict[str, str]:
    """Each tensor's name on disk, by the names that it may have had in training. Today's transformers' win."""
    known = {f"model.{name}": name for name in names if inventory.in_tower(name)} | {name: name for name in names}
    for name in names:
        module, _, end = name.rpartition(".")
        for spelling in (module.removeprefix(inventory.prefix), *inventory.spellings(module)[1:]):
            known[f"{spelling}.{end}"] = name
    return known
