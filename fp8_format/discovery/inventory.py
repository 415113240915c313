"""Accounts for every tensor of a model that transformers knows."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING

from ..errors import UnknownModel, some
from ..files.source import Source
from ..files.storage import E4M3, FLOATS
from ..models.config import model_config, text_config
from ..models.inventory import OLD_BUFFERS, REASONS, UNLOADED, UNUSED_HEAD, Inventory, Kind, Matrix
from .layers import Layers
from .names import DiskNames, below
from .structure import prefixes, structure_of

_REARRANGED = "transformers rearranges it on loading"
_NUMBER = re.compile(r"\.\d+\.")
_PREDICTION = re.compile("mtp|nextn")  # multi-token prediction, whose layers follow the model's own
_SCALE = re.compile(r".*(_scale|_scale_inv)")


def inventory_from_transformers(source: Source) -> Inventory:
    structure = structure_of(source.config)
    names, model = DiskNames(source, structure), structure.model
    if renames := names.original_names():
        names = DiskNames(source, structure, renames)
    config = model_config(source.config)
    found = Layers(names)
    kept = structure.kept.copy()
    kept |= {parameter: ("other", _REARRANGED) for parameter, parts in found.parts.items() if not parts}
    claimed = {parameter for parameter, parts in found.parts.items() if parts}
    claimed |= {parameter.removesuffix("weight") + "bias" for parameter in claimed - structure.stacks}
    embedding, head = _ends(names, claimed)
    others = {
        matrix.name: matrix
        for parameter, (kind, reason) in kept.items()
        for matrix in _kept(names, parameter, kind, reason, claimed)
    }
    in_towers = {parameter for parameter in names.state if parameter.startswith(below(structure.towers))}
    tower_names = {name for parameter in in_towers for name in names.sources(parameter)}
    overlay = [name for name in names.entries if not name.startswith(names.prefix)]
    tower_names.update(overlay)
    rest = [parameter for parameter in names.state if parameter not in claimed and parameter not in in_towers]
    owners = {name: parameter for parameter in rest for name in names.shapes(parameter)}
    paths = [parameter.removesuffix(".weight") for parameter in rest if parameter.endswith(".weight")]
    modules = [*structure.seen.norm_offsets, *structure.seen.attentions, *structure.seen.lenders, *structure.layers]
    experts = (gemm for layer in found.layers for gemm in layer.gemms if gemm.routed)
    inventory = Inventory(
        config=config,
        layers=found.layers,
        embedding=embedding,
        head=head,
        parameters={name: names.shapes(parameter)[name] for name, parameter in owners.items()},
        reasons={name: kept[parameter][1] for name, parameter in owners.items() if parameter in kept},
        integers=frozenset(
            name for name, parameter in owners.items() if not names.state[parameter].is_floating_point()
        ),
        others=(*others.values(), *_matrices(names, overlay, "tower", REASONS["tower"])),
        tied=model.get_input_embeddings().weight is model.get_output_embeddings().weight,
        towers=_towers(names, tower_names),
        unchecked=frozenset(tower_names),
        prefix=names.prefix,
        renames=renames,
        repeats=any(structure.seen.called[layer] > 1 for layer in structure.layers),
        chained=structure.seen.chained,
        modules={names.on_disk(module): module for module in modules}
        | {gemm.unit: gemm.in_memory[0].name.rpartition(".")[0] for gemm in experts},
        linears=tuple(path for path in paths if isinstance(model.get_submodule(path), nn.Linear)),
        known_as="" if config.get("model_type") in CONFIG_MAPPING else model.config.model_type,
    )
    if not inventory.projections:
        reasons = some([*dict.fromkeys(reason for kind, reason in kept.values() if kind == "other")])
        raise UnknownModel(f"the architecture {inventory.model_type!r} has no matrix that can be FP8 ({reasons})")
    unloaded = _unloaded(names, inventory)
    carried = _matrices(names, unloaded, "other", UNLOADED)
    return replace(inventory, others=(*inventory.others, *carried), unloaded=frozenset(unloaded))


def _ends(names: DiskNames, claimed: set[str]) -> Iterator[Matrix]:
    """The embedding, then the head."""
    model = names.structure.model
    paths = {module: path for path, module in model.named_modules()}
    ends: dict[Kind, Any] = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    parameters = [f"{paths.get(module)}.weight" for module in ends.values()]
    for (kind, module), parameter in zip(ends.items(), parameters, strict=True):
        if parameter not in names.state:
            model_type = names.source.config.get("model_type")
            raise UnknownModel(f"the architecture {model_type!r} has no single matrix for its {kind}")
        # A third twin may be the one that is stored.
        stored = next((twin for twin in names.conversions.twins(parameter) if twin in names.made_by), parameter)
        own = parameter if parameter in names.made_by or stored in parameters or stored in claimed else stored
        shapes = names.shapes(own) or {_unsaved_name(names, own, stored): tuple(names.state[own].shape)}
        name, (rows, columns) = next(iter(shapes.items()))
        claimed |= {parameter, own}
        yield Matrix(name.removesuffix(".weight"), paths[module], rows, columns, kind, REASONS[kind])


def _unsaved_name(names: DiskNames, parameter: str, twin: str) -> str:
    """Where a tied table would be saved. In a wrapper, that may be inside the language model that holds its twin."""
    original = names.prefix + names.conversions.original_name(parameter)
    beside = original.partition(".")[0] == names.on_disk(twin).partition(".")[0]
    return original if beside and parameter.count(".") == 1 else names.on_disk(parameter)


def _kept(names: DiskNames, parameter: str, kind: Kind, reason: str, claimed: set[str]) -> list[Matrix]:
    """Claims it if it is the 2-D `weight` of a module."""
    twins = names.conversions.twins(parameter)
    shapes = {name: shape for twin in twins for name, shape in names.shapes(twin).items()}
    matrices = all(len(shape) == 2 and name.endswith(".weight") for name, shape in shapes.items())
    if parameter in claimed or not matrices or (kind == "tower" and parameter not in names.made_by):
        return []
    claimed.update(twins)
    module, aliases = parameter.removesuffix(".weight"), names.aliases([*twins, *names.siblings(parameter)])
    return [
        Matrix(name.removesuffix(".weight"), module, shape[0], shape[1], kind, reason, aliases=aliases)
        for name, shape in shapes.items()
    ]


def _towers(names: DiskNames, tensors: set[str]) -> tuple[str, ...]:
    """By the shortest prefixes on disk that nothing else has, and as in memory."""
    rest = names.entries.keys() - tensors - {*names.conversions.unloaded}
    shared = {prefix for name in rest for prefix in prefixes(name.removeprefix("model."))}
    own = (
        [prefix for prefix in prefixes(name.removeprefix("model."))[:-1] if prefix not in shared] for name in tensors
    )
    in_memory = [tower.removeprefix("model.") for tower in names.structure.towers]
    return tuple(dict.fromkeys([*sorted({found[0] for found in own if found}), *in_memory]))


def _unloaded(names: DiskNames, inventory: Inventory) -> list[str]:
    """Strays, what hangs on a matrix, and scales in a layer are left out, for the reader to claim or to report."""
    matrices = {matrix.name for matrix in (*inventory.projections, *inventory.unquantized)}
    blocks = below(gemm.unit for gemm in inventory.gemms if gemm.routed)
    layers = below(layer.name for layer in inventory.layers)
    is_stray = _stray_test(names, inventory)
    return [
        name
        for name in names.conversions.unloaded
        if name.rpartition(".")[0] not in matrices
        and not (name.startswith(blocks) or inventory.in_tower(name) or f".{name}".endswith(OLD_BUFFERS))
        and not (name.startswith(layers) and _SCALE.fullmatch(name))
        and (names.conversions.is_expected(name) or not is_stray(name))
    ]


def _stray_test(names: DiskNames, inventory: Inventory) -> Callable[[str], bool]:
    """Tells what was meant to be part of the model, as a layer too many or an adapter is, or is a trainer's head."""
    lists = below({layer.name.rpartition(".")[0] for layer in inventory.layers})
    layers = below(layer.name for layer in inventory.layers)
    loaded = [name for conversion in names.made_by.values() for name in conversion.sources]
    modules = {name.rpartition(".")[0] for name in loaded}
    in_any_layer = {_NUMBER.sub(".", name) for name in loaded}
    predicts = any(value and _PREDICTION.search(key) for key, value in text_config(inventory.config).items())

    def is_stray(name: str) -> bool:
        if name.startswith(layers):  # one that shares another's keys may still have projections for them
            return _NUMBER.sub(".", name) not in in_any_layer
        if name.startswith(lists):
            return not predicts
        if UNUSED_HEAD.match(name):
            return not _PREDICTION.search(name)
        return name.rpartition(".")[0] in modules or ".lora_" in name

    return is_stray


def _matrices(names: DiskNames, tensors: list[str], kind: Kind, reason: str) -> Iterator[Matrix]:
    for name in tensors:
        (module, _, end), entry = name.rpartition("."), names.entries[name]
        if end == "weight" and len(entry.shape) == 2 and entry.dtype in (*FLOATS, E4M3):
            yield Matrix(module, module, entry.shape[0], entry.shape[1], kind, reason)
