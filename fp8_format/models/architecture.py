"""From a raw config.json to the numbers that define the decoder."""

from dataclasses import dataclass
from typing import Any

from ..errors import Fp8KitError, NotNative
from .families import FAMILIES, TIED_WRAPPERS, WRAPPERS, Family
from .rope import Rope, parse_rope, stretched_context, switch_length, with_whole_rope
from .values import Values

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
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
    rope: Rope | None  # only rope.py looks inside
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

    @property
    def longest_context(self) -> int:
        """The most that a user may ask for, which can be more than the config's own `context`."""
        return max(self.context, stretched_context(self.rope))

    @property
    def short_context(self) -> int | None:
        """A sequence longer than this has other cached keys, from its first token on. None if length never matters."""
        return switch_length(self.rope)


def as_auto_config(config: dict[str, Any]) -> dict[str, Any]:
    """The one type that transformers' AutoConfig changes, though not in a nested config."""
    alternating = config.get("model_type") == "mistral" and "layer_types" in config
    return config | {"model_type": "ministral"} if alternating else config


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's own config, which a multimodal wrapper nests."""
    wrapper = str(config.get("model_type"))
    if wrapper not in WRAPPERS:
        return as_auto_config(config)
    nested = config.get("text_config")
    if not isinstance(nested, dict):
        raise Fp8KitError(f"config.json: this {wrapper} model has no text_config")
    dtype = config.get("dtype") or config.get("torch_dtype")
    return {"model_type": WRAPPERS[wrapper]} | nested | ({"dtype": dtype} if dtype else {})


def parse_architecture(config: dict[str, Any]) -> Architecture:
    """Refuses, by name, a family or a value that the decoder does not implement."""
    raw = with_whole_rope(text_config(config))
    model_type = str(raw.get("model_type"))
    family = _family(model_type)
    values = Values(raw, family)
    hidden = values.count("hidden_size")
    heads = values.count("num_attention_heads")
    layers = values.count("num_hidden_layers", most=_MAX_COUNT)
    kv_heads = _kv_heads(values, heads)
    head_dim = values.count("head_dim", hidden // heads)
    context = values.count("max_position_embeddings")
    activation = _activation(values)
    _refuse_other_values(raw)
    experts = _experts(values, layers) if family.experts else (0,) * layers
    tied_outside = config.get("tie_word_embeddings", config.get("model_type") in TIED_WRAPPERS)
    return Architecture(
        model_type=model_type,
        family=family,
        dtype=str(raw.get("dtype") or raw.get("torch_dtype") or "") or None,
        vocab=values.count("vocab_size"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        eps=values.number("rms_norm_eps"),
        activation=activation,
        tied=bool(values["tie_word_embeddings"] or tied_outside),
        biases=_biases(values, family),
        qkv_interleaved=not values.get("multi_query", True),
        rope=None if family.positions else parse_rope(raw, values, head_dim, context),
        mlp_widths=_mlp_widths(values, hidden, experts),
        experts=experts,
        windows=_windows(values, layers),
        attention_scales=_attention_scales(values, head_dim, layers),
        top_k=values.count("num_experts_per_tok", most=values.count("num_local_experts")) if family.experts else 0,
        renormalise=bool(values.get("norm_topk_prob", True)),
        embedding_multiplier=values.number("embedding_multiplier"),
        residual_multiplier=values.number("residual_multiplier"),
        logits_multiplier=1 / values.number("logits_scaling"),
    )


def unused_windows(config: dict[str, Any]) -> list[str]:
    """Keys that the family lacks. transformers' forward pass ignores them, but its cache for `generate` does not."""
    raw, architecture = text_config(config), parse_architecture(config)
    lacking = [key for key in ("sliding_window", "attention_chunk_size") if key not in architecture.family.defaults]
    return [key for key in lacking if isinstance(raw.get(key), int) and 0 < raw[key] < architecture.context]


def _family(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise NotNative(f"config.json: the architecture {model_type!r} has no native decoder")
    return FAMILIES[model_type]


def _kv_heads(values: Values, heads: int) -> int:
    kv_heads = values.count("num_key_value_heads", 1 if values.get("multi_query") else heads)
    if heads % kv_heads:
        raise Fp8KitError(
            f"config.json: num_attention_heads={heads} cannot share num_key_value_heads={kv_heads} key-value heads"
        )
    return kv_heads


def _activation(values: Values) -> str:
    name = values["hidden_act"]
    if str(name) not in _ACTIVATIONS:
        raise NotNative(f"config.json: {values.spelled('hidden_act')}={name!r} is not implemented")
    return _ACTIVATIONS[name]


def _refuse_other_values(raw: dict[str, Any]) -> None:
    for key, allowed in _ONLY_VALUES.items():
        if key in raw and raw[key] not in allowed:
            raise NotNative(f"config.json: {key}={raw[key]!r} is not implemented")


def _biases(values: Values, family: Family) -> frozenset[str]:
    attention = ("qkv", "out") if values.get("attention_bias") else ()
    mlp = ("mlp",) if values.get("mlp_bias") else ()
    return frozenset((*family.biases, *attention, *mlp))


def _experts(values: Values, layers: int) -> tuple[int, ...]:
    step, dense = values.count("decoder_sparse_step", 1), values.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise Fp8KitError(f"config.json: mlp_only_layers must be a list, not {dense!r}")
    count = values.count("num_local_experts", most=_MAX_COUNT)
    return tuple(count if (index + 1) % step == 0 and index not in dense else 0 for index in range(layers))


def _mlp_widths(values: Values, hidden: int, experts: tuple[int, ...]) -> tuple[int, ...]:
    dense = values.count("intermediate_size", 4 * hidden)
    return tuple(values.count("moe_intermediate_size", dense) if count else dense for count in experts)


def _attention_scales(values: Values, head_dim: int, layers: int) -> tuple[float, ...]:
    scale = values.number("attention_multiplier", head_dim**-0.5 if values.get("scale_attn_weights", True) else 1.0)
    if values.get("scale_attn_by_inverse_layer_idx"):
        return tuple(scale / (index + 1) for index in range(layers))
    return (scale,) * layers


def _windows(values: Values, layers: int) -> tuple[int, ...]:
    enabled = values.get("sliding_window") and values.get("use_sliding_window", True)
    window = values.count("sliding_window") if enabled else 0
    return tuple(window if slides else 0 for slides in _sliding_layers(values, layers))


def _sliding_layers(values: Values, layers: int) -> list[bool]:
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
