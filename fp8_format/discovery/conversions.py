"""How transformers makes its parameters from the tensors on disk. Only this and blank.py use its private names."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION


@dataclass
class Conversion:
    """Tensors on disk that become `target`, and with some converters its siblings too."""

    target: str
    converter: Any  # None when the one source is only renamed
    sources: dict[str, str] = field(default_factory=dict)  # each name on disk, with the pattern that it matched

    @property
    def operations(self) -> list[Any]:
        return self.converter.operations if self.converter else []

    @property
    def steps(self) -> list[str]:
        return [type(operation).__name__ for operation in self.operations]

    @property
    def ordered_sources(self) -> list[str]:
        """In the order in which they are joined."""
        patterns = self.converter.source_patterns if self.converter else [""]
        return sorted(self.sources, key=lambda name: patterns.index(self.sources[name]))

    def run(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The parameters, by their names in memory."""
        if self.converter is None:
            return {self.target: read(next(iter(self.sources)))}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.target, name, pattern, read(name))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


def dtypes_in_memory(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """By parameter, for a model that was built in `dtype`. transformers loads some of them in float32."""
    precise = model._get_dtype_plan(dtype)
    return {
        parameter: next((precise[pattern] for pattern in precise if re.search(pattern, parameter)), tensor.dtype)
        for parameter, tensor in model.state_dict().items()
    }


def as_saved(model: Any) -> dict[str, Tensor]:
    """The tensors that `save_pretrained` would write, by their names on disk."""
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return revert_weight_conversion(model, state)


class Conversions:
    def __init__(self, model: Any, names: Iterable[str], prefix: str = "") -> None:
        """`names` are the tensors on disk. Those that lack the `prefix` are not the model's."""
        self._prefix = prefix
        transforms, self._state, self._model = get_model_conversion_mapping(model), model.state_dict(), model
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._by_pattern = {
            pattern: converter for converter in self._converters for pattern in converter.source_patterns
        }
        self.by_target: dict[str, Conversion] = {}
        self.unloaded: list[str] = []  # names that transformers has no use for
        for name in sorted(names, key=dot_natural_key):
            target, pattern = self._rename(name)
            if target in self._state:
                conversion = self.by_target.setdefault(target, Conversion(target, self._by_pattern.get(pattern)))
                if (pattern and conversion.converter) or not conversion.sources:  # a second spelling is left over
                    conversion.sources[name] = pattern
            else:
                self.unloaded.append(name)

    def twins(self, parameter: str) -> list[str]:
        """It and whatever is tied to it, the original first."""
        ties = self._model.all_tied_weights_keys
        original = ties.get(parameter, parameter)
        return [original, *(copy for copy, source in ties.items() if source == original)]

    def expert_leaves(self, block: str, target: str) -> list[str]:
        """What follows `block.N.` in the names of the matrices that transformers would stack into `target`."""
        for converter in self._converters:
            leaves = [
                pattern.rpartition("*.")[2].replace("\\", "").rstrip("$") for pattern in converter.source_patterns
            ]
            stacks = "MergeModulelist" in Conversion(target, converter).steps
            if stacks and all(self._rename(f"{block}.0.{leaf}")[0] == target for leaf in leaves):
                return [leaf.removesuffix(".weight") for leaf in leaves]
        return []

    def original_name(self, parameter: str) -> str:
        """What `save_pretrained` calls it, as far as that is a matter of names alone."""
        for renaming in self._reversed:
            parameter = renaming.rename_source_key(parameter)[0]
        return parameter

    @cached_property
    def _reversed(self) -> list[Any]:
        return [renaming.reverse_transform() for renaming in reversed(self._renamings)]

    def is_expected(self, name: str) -> bool:
        """Whether the model's class says that its checkpoints hold this tensor, which it does not load."""
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return any(re.search(pattern, spelling) for pattern in patterns for spelling in (name, self._rename(name)[0]))

    def is_optional(self, parameter: str) -> bool:
        """Whether the model's class says that its checkpoints may lack this."""
        return any(re.search(pattern, parameter) for pattern in self._model._keys_to_ignore_on_load_missing or ())

    def unstacks_when_quantized(self, module: str) -> bool:
        """Whether, for compressed-tensors, transformers swaps this module for a list of experts."""
        patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(self._model.get_submodule(module)).__name__)
        return patch is not None and "compressed-tensors" in patch["quantization_methods"]

    def _rename(self, name: str) -> tuple[str, str]:
        if not name.startswith(self._prefix):
            return "", ""
        name, prefix = name.removeprefix(self._prefix), self._model.base_model_prefix
        target, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self._state)
        if target not in self._state and name in self._state:
            target, pattern = rename_source_key(name, [], [], prefix, self._state)
        return target, pattern or ""
