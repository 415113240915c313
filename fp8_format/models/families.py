"""Model families, as data: their on-disk names, and the config values that each one honours."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Experts:
    block: str  # the expert block's name on disk
    router: str
    up: tuple[str, str]  # gate, up
    down: str
    memory_block: str  # transformers' names for the block and the router
    memory_router: str = "gate"
    stacked: bool = False  # engines expect 16-bit experts in one tensor


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any]  # as in transformers. A key that is absent here has no effect there either
    spellings: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of those keys; the first one present wins
    root: str = "model."
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned, in place of RoPE
    layers: str = "layers"
    final_norm: str = "norm"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # one name when fused on disk
    out: str = "o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    biases: tuple[str, ...] = ()  # "qkv", "out", "mlp" or "norm", whatever the config says
    gated: bool = True
    qk_norm: bool = False
    transposed: bool = False  # Conv1D stores [in, out]
    experts: Experts | None = None


_COMMON = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_LLAMA = _COMMON | {"attention_bias": False, "mlp_bias": False}
_MISTRAL = _COMMON | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN = _COMMON | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN_DENSE = _QWEN | {"max_window_layers": 28, "layer_types": None}
_GRANITE = {
    "attention_bias": False,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_GPT2 = Family(
    {
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "hidden_act": "gelu_new",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "scale_attn_weights": True,
        "add_cross_attention": False,
    },
    spellings={
        "hidden_size": ("hidden_size", "n_embd"),
        "num_hidden_layers": ("num_hidden_layers", "n_layer"),
        "num_attention_heads": ("num_attention_heads", "n_head"),
        "max_position_embeddings": ("max_position_embeddings", "n_positions"),
        "intermediate_size": ("n_inner",),
        "hidden_act": ("activation_function",),
        "rms_norm_eps": ("layer_norm_epsilon",),
    },
    root="transformer.",
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    attention_norm="ln_1",
    attention="attn",
    qkv=("c_attn",),
    out="c_proj",
    mlp_norm="ln_2",
    up=("c_fc",),
    down="c_proj",
    biases=("qkv", "out", "mlp", "norm"),
    gated=False,
)

FAMILIES = {
    "llama": Family(_LLAMA),
    "mistral": Family(_MISTRAL | {"sliding_window": 4096}),
    "ministral": Family(_MISTRAL | {"sliding_window": 4096, "layer_types": None}),
    "qwen2": Family(_QWEN_DENSE, biases=("qkv",)),
    "qwen3": Family(_QWEN_DENSE | {"head_dim": 128, "attention_bias": False}, qk_norm=True),
    "phi3": Family(
        _COMMON
        | {
            "vocab_size": 32064,
            "hidden_size": 3072,
            "intermediate_size": 8192,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        qkv=("qkv_proj",),
        up=("gate_up_proj",),
    ),
    "granite": Family(_LLAMA | _GRANITE),
    "gpt2": replace(_GPT2, defaults=_GPT2.defaults | {"scale_attn_by_inverse_layer_idx": False}, transposed=True),
    "gpt_bigcode": replace(_GPT2, defaults=_GPT2.defaults | {"hidden_act": "gelu_pytorch_tanh", "multi_query": True}),
    "mixtral": Family(
        _MISTRAL | _EIGHT_EXPERTS | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None},
        spellings={"num_local_experts": ("num_experts", "num_local_experts")},
        experts=Experts("block_sparse_moe", "gate", ("w1", "w3"), "w2", "mlp"),
    ),
    "qwen3_moe": Family(
        _QWEN
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 24,
            "num_key_value_heads": 4,
            "attention_bias": False,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
            "decoder_sparse_step": 1,
            "mlp_only_layers": None,
        },
        spellings={"num_local_experts": ("num_local_experts", "num_experts")},
        qk_norm=True,
        experts=Experts("mlp", "gate", ("gate_proj", "up_proj"), "down_proj", "mlp"),
    ),
    "granitemoe": Family(
        _COMMON | _GRANITE | _EIGHT_EXPERTS,
        experts=Experts(
            "block_sparse_moe",
            "router.layer",
            ("gate_proj", "up_proj"),
            "down_proj",
            "block_sparse_moe",
            "router",
            stacked=True,
        ),
    ),
}

# Multimodal wrappers, with their text model's default family, and the modules that we leave alone.
WRAPPERS = {"llava": "llama", "mistral3": "mistral", "ultravox": "llama"}
TIED_WRAPPERS = ("mistral3",)  # unless the config says otherwise
TOWERS = ("vision_tower", "audio_tower", "multi_modal_projector")
