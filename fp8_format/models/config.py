"""A config.json as plain data: its language model's part, and the few places where we mend what transformers reads."""

from collections.abc import Mapping
from typing import Any

Config = dict[str, Any]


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
    return config | {key: config["rope_scaling"] | lost for key in ("rope_scaling", "rope_parameters")}
