"""From a raw config.json to the numbers that define the decoder."""

import math
from dataclasses import dataclass
from typing import Any

from .errors import Fp8KitError
from .families import ALIASES, FAMILIES, WRAPPERS, Family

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
    if wrapper not in WRAPPERS:
        return config
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        raise Fp8KitError(f"config.json: this {wrapper} model has no text_config")
    return (
        {key: config[key] for key in ("dtype", "torch_dtype") if key in config}
        | {"model_type": WRAPPERS[wrapper]}
        | nested
    )


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses, by name, a family or a value that the decoder does not implement."""
    raw = text_config(config)
    model_type = str(raw.get("model_type"))
    if model_type not in FAMILIES:
        known = ", ".join([*FAMILIES, *WRAPPERS])
        raise Fp8KitError(f"config.json: the architecture {model_type!r} is not supported; supported are {known}")
    family = FAMILIES[model_type]
    values = {key: raw.get(key, raw.get(ALIASES.get(key, key), default)) for key, default in family.defaults.items()}

    def count(key: str, fallback: int | None = None, most: float = math.inf) -> int:
        value = fallback if values.get(key) is None else values[key]
        if type(value) is not int or not 0 < value <= most:
            raise Fp8KitError(f"config.json: {key} cannot be {value!r}")
        return value

    def number(key: str, fallback: float = 1.0) -> float:
        return _positive(key, values.get(key, fallback))

    hidden, heads, layers = (
        count("hidden_size"),
        count("num_attention_heads"),
        count("num_hidden_layers", most=_MAX_COUNT),
    )
    kv_heads = count("num_key_value_heads", 1 if values.get("multi_query") else heads)
    head_dim, context = count("head_dim", hidden // heads), count("max_position_embeddings")
    if heads % kv_heads:
        raise Fp8KitError(f"config.json: {heads} attention heads cannot share {kv_heads} key-value heads")
    if str(values["hidden_act"]) not in _ACTIVATIONS:
        raise Fp8KitError(f"config.json: the activation {values['hidden_act']!r} is not implemented")
    for key, wanted in (("add_cross_attention", False), ("rope_interleaved", False), ("is_causal", True)):
        if raw.get(key) not in (None, wanted):
            raise Fp8KitError(f"config.json: {key}={raw[key]!r} is not implemented")

    experts = [0] * layers
    if family.experts:
        step, dense = count("decoder_sparse_step", 1), values.get("mlp_only_layers") or []
        each = count("num_local_experts", most=_MAX_COUNT)
        experts = [each if (index + 1) % step == 0 and index not in dense else 0 for index in range(layers)]
    width = count("intermediate_size", 4 * hidden)
    scale = number("attention_multiplier", head_dim**-0.5 if values.get("scale_attn_weights", True) else 1.0)
    biases = set(family.biases)
    biases |= {"qkv", "out"} if values.get("attention_bias") else set()
    biases |= {"mlp"} if values.get("mlp_bias") else set()
    window = count("sliding_window") if values.get("sliding_window") and values.get("use_sliding_window", True) else 0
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
        tied=bool(values["tie_word_embeddings"] or config.get("tie_word_embeddings")),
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
        return [index >= (values.get("max_window_layers") or 0) for index in range(layers)]
    if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise Fp8KitError(f"config.json: layer_types must name full_attention or sliding_attention for {layers} layers")
    return [kind == "sliding_attention" for kind in kinds]


def _parse_rope(raw: dict[str, Any], values: dict[str, Any], head_dim: int, context: int) -> dict[str, Any]:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise Fp8KitError(f"config.json: the RoPE parameters cannot be {given!r}")
    rope = {"rope_theta": values["rope_theta"], "original_max_position_embeddings": context}
    rope |= {key: value for key, value in given.items() if value is not None}
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if "original_max_position_embeddings" in values:  # Phi-3 keeps it outside, and has older names for LongRoPE
        rope["original_max_position_embeddings"] = values["original_max_position_embeddings"]
        kind = "longrope" if kind in ("su", "yarn") else kind
    if kind not in _ROPE_NEEDS:
        raise Fp8KitError(f"config.json: RoPE scaling {kind!r} is not implemented; there are {', '.join(_ROPE_NEEDS)}")
    for key in ("rope_theta", "original_max_position_embeddings", *_ROPE_NEEDS[kind]):
        _positive(key, rope.get(key))
    share = _positive("partial_rotary_factor", rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1))
    dims = int(head_dim * share)
    if dims % 2 or share > 1 or (share < 1 and "partial_rotary_factor" not in values):
        raise Fp8KitError(f"config.json: partial_rotary_factor {share} on heads of {head_dim} is not implemented here")
    for key in ("short_factor", "long_factor") if kind == "longrope" else ():
        if not isinstance(rope.get(key), list) or len(rope[key]) != dims // 2:
            raise Fp8KitError(f"config.json: LongRoPE's {key} must list {dims // 2} numbers")
    rope.setdefault("factor", context / rope["original_max_position_embeddings"])
    return rope | {"rope_type": kind, "dims": dims}
