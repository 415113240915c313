"""Resolves ignore patterns to the full names of projections."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Sequence

from fp8_format.errors import Fp8KitError, some
from fp8_format.models.inventory import Inventory


def resolve_ignore(
    patterns: Sequence[str], inventory: Inventory, tensors: Sequence[str]
) -> tuple[frozenset[str], list[str]]:
    """The projections to leave unquantized, and a note for each pattern that was widened."""
    # A projection also answers to its fused group's name. Modules that are never quantized still count as matches.
    names = {name.rpartition(".")[0]: [name.rpartition(".")[0]] for name in tensors if inventory.in_tower(name)}
    kept = [name.rpartition(".")[0] for name in inventory.parameters] + [
        matrix.name for matrix in inventory.unquantized
    ]
    names |= {name: inventory.spellings(name) for name in kept}
    for layer in inventory.layers:
        for group in layer.groups:
            names |= {member.name: [*inventory.spellings(member.name), group.name] for member in group.members}
    for gemm in inventory.gemms:
        for matrix in gemm.matrices if gemm.stacked else ():  # and an expert to the tensor that holds them all
            names[matrix.name] += [stack.name for stack in gemm.stacked]

    matched: dict[str, set[str]] = {}
    for pattern in patterns:
        matches = _matcher(pattern)
        matched[pattern] = {name for name, spellings in names.items() if any(map(matches, spellings))}
        if not matched[pattern]:
            raise Fp8KitError(f"the ignore pattern {pattern!r} matches nothing{_suggest(pattern, names)}")
    named = set().union(*matched.values())
    units = {name: {matrix.name for matrix in unit} for name, unit in inventory.units.items()}
    ignored: set[str] = set()
    notes = []
    for pattern, hits in matched.items():
        touched = {name: unit for name, unit in units.items() if unit & hits}
        ignored.update(*touched.values())
        if widened := [name for name, unit in touched.items() if unit - named]:
            notes.append(f"{pattern!r} was widened to whole fused groups, which engines run as one: {some(widened)}")
    return frozenset(ignored), notes


def _matcher(pattern: str) -> Callable[[str], object]:
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern[3:]).match
        except re.error as error:
            raise Fp8KitError(f"the ignore pattern {pattern!r} is not a regular expression: {error}") from None
    # Whole components only, so that `layers.1` spares layer 10 and `mlp.gate` spares gate_proj.
    components = pattern.removesuffix(".weight").strip(".")
    return lambda name: fnmatch.fnmatchcase(f".{name}.", f"*.{components}.*")


def _suggest(pattern: str, names: dict[str, list[str]]) -> str:
    typed = re.sub(r"^re:|[^\w.]", "", pattern).strip(".")
    length = typed.count(".") + 1
    split = {tuple(name.split(".")) for spellings in names.values() for name in spellings}
    runs = {".".join(parts[start : start + length]) for parts in split for start in range(len(parts) - length + 1)}
    close = difflib.get_close_matches(typed, sorted(runs), n=3, cutoff=0.5)
    leaves = sorted({parts[-1] for parts in split})
    return f": did you mean {' or '.join(close)}?" if close else f": the modules end in {', '.join(leaves)}"
