"""From a model's names in memory to those that one checkpoint has on disk.

In this package a `name` is on disk, and a `parameter` or `module` is in memory.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from ..errors import FormatError, first_line, some
from ..files.source import Source
from ..models.config import tensor_prefix
from .conversions import Conversion, Conversions
from .structure import Structure, prefixes


class DiskNames:
    def __init__(self, source: Source, structure: Structure, renames: Mapping[str, str] | None = None) -> None:
        """With `renames`, the files are taken to have those other names."""
        self.source, self.structure, model = source, structure, structure.model
        self.entries = {(renames or {}).get(name, name): entry for name, entry in source.entries.items()}
        self.prefix = tensor_prefix(source.config)
        self.state: dict[str, torch.Tensor] = model.state_dict()
        self.conversions = Conversions(model, self.entries, self.prefix)
        self.made_by: dict[str, Conversion] = {}  # by parameter
        self._siblings: dict[str, list[str]] = {}
        for conversion, parameters in self._targets():
            self.made_by |= dict.fromkeys(parameters, conversion)
            self._siblings |= dict.fromkeys(parameters, parameters)
        self._votes: dict[str, Counter[str]] = defaultdict(Counter)
        for parameter, conversion in self.made_by.items():
            for module in prefixes(parameter)[:-1] if parameter not in structure.stacks else ():
                self._votes[module][_counterpart(module, parameter, next(iter(conversion.sources)))] += 1
        decoder = model.get_decoder()
        self._decoder = next((f"{name}." for name, module in model.named_modules() if module is decoder), ".")

    def sources(self, parameter: str) -> list[str]:
        return self.made_by[parameter].ordered_sources if parameter in self.made_by else []

    def steps(self, parameter: str) -> list[str]:
        return self.made_by[parameter].steps if parameter in self.made_by else []

    def siblings(self, parameter: str) -> list[str]:
        """It, and whatever else is cut from the same tensors."""
        return self._siblings.get(parameter, [parameter])

    def on_disk(self, module: str) -> str:
        """As most of its tensors have it. For a module with none, by its nearest parent that has."""
        if module in self._votes:
            return self._votes[module].most_common(1)[0][0]
        parent, _, leaf = module.rpartition(".")
        return f"{self.on_disk(parent)}.{leaf}".lstrip(".") if parent else self.prefix + leaf

    def shapes(self, parameter: str) -> dict[str, tuple[int, ...]]:
        """The tensors that must be on disk for it."""
        if self.steps(parameter):
            return {name: self.entries[name].shape for name in self.sources(parameter)}
        if parameter not in self.made_by:
            optional = self.conversions.is_optional(parameter)
            if optional or any(twin in self.made_by for twin in self.conversions.twins(parameter)):
                return {}
        return dict.fromkeys(self.sources(parameter) or [self.on_disk(parameter)], tuple(self.state[parameter].shape))

    def aliases(self, parameters: Iterable[str]) -> tuple[str, ...]:
        """Their modules, also as they are called when a wrapper is loaded for its text alone."""
        modules = [parameter.removesuffix(".weight") for parameter in parameters]
        inner = [module.removeprefix(self._decoder) for module in modules if module.startswith(self._decoder)]
        nested = [f"model.{module}" for module in inner] if self._decoder.count(".") > 1 else []
        return tuple(dict.fromkeys(modules + nested))

    def lists_experts(self, parameter: str) -> bool:
        """Whether the checkpoint has a plain matrix for each expert."""
        conversion = self.conversions.by_target.get(parameter)
        steps = {*conversion.steps} if conversion and parameter in self.structure.stacks else set()
        return "MergeModulelist" in steps and steps <= {"MergeModulelist", "Concatenate", "Transpose"}

    def original_names(self) -> dict[str, str]:
        """`save_original_format=False` writes experts and routers under their names in memory, which engines lack."""
        blocks = {}  # the modules that hold a router and its experts, by their names on disk
        for parameter in self.structure.stacks:
            layer, block = self.structure.seen.uses[parameter].layer, parameter.rsplit(".", 2)[0]
            as_in_memory = self.on_disk(layer) + parameter.removeprefix(layer)
            if self.sources(parameter) == [as_in_memory] and block != layer:
                blocks[self.on_disk(layer) + block.removeprefix(layer) + "."] = layer
        renames = {}
        for name in self.entries:
            if layer := next((blocks[start] for start in below(prefixes(name)) if start in blocks), ""):
                number = f".{layer.rpartition('.')[2]}."
                original = self.conversions.original_name(layer + name.removeprefix(self.on_disk(layer)))
                renames[name] = f"{self.on_disk(layer)}.{original.partition(number)[2]}"
        # Of a tensor under both names, one is left to be reported as unexpected.
        return {name: original for name, original in renames.items() if original not in self.entries}

    def _targets(self) -> Iterator[tuple[Conversion, list[str]]]:
        """What each conversion makes. Those that join or split are run on shapes alone, as a check."""
        towers, entries = below(self.structure.towers), self.entries
        for target, conversion in self.conversions.by_target.items():
            if conversion.converter is None or self.lists_experts(target):
                yield conversion, [target]
                continue
            try:
                made = conversion.run(
                    self.structure.model, lambda name: torch.empty(entries[name].shape, device="meta")
                )
                wrong = [name for name, tensor in made.items() if tensor.shape != self.state[name].shape]
                fault = wrong and f"{list(made[wrong[0]].shape)}, but expected {list(self.state[wrong[0]].shape)}"
            except (RuntimeError, ValueError, LookupError, AttributeError) as error:
                made, fault = {target: self.state[target]}, first_line(error)
            if fault and not target.startswith(towers):
                raise FormatError(self.source.name, [f"{some([*conversion.sources])}: makes {target} wrongly: {fault}"])
            yield conversion, [*made]


def _counterpart(module: str, parameter: str, name: str) -> str:
    """The start of `name` that ends as `module` does, or else lies as far from the end as it does in `parameter`."""
    parts = name.split(".")
    length = len(parts) - parameter.count(".") + module.count(".")
    numbers = [part for part in module.split(".")[:-1] if part.isdigit() and part in parts]
    length = max([length, *(parts.index(number) + 2 for number in numbers[:1])])  # a part of a layer is inside it
    alike = [index + 1 for index, part in enumerate(parts[:-1]) if part == module.rpartition(".")[2]]
    return ".".join(parts[: min(alike, key=lambda found: abs(found - length), default=length)])


def below(modules: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{module}." for module in modules)
