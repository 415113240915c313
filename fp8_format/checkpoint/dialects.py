"""Reads every dialect's quantization config into one form, and spells the two that we write."""

import fnmatch
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..errors import Fp8KitError, first_line
from ..files.source import Source
from ..files.text_files import read_json_object
from ..models.config import text_config
from ..numerics.scheme import BLOCK, Scheme

COMPRESSED_TENSORS, FP8_DIALECT, FBGEMM, MODELOPT = "compressed-tensors", "fp8", "fbgemm_fp8", "modelopt"
WRITABLE = (COMPRESSED_TENSORS, FP8_DIALECT)
CONFIG_KEYS = ("quantization_config", "compression_config")

# Tensor suffixes. Every scale is a multiplier, weight_scale_inv included.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale")
INPUT_SCALES = ("input_scale", "activation_scale")
KV_SCALES = {  # below the attention module
    "k": ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "attn.k_scale", "kv_scale"),
    "v": ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "attn.v_scale", "kv_scale"),
}
UNUSED_SCALES = ("q_scale", "q_proj.q_scale", "q_proj.output_scale", "prob_scale", "prob_output_scale")

_GROUP_WIDTHS = (16, 32, 64, 128)
_NO_MXFP8 = "MXFP8 is not supported: quantize the original model instead"


@dataclass(frozen=True)
class QuantConfig:
    dialect: str
    rules: list[tuple[Sequence[str], Scheme | None]]  # (targets, scheme), the most specific first
    ignore: Sequence[str]
    kv_cache: bool
    raw: dict[str, Any] = field(repr=False)
    where: str = "quantization_config"

    @property
    def default_scheme(self) -> Scheme:
        return next(scheme for _, scheme in reversed(self.rules) if scheme)

    def scheme_for(self, spellings: Sequence[str]) -> Scheme | None:
        """What the config says of the module with these names. None is 16 bits."""
        if self._ignored.match(spellings):
            return None
        return next((scheme for targets, scheme in self._targets if targets.match(spellings)), None)

    @cached_property
    def _ignored(self) -> "_Patterns":
        return _Patterns(self.ignore, self.dialect)

    @cached_property
    def _targets(self) -> list[tuple["_Patterns", Scheme | None]]:
        return [(_Patterns(targets, self.dialect), scheme) for targets, scheme in self.rules]


class _Patterns:
    """Both a list and the modules can number tens of thousands, so plain names are looked up."""

    def __init__(self, patterns: Sequence[str], dialect: str) -> None:
        self._names, self.dialect = set(patterns), dialect
        self._wild = [pattern for pattern in patterns if pattern.startswith("re:") or "*" in pattern or "\\" in pattern]

    def match(self, spellings: Sequence[str]) -> bool:
        """By whole components, never by substring: `mlp.gate` must not catch `mlp.gate_proj`."""
        if not self._names.isdisjoint(("Linear", "Conv1D")):
            return True
        for name in spellings:
            parts = name.split(".")
            runs = (".".join(parts[start:stop]) for start, stop in itertools.combinations(range(len(parts) + 1), 2))
            if not self._names.isdisjoint(runs) or any(self._matches(pattern, name) for pattern in self._wild):
                return True
        return False

    def _matches(self, pattern: str, name: str) -> bool:
        if pattern.startswith("re:"):
            return re.match(pattern[3:], name) is not None
        if self.dialect == MODELOPT:
            return fnmatch.fnmatchcase(name, pattern)
        try:  # transformers takes a bare entry as a regular expression
            return re.match(rf"(?:{pattern})(\.|$)", name) is not None
        except re.error:
            return fnmatch.fnmatchcase(name, pattern)


def find_quant_config(source: Source) -> tuple[str, Any] | None:
    """Where the quantization config is, and what it holds."""
    for prefix, config in (("", source.config), ("text_config.", text_config(source.config))):
        for key in CONFIG_KEYS:
            if config.get(key):
                return prefix + key, config[key]
    if path := source.find("hf_quant_config.json"):
        return path.name, read_json_object(path)
    return None


def read_quant_config(source: Source) -> QuantConfig | None:
    if not (found := find_quant_config(source)):
        return None
    where, raw = found
    try:
        config = _parse(raw, where)
        for pattern in (*config.ignore, *(target for targets, _ in config.rules for target in targets)):
            if pattern.startswith("re:"):
                re.compile(pattern[3:])
        if not any(scheme for _, scheme in config.rules):
            raise Fp8KitError("it quantizes no weights")
    except Fp8KitError as error:
        raise Fp8KitError(f"{source.name}: {where}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        lack = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise Fp8KitError(f"{source.name}: {where} is malformed: {lack}") from None
    return config


def _parse(raw: dict[str, Any], where: str) -> QuantConfig:
    method, inner = raw.get("quant_method"), raw.get("quantization") or raw
    if "mxfp8" in f"{method} {inner.get('quant_algo')} {raw.get('format')}".lower():
        raise Fp8KitError(_NO_MXFP8)
    if "quant_algo" in inner:  # ModelOpt also writes config_groups, so it is tested first
        method, scheme = MODELOPT, _modelopt_scheme(inner["quant_algo"])
    elif method in (COMPRESSED_TENSORS, "compressed_tensors"):
        if raw.get("transform_config") or (raw.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise Fp8KitError("transforms and sparse formats are not supported")
        rules = [(_strings(group["targets"]), _group_scheme(group)) for group in raw["config_groups"].values()]
        rules.sort(key=lambda rule: ("Linear" in rule[0], any(target.startswith("re:") for target in rule[0])))
        kv = raw.get("kv_cache_scheme")
        if kv:
            _require_fp8(kv, "the KV cache")
        return QuantConfig(COMPRESSED_TENSORS, [*rules], _strings(raw.get("ignore")), bool(kv), raw, where)
    elif method == FBGEMM:
        limit = raw.get("activation_scale_ub", 1200.0)
        if limit is not None and not limit > 0:
            raise Fp8KitError(f"activation_scale_ub cannot be {limit!r}")
        scheme = Scheme("channel", "dynamic", activation_limit=limit or math.inf)
    elif method == FP8_DIALECT:
        activations = raw.get("activation_scheme", "dynamic")
        if activations not in ("static", "dynamic"):
            raise Fp8KitError(f"activation_scheme must be static or dynamic, not {activations!r}")
        scheme = Scheme("tensor", activations)
        if raw.get("weight_block_size"):
            block = _block(raw["weight_block_size"])
            scheme = Scheme("block", activations, block, block[1] if activations == "dynamic" else 0)
    else:
        raise Fp8KitError(f"quant_method {method!r} is not an FP8 format that fp8kit reads")
    keys = ("ignored_layers", "modules_to_not_convert", "ignore", "exclude_modules")
    ignore = [name for key in keys for name in _strings(inner.get(key))]
    kv = inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
    return QuantConfig(method, [(["Linear"], scheme)], ignore, bool(kv), raw, where)


def _strings(value: Any) -> list[str]:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise Fp8KitError(f"expected a list of names, not {value!r}")
    return value or []


def _block(value: Any) -> tuple[int, int]:
    rows, columns = map(int, value.split("x") if isinstance(value, str) else value)
    if (rows, columns) == (1, 32):
        raise Fp8KitError(_NO_MXFP8)
    if rows < 1 or columns not in _GROUP_WIDTHS:
        raise Fp8KitError(f"blocks of {rows}x{columns} are not supported: the width must be one of {_GROUP_WIDTHS}")
    return rows, columns


def _modelopt_scheme(algorithm: str) -> Scheme:
    schemes = {
        "FP8": Scheme("tensor", "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("channel", "dynamic"),
        "FP8_PB_WO": Scheme("block", "none"),
    }
    if str(algorithm).upper() not in schemes:
        raise Fp8KitError(f"quant_algo {algorithm!r} is not supported; supported are {', '.join(schemes)}")
    return schemes[algorithm.upper()]


def _require_fp8(arguments: dict[str, Any], what: str) -> None:
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    if (kind, bits) != ("float", 8) or not arguments.get("symmetric", True):
        raise Fp8KitError(f"only symmetric FP8 is supported, and {what} would be {bits}-bit {kind}")


def _group_scheme(group: dict[str, Any]) -> Scheme | None:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:
        return None
    _require_fp8(weights, "the weights")
    strategy, block = weights.get("strategy") or "tensor", (BLOCK, BLOCK)
    if strategy in ("block", "group"):
        strategy, block = (
            "block",
            _block(weights["block_structure"] if strategy == "block" else (1, weights["group_size"])),
        )
    elif strategy not in ("tensor", "channel"):
        raise Fp8KitError(f"the weight strategy {strategy!r} is not supported")
    if not inputs:
        return Scheme(strategy, "none", block)
    _require_fp8(inputs, "the activations")
    width = inputs["group_size"] if inputs.get("strategy") == "group" else 0
    if width and (width not in _GROUP_WIDTHS or (strategy == "block" and width != block[1])):
        raise Fp8KitError(f"activation groups of {width} columns are not supported with these weights")
    return Scheme(strategy, "dynamic", block, width) if inputs.get("dynamic") else Scheme(strategy, "static", block)


def decoded_by_identity(module: str) -> bool:
    """vLLM reads latent attention's matrix off by multiplying an identity, which a static input scale rounds."""
    return module.endswith(".kv_b_proj")


def choose_dialect(scheme: Scheme, requested: str | None) -> str:
    """compressed-tensors, unless blocks are asked for and the fp8 dialect can express them."""
    if requested is None:
        return FP8_DIALECT if (scheme.weights, scheme.activations) == ("block", "dynamic") else COMPRESSED_TENSORS
    if requested not in WRITABLE:
        raise Fp8KitError(f"unknown format {requested!r}: choose {' or '.join(WRITABLE)}")
    if requested == FP8_DIALECT and scheme.activations == "none":
        raise Fp8KitError("the fp8 format has no weight-only form: use --format compressed-tensors")
    if requested == FP8_DIALECT and scheme.weights == "channel":
        raise Fp8KitError(
            "the fp8 format has no per-channel form: use --format compressed-tensors, or the static or block recipe"
        )
    return requested


def spell_config(
    dialect: str, scheme: Scheme, ignore: list[str], kv_cache: bool, spared: Sequence[str] = ()
) -> dict[str, Any]:
    """The quantization_config that we write. The `spared` modules' activations are not quantized."""
    if dialect == FP8_DIALECT:
        config = {"quant_method": dialect, "activation_scheme": scheme.activations}
        block = {"weight_block_size": list(scheme.block)} if scheme.weights == "block" else {}
        kv = {"kv_cache_scheme": "static"} if kv_cache else {}
        return {**config, **block, **kv, "ignored_layers": ignore, "modules_to_not_convert": ignore}

    def arguments(strategy: str, dynamic: bool = False, **more: object) -> dict[str, object]:
        return {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic, "strategy": strategy} | more

    weights = arguments(scheme.weights)
    if scheme.weights == "block":
        weights["block_structure"] = list(scheme.block)
    inputs = {"none": None, "static": arguments("tensor"), "dynamic": arguments("token", True)}[scheme.activations]
    if scheme.activation_group:
        inputs = arguments("group", True, group_size=scheme.activation_group)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    if spared and inputs:  # engines match a name before a class; in the other order, transformers warns of no match
        groups = {"group_1": {"targets": [*spared], "weights": weights, "input_activations": None}} | groups
    return {
        "quant_method": dialect,
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "kv_cache_scheme": arguments("tensor") if kv_cache else None,
        "ignore": ignore,
    }
