"""A LoRA adapter as peft saves it. Whatever fp8kit would not apply is refused by name."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fp8_format.errors import Fp8KitError, some
from fp8_format.files.source import ADAPTER, Source
from fp8_format.files.storage import FLOATS, Entry

ELSEWHERE = "merge it with peft's merge_and_unload(), and quantize the result"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_APPLIED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "trainable_token_indices"}
_APPLIED |= {"target_parameters"}
# The tensors and the base model show what these say.
_SHOWN = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"}
_SHOWN |= {"fan_in_fan_out", "task_type", "ensure_weight_tying", "modules_to_tie", "target_modules_to_tie"}
_INERT = {"base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"}
_INERT |= {"lora_dropout", "eva_config", "megatron_core", "qalora_group_size"}
# Values of init_lora_weights. The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = ("true", "gaussian", "eva", "orthogonal", "mica", "nora")
_ROLES = {  # a tensor's ending: the parameter that it changes, and how
    "lora_A.weight": ("weight", "A"),
    "lora_B.weight": ("weight", "B"),
    "lora_embedding_A": ("weight", "embedding_A"),
    "lora_embedding_B": ("weight", "embedding_B"),
    "token_adapter.trainable_tokens_delta": ("weight", "tokens"),
}
_WRAPPED = re.compile(r"(\.token_adapter)?\.base_layer(?=\.\w+$)")
_COPY = re.compile(r"\.(original_module|modules_to_save)(\.default)?(?=\.\w+$)")


@dataclass(frozen=True)
class Lora:
    source: Source  # whose config is the adapter's

    def __post_init__(self) -> None:
        config = self.source.config
        if (kind := config.get("peft_type")) != "LORA":
            remedy = (
                "it adds virtual tokens, which no weights can hold" if config.get("num_virtual_tokens") else ELSEWHERE
            )
            raise self.refusal(f"is an adapter of the kind {kind}, and fp8kit merges only LoRA", remedy)
        for key, value in config.items():
            plain = key == "init_lora_weights" and str(value).lower() in _PLAIN_STARTS
            if value and not plain and key not in _APPLIED | _SHOWN | _INERT:
                shown = f"{key}={value}" if isinstance(value, str) else key
                if key == "use_dora":
                    shown += " (DoRA)"
                raise self.refusal(f"sets {shown}, which fp8kit does not apply")

    def refusal(self, cause: str, remedy: str = ELSEWHERE) -> Fp8KitError:
        return Fp8KitError(f"{self.source.name} {cause}: {remedy}")

    @cached_property
    def tensors(self) -> dict[str, Entry]:
        chosen = next((name for name in _WEIGHTS if name in self.source.names), None)
        tensors = self.source.read_weights(chosen) if chosen else {}
        if not tensors:
            raise self.refusal(f"has no tensors in {' or '.join(_WEIGHTS)}", "save the adapter again")
        if odd := [name for name, entry in tensors.items() if entry.dtype not in FLOATS or not entry.size]:
            raise self.refusal(f"holds tensors that are empty or not floats ({some(odd)})", "save the adapter again")
        return tensors

    @cached_property
    def changes(self) -> dict[str, dict[str, Entry]]:
        """By parameter, as transformers names it, then by role. The role `whole` replaces the parameter."""
        changes: dict[str, dict[str, Entry]] = defaultdict(dict)
        for name, entry in self.tensors.items():
            if _COPY.search(name) and _COPY.sub("", name) in self.tensors:  # beside the one that peft loads
                continue
            name = name.removeprefix("base_model.model.")
            end = next((end for end in _ROLES if name.endswith(f".{end}")), None)
            parameter = name.removesuffix(end) + _ROLES[end][0] if end else _WRAPPED.sub("", name)
            changes[parameter][_ROLES[end][1] if end else "whole"] = entry
        return dict(changes)

    @property
    def target_parameters(self) -> tuple[str, ...]:
        return self._names("target_parameters")

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters)

    def has_own_copy(self, module: str) -> bool:
        return module.endswith(self._saved_modules) and not self.source.config.get("ensure_weight_tying")

    def check_complete(self, parameters: Collection[str]) -> None:
        """What the config says was trained must have been saved, if the base's `parameters` have it."""

        def holds(names: Collection[str], module: str) -> bool:
            return any(f"{module}." in name for name in names)

        lost = [name for name in self._saved_modules if holds(parameters, name) and not holds(self.changes, name)]
        if self.source.config.get("trainable_token_indices") and not holds(self.tensors, "token_adapter"):
            lost.append("trainable_token_indices")
        if lost:
            raise self.refusal(f"lacks the tensors for {some(lost)}, which {ADAPTER} names", "save the adapter again")

    @property
    def _saved_modules(self) -> tuple[str, ...]:
        return self._names("modules_to_save")

    def _names(self, key: str) -> tuple[str, ...]:
        names = self.source.config.get(key) or []
        return tuple(map(str, names if isinstance(names, list) else [names]))

    def scale(self, module: str, rank: int) -> float:
        stated, alpha = self._setting(module, "rank_pattern", "r"), self._setting(module, "alpha_pattern", "lora_alpha")
        if stated != rank:
            raise self.refusal(f"has rank {rank} in {module}, but {ADAPTER} says {stated}", "save the adapter again")
        return alpha / (math.sqrt(rank) if self.source.config.get("use_rslora") else rank)

    def token_indices(self, module: str) -> tuple[int, ...]:
        """Empty if the config gives none for it."""
        found = self.source.config.get("trainable_token_indices")
        if isinstance(found, dict):
            found = next((indices for key, indices in found.items() if module.endswith(key)), None)
        return tuple(found) if isinstance(found, list) and all(isinstance(index, int) for index in found) else ()

    def _setting(self, module: str, patterns: str, default: str) -> float:
        config: dict[str, Any] = self.source.config
        try:
            matches = (v for key, v in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
            if math.isfinite(value := next(matches, config.get(default, 8))):
                return value
        except (AttributeError, TypeError, re.error):
            pass
        raise self.refusal(f"has an unreadable {default} or {patterns}", f"mend {ADAPTER}")
