"""A config.json as plain data: its language model's part, and the few places where we mend what transformers reads."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ..errors import Fp8KitError

Config = dict[str, Any]

# Wrappers that need remote code, though their language model does not: its default type, and its tensors' prefix.
OVERLAID = {"ultravox": ("llama", "language_model.")}

_MOST = {  # by key. A larger figure is a damaged file, whose model would take minutes or gigabytes to build
    r"(\w+_)?layers|n_layer": 1024,
    r"(\w+_)?experts": 16384,
    r"(\w+_)?heads|n_head": 4096,
    r"hidden_size|n_embd|(\w+_)?intermediate_size|n_inner|head_dim": 1 << 20,
    r"vocab_size": 1 << 24,
}
_POSITIVE = r"rms_norm_eps|layer_norm_epsilon|rope_theta|factor|(low|high)_freq_factor|logits_scaling"


def model_config(config: Mapping[str, Any]) -> Config:
    """What transformers builds the model from, spelled so that it loses nothing."""
    if (overlaid := OVERLAID.get(str(config.get("model_type")))) is not None:
        if not isinstance(config.get("text_config"), dict):
            raise Fp8KitError(f"config.json: this {config['model_type']} model has no text_config")
        config = {"model_type": overlaid[0]} | text_config(config)
    mended = _mended(as_auto_config(config))
    if isinstance(mended.get("text_config"), dict):
        mended["text_config"] = _mended(mended["text_config"])
    return mended


def tensor_prefix(config: Mapping[str, Any]) -> str:
    """What the files put before every tensor of `model_config`'s model."""
    return OVERLAID.get(str(config.get("model_type")), ("", ""))[1]


def _mended(config: Config) -> Config:
    _refuse_absurd_values(config)
    config = with_whole_rope(config)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if config.get("model_type") == "ministral" and not config.get("head_dim") and isinstance(hidden, int):
        # Mistral's class derives it, and the one that AutoConfig puts in its place does not.
        return config | {"head_dim": hidden // heads if isinstance(heads, int) and heads else None}
    return config


def _refuse_absurd_values(config: Config) -> None:
    for key, value in config.items():
        if key.startswith("rope_") and isinstance(value, dict):
            _refuse_absurd_values(value)
        elif _is_absurd(key, value):
            raise Fp8KitError(f"config.json: {key} cannot be {value!r}")


def _is_absurd(key: str, value: Any) -> bool:
    if not isinstance(value, int | float):
        return isinstance(value, str) and re.fullmatch(f"{_POSITIVE}|beta_fast|beta_slow", key) is not None
    if re.fullmatch(_POSITIVE, key):
        return not 0 < value < math.inf
    return any(re.fullmatch(keys, key) and value > most for keys, most in _MOST.items())


def suspect_values(config: Mapping[str, Any]) -> list[str]:
    """What may be why transformers fails on a config. Some models have such values, so they prove nothing."""
    text = text_config(config)
    sizes = {key: value for key, value in text.items() if any(re.fullmatch(keys, key) for keys in _MOST)}
    suspects = [f"{key}={value!r}" for key, value in sizes.items() if isinstance(value, int) and value < 1]
    heads, kv_heads = text.get("num_attention_heads"), text.get("num_key_value_heads")
    if isinstance(heads, int) and isinstance(kv_heads, int) and kv_heads > 0 and heads % kv_heads:
        suspects.append(f"num_attention_heads={heads} for num_key_value_heads={kv_heads} key-value heads")
    chosen, experts = text.get("num_experts_per_tok"), text.get("num_local_experts") or text.get("num_experts")
    if isinstance(chosen, int) and isinstance(experts, int) and chosen > experts:
        suspects.append(f"num_experts_per_tok={chosen} of {experts} experts")
    return suspects


def text_config(config: Mapping[str, Any]) -> Config:
    """The language model's own config, which a multimodal wrapper nests."""
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        return as_auto_config(config)
    dtype = config.get("dtype") or config.get("torch_dtype")
    return nested | ({"dtype": dtype} if dtype else {})


def as_auto_config(config: Mapping[str, Any]) -> Config:
    """The one type that transformers' AutoConfig changes, though not in a nested config."""
    if config.get("model_type") == "mistral" and "layer_types" in config:
        return {**config, "model_type": "ministral"}
    return {**config}


def shadowed_rope(config: Mapping[str, Any]) -> Config:
    """What transformers loses of rope_parameters when a rope_scaling is added beside them, as model cards advise."""
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    lost = (key for key in ("rope_theta", "partial_rotary_factor") if key not in scaling and key not in config)
    return {key: parameters[key] for key in lost if parameters.get(key)}


def with_whole_rope(config: Config) -> Config:
    """The same text config, spelled so that transformers loses nothing."""
    lost = shadowed_rope(config)
    if not lost:
        return config
    return config | dict.fromkeys(("rope_scaling", "rope_parameters"), config["rope_scaling"] | lost)
