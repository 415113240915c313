"""From a raw config.json to the numbers that define the decoder."""

import math
from dataclasses import dataclass
from typing import Any

from ..errors import Fp8KitError
from .families import FAMILIES, TIED_WRAPPERS, WRAPPERS, Family

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": (),
}
_ROPE_OPTIONS = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
_ONLY_VALUES: dict[str, tuple[object, ...]] = {  # transformers honours these in any family's config
    "add_cross_attention": (False, None),
    "rope_interleaved": (False, None),
    "is_causal": (True,),
    "per_layer_config": (None, {}),
}
_MAX_COUNT = 4096  # layers or experts: a larger figure is a damaged file, and would take minutes to list


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    dtype: str | None  # as the config names it
    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    eps: float
    activation: str
    tied: bool
    biases: frozenset[str]
    qkv_interleaved: bool  # fused rows run q, k, v for one head, then for the next
    rope: dict[str, Any] | None  # as transformers' rope_parameters, with "dims" added
    # One entry per layer.
    mlp_widths: tuple[int, ...]
    experts: tuple[int, ...]  # 0 for a dense layer
    windows: tuple[int, ...]  # 0 for full attention
    attention_scales: tuple[float, ...]
    # Experts.
    top_k: int
    renormalise: bool
    # Granite's multipliers.
    embedding_multiplier: float
    residual_multiplier: float
    logits_multiplier: float


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own config, which a multimodal wrapper nests."""
    wrapper = str(config.get("model_type"))
    if wrapper == "mistral" and "layer_types" in config:  # as AutoConfig does, though not for a nested config
        return config | {"model_type": "ministral"}
    if wrapper not in WRAPPERS:
        return config
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        raise Fp8KitError(f"config.json: this {wrapper} model has no text_config")
    dtype = config.get("dtype") or config.get("torch_dtype")
    return {"model_type": WRAPPERS[wrapper]} | nested | ({"dtype": dtype} if dtype else {})


def shadowed_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """What transformers loses of rope_parameters when a rope_scaling is added beside them, as model cards advise."""
    scaling, parameters = raw.get("rope_scaling"), raw.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    lost = (key for key in ("rope_theta", "partial_rotary_factor") if key not in scaling and key not in raw)
    return {key: parameters[key] for key in lost if parameters.get(key)}


def with_whole_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """The same text config, spelled so that transformers loses nothing."""
    lost = shadowed_rope(raw)
    return raw | {key: raw["rope_scaling"] | lost for key in ("rope_scaling", "rope_parameters") if lost}


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses, by name, a family or a value that the decoder does not implement."""
    raw = with_whole_rope(text_config(config))
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *WRAPPERS])
        raise Fp8KitError(f"config.json: the architecture {model_type!r} is not supported; supported are {known}")
    family = FAMILIES[model_type]
    spelled = {key: key for key in family.defaults}
    spelled |= {key: next(filter(raw.__contains__, names), names[-1]) for key, names in family.spellings.items()}
    values = {key: raw.get(spelled[key], default) for key, default in family.defaults.items()}

    def count(key: str, fallback: int | None = None, most: int = 2**31 - 1) -> int:
        value = fallback if values.get(key) is None else values[key]
        if type(value) is not int or not 0 < value <= most:
            raise Fp8KitError(f"config.json: {spelled.get(key, key)} cannot be {value!r}")
        return value

    def number(key: str, fallback: float = 1.0) -> float:
        return _positive(spelled.get(key, key), values.get(key, fallback))

    hidden, heads, layers = (
        count("hidden_size"),
        count("num_attention_heads"),
        count("num_hidden_layers", most=_MAX_COUNT),
    )
    kv_heads = count("num_key_value_heads", 1 if values.get("multi_query") else heads)
    head_dim, context = count("head_dim", hidden // heads), count("max_position_embeddings")
    if heads % kv_heads:
        raise Fp8KitError(
            f"config.json: num_attention_heads={heads} cannot share num_key_value_heads={kv_heads} key-value heads"
        )
    if str(values["hidden_act"]) not in _ACTIVATIONS:
        raise Fp8KitError(f"config.json: {spelled['hidden_act']}={values['hidden_act']!r} is not implemented")
    for key, allowed in _ONLY_VALUES.items():
        if key in raw and raw[key] not in allowed:
            raise Fp8KitError(f"config.json: {key}={raw[key]!r} is not implemented")

    experts = [0] * layers
    if family.experts:
        step, dense = count("decoder_sparse_step", 1), values.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise Fp8KitError(f"config.json: mlp_only_layers must be a list, not {dense!r}")
        each = count("num_local_experts", most=_MAX_COUNT)
        experts = [each if (index + 1) % step == 0 and index not in dense else 0 for index in range(layers)]
    width = count("intermediate_size", 4 * hidden)
    scale = number("attention_multiplier", head_dim**-0.5 if values.get("scale_attn_weights", True) else 1.0)
    biases = set(family.biases)
    biases |= {"qkv", "out"} if values.get("attention_bias") else set()
    biases |= {"mlp"} if values.get("mlp_bias") else set()
    window = count("sliding_window") if values.get("sliding_window") and values.get("use_sliding_window", True) else 0
    tied_outside = config.get("tie_word_embeddings", config.get("model_type") in TIED_WRAPPERS)
    return Architecture(
        model_type=model_type,
        family=family,
        dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "") or None,
        vocab=count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        eps=number("rms_norm_eps"),
        activation=_ACTIVATIONS[values["hidden_act"]],
        tied=bool(values["tie_word_embeddings"] or tied_outside),
        biases=frozenset(biases),
        qkv_interleaved=not values.get("multi_query", True),
        rope=None if family.positions else _parse_rope(raw, values, head_dim, context),
        mlp_widths=tuple(count("moe_intermediate_size", width) if each else width for each in experts),
        experts=tuple(experts),
        windows=tuple(window * slides for slides in _sliding_layers(values, layers)),
        attention_scales=tuple(
            scale / (index + 1 if values.get("scale_attn_by_inverse_layer_idx") else 1) for index in range(layers)
        ),
        top_k=count("num_experts_per_tok", most=count("num_local_experts")) if family.experts else 0,
        renormalise=bool(values.get("norm_topk_prob", True)),
        embedding_multiplier=number("embedding_multiplier"),
        residual_multiplier=number("residual_multiplier"),
        logits_multiplier=1 / number("logits_scaling"),
    )


def _positive(key: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise Fp8KitError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def _sliding_layers(values: dict[str, Any], layers: int) -> list[bool]:
    kinds = values.get("layer_types")
    if kinds is None:
        first = values.get("max_window_layers") or 0
        if type(first) is not int:
            raise Fp8KitError(f"config.json: max_window_layers cannot be {first!r}")
        return [index >= first for index in range(layers)]
    if (
        not isinstance(kinds, list)
        or len(kinds) != layers
        or any(kind not in ("full_attention", "sliding_attention") for kind in kinds)
    ):
        raise Fp8KitError(f"config.json: layer_types must name full_attention or sliding_attention for {layers} layers")
    return [kind == "sliding_attention" for kind in kinds]


def _parse_rope(raw: dict[str, Any], values: dict[str, Any], head_dim: int, context: int) -> dict[str, Any]:
    where = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    given = raw.get(where) or {}
    if not isinstance(given, dict):
        raise Fp8KitError(f"config.json: {where} cannot be {given!r}")
    if nested := [key for key, value in given.items() if isinstance(value, dict)]:
        raise Fp8KitError(f"config.json: {where} by layer type ({', '.join(nested)}) is not implemented")
    original = "original_max_position_embeddings"
    rope = {"rope_theta": values["rope_theta"], original: context}
    rope |= {key: value for key, value in given.items() if value is not None or key == "truncate"}  # null is false
    rope[original] = values.get(original, raw.get(original) or rope[original])  # an outer one wins
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if original in values and kind in ("su", "yarn"):  # Phi-3's older names
        kind = "longrope"
    if kind not in _ROPE_NEEDS:
        known = ", ".join(_ROPE_NEEDS)
        raise Fp8KitError(f"config.json: RoPE scaling {kind!r} in {where} is not implemented; there are {known}")
    for key in ("rope_theta", original, *_ROPE_NEEDS[kind], *filter(rope.get, _ROPE_OPTIONS)):
        _positive(key, rope.get(key))
    share = _positive("partial_rotary_factor", rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1))
    dims = int(head_dim * share)
    if dims % 2 or share > 1 or (share < 1 and "partial_rotary_factor" not in values):
        size = "head_dim" if values["head_dim"] else "hidden_size / num_attention_heads"
        raise Fp8KitError(f"config.json: partial_rotary_factor {share} with {size} = {head_dim} is not implemented")
    for key in ("short_factor", "long_factor") if kind == "longrope" else ():
        if not isinstance(rope.get(key), list) or len(rope[key]) != dims // 2:
            raise Fp8KitError(f"config.json: LongRoPE's {key} must list {dims // 2} numbers")
        for value in rope[key]:
            _positive(key, value)
    _positive("factor", rope.setdefault("factor", context / rope[original]))
    return rope | {"rope_type": kind, "dims": dims}
