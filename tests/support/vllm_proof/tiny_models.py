"""The random models that vLLM is tried on: the census's, as wide as blocks need, and saved as released ones are."""

import re
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import census

MOST_WANTED = [
    "qwen3_5", "qwen3_5_moe", "gemma4", "qwen3_vl", "nemotron_h", "minimax_m2", "qwen3_next", "glm4_moe",
    "glm4_moe_lite", "deepseek_v3", "gpt_oss", "ministral3", "gemma3", "llama4", "llama",
]  # fmt: skip
OTHERS = [
    "deepseek_v2", "gemma2", "gemma3_text", "gemma4_text", "glm", "glm4", "gpt2", "gpt_bigcode", "granite",
    "granitemoe", "granitemoehybrid", "llama4_text", "llava", "ministral", "mistral", "mistral3", "mixtral", "olmo",
    "olmo2", "olmo3", "olmoe", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_vl_moe",
]  # fmt: skip

_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
# Keys that released configs have and vLLM needs, but that transformers' defaults lack.
_AS_RELEASED = {
    "deepseek_v2": {"n_group": 1, "topk_group": 1},
    "deepseek_v3": _ROUTER,
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": _ROUTER | {"first_k_dense_replace": 1},
    "granitemoehybrid": {"mamba_d_state": 128},
    "llama": {"head_dim": 128},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 128},
    "nemotron_h": {"ssm_state_size": 128, "moe_latent_size": 128},
    "qwen3_moe": {"head_dim": 128},
    "qwen3_vl_moe": {"norm_topk_prob": True, "moe_intermediate_size": 512},  # a square stack would be ambiguous
}
# TYPE+TAG: features of released models, and widths that blocks of 128 do not divide.
VARIANTS = {
    "deepseek_v3+no-q-lora": {"q_lora_rank": None},  # Moonlight
    "gemma4+k=v": {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0},  # 31B
    "glm4_moe+air": {"intermediate_size": 192, "attention_bias": True},  # 10,944 wide
    "gpt_bigcode+128": {"n_head": 2},  # StarCoder's heads
    "llama+odd-blocks": {"intermediate_size": 384},  # whole blocks on one rank, but not on two
    "llama+ragged": {"hidden_size": 192, "head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1},  # SmolLM2
    "llama+tied": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "nemotron_h+nano": {"moe_intermediate_size": 192, "moe_latent_size": None},  # 1,856 wide
    "nemotron_h+odd-state": {"ssm_state_size": 16},
    "qwen3_moe+odd-blocks": {"moe_intermediate_size": 384},
    "qwen3_moe+ragged": {"moe_intermediate_size": 192},
}
KINDS = [*MOST_WANTED, *OTHERS, *VARIANTS]

_SIZES = {key: {128: 256, 64: 256, 48: 256, 32: 128}.get(size, size) for key, size in census.SIZES.items()}
_SIZES |= census._sizes({
    128: "head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    64: "qk_rope_head_dim mamba_head_dim mamba_d_head rotary_dim sliding_window attention_chunk_size",
    4: "num_experts num_local_experts n_routed_experts",
})  # fmt: skip
_SPECIAL = {"gemma4_text": census.SPECIAL["gemma4_text"] | {"global_head_dim": 256}}
_BARE_TOWER = re.compile(r"^vision_tower\.(?=embeddings|encoder|head|post_layernorm|pre_layrnorm)")


def _as_released(model_type, name, tensor):
    if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
        tensor = tensor / 8  # its attention is not scaled, so random queries would make bfloat16 chaotic
    if model_type == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.transpose(1, 2)
    return _BARE_TOWER.sub("vision_tower.vision_model.", name), tensor.contiguous().clone()


def save_wrapped_model(folder, wrapper, model_type):
    """For a language model that transformers builds only inside another type's wrapper."""
    shrunk = census.shrunk_config

    def wrapped(_):
        config = shrunk(wrapper)
        config.text_config = shrunk(model_type)
        config.tie_word_embeddings = config.text_config.tie_word_embeddings
        return config

    with mock.patch.object(census, "shrunk_config", wrapped):
        return save_model(folder, wrapper)


def save_model(folder, kind):
    model_type = kind.partition("+")[0]
    overrides = _AS_RELEASED.get(model_type, {}) | VARIANTS.get(kind, {})
    with (
        mock.patch.dict(census.SIZES, _SIZES),
        mock.patch.dict(census.SPECIAL, _SPECIAL),
        mock.patch.object(census, "MAX_PARAMETERS", 10**8),
    ):
        census.save_census_model(folder, model_type, torch.bfloat16, **overrides)
    path = folder / "model.safetensors"
    tensors = dict(_as_released(model_type, name, tensor) for name, tensor in load_file(path).items())
    save_file(tensors, path, {"format": "pt"})
    return folder
