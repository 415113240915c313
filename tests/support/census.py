"""A tiny random model of any type that the installed transformers has, made by shrinking its default config."""

import copy
import dataclasses
from pathlib import Path

import torch
import transformers
from models import BOS, EOS, TOKENS, config_of, save_tokenizer
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto


def _installed(names):
    return [name for name in names.split() if name in CONFIG_MAPPING]


def _sizes(table):
    return {key: size for size, keys in table.items() for key in keys.split()}


CAUSAL = list(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = _installed(
    "qwen3_vl qwen3_vl_moe qwen2_5_vl idefics3 smolvlm internvl paligemma llava_next glm4v qwen2_audio voxtral "
    "granite_speech kimi_k25 aya_vision"
)
WRAPPERS = [name for name in WRAPPERS if name not in CAUSAL]
MOST_WANTED = _installed(
    "qwen3_5 qwen3_5_moe gemma4 glm_moe_dsa deepseek_v4 deepseek_v3 deepseek_v32 qwen3_vl nemotron_h minimax_m2 "
    "qwen3_next glm4_moe ministral3 gemma3 llama4"
)
MAX_PARAMETERS = 20_000_000

# Each replaces a value that is set. Unset ones are derived by the config, or switch a feature off.
SIZES = _sizes({
    512: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    128: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size mlp_dim mamba_d_ssm",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size lru_width "
    "attention_hidden_size vision_output_dim projector_input_dim projector_output_dim output_proj_dims",
    48: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    32: "q_lora_rank kv_lora_rank o_lora_rank index_head_dim global_head_dim moe_latent_size",
    16: "head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim "
    "index_topk state_size ssm_state_size mamba_d_state mamba_head_dim mamba_d_head hidden_size_per_layer_input "
    "laurel_rank time_step_rank mamba_dt_rank",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window sliding_window_size window_size "
    "attention_chunk_size attention_window_size mamba_n_heads mamba_num_heads chunk_size mamba_chunk_size rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "linear_num_value_heads index_n_heads",
    2: "num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok top_k_experts moe_topk moe_k "
    "n_group n_groups o_groups attn_layer_period",
    1: "topk_group first_k_dense_replace num_dense_layers attn_layer_offset",
})  # fmt: skip
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
NEEDED = ["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
SHARED_KV = {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
GEMMA4 = SHARED_KV | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
SPECIAL = {
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 128, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2},
    "granitemoehybrid": {"layer_types": [LINEAR, FULL]},
    "lfm2": {"layer_types": ["conv", FULL], "full_attn_idxs": None, "block_auto_adjust_ff_dim": False},
    "llama4_text": {"moe_layers": [1], "interleave_moe_layer_step": 2, "floor_scale": 8},
    "mamba2": {"num_heads": 8},
}


class Unbuildable(Exception):
    """A tiny model of this type cannot be made, or does not run on text."""


def _kept_layers(lists):
    """The first layer of each kind, and at least two."""
    kinds = [repr(kind) for kind in zip(*lists, strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    return kept if len(kept) > 1 else [0, 0]


def _shrunk(default, text, overrides):
    """The arguments that build a small version of the config `default`. `text` is the text model's config."""
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    small = {}
    depth = next((values[key] for key in DEPTHS if values.get(key)), None)
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kept = _kept_layers(value for value in lists.values() if list(value) != list(range(depth)))
    for key, value in values.items():
        if value is None and key in ("vision_config", "audio_config") and key in default.sub_configs:
            tower = f"{default.model_type}_{key.removesuffix('_config')}"
            value = CONFIG_MAPPING[tower]() if tower in CONFIG_MAPPING else None
        if isinstance(value, PreTrainedConfig):
            small[key] = type(value)(**_shrunk(value, text, overrides))
        elif key in SIZES and type(value) is int and value > 0:
            if declared[key] is not None or key != "head_dim":
                small[key] = SIZES[key] if key.endswith("size") else min(value, SIZES[key])
        elif key in NEEDED and not value:
            small[key] = SIZES[key]
        elif key in DEPTHS and type(value) is int:
            small[key] = len(kept)
        elif key in lists:
            small[key] = [SIZES.get(key, value[layer]) for layer in kept]
        elif key.endswith(("token_id", "token_index")) and value is not None:
            small[key] = {"bos_token_id": BOS, "eos_token_id": EOS}.get(key, 300 + list(values).index(key))
    if "kv_lora_rank" in small and "num_key_value_heads" in small:
        small["num_key_value_heads"] = 4
    small |= copy.deepcopy(SPECIAL.get(default.model_type, {}))
    return small | overrides if default is text else small


def shrunk_config(model_type, **overrides):
    """The overrides apply to the text config."""
    default = CONFIG_MAPPING[model_type]()
    return type(default)(**_shrunk(default, getattr(default, "text_config", None) or default, overrides))


def _model_class(config):
    """The whole wrapper where there are towers, as in real checkpoints."""
    tables = [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES]
    if hasattr(config, "text_config"):
        tables.insert(0, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return next(getattr(transformers, table[config.model_type]) for table in tables if config.model_type in table)


@torch.no_grad()
def _randomise(model):
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point() or not tensor.dim():
            continue
        noise = torch.randn(tensor.shape)
        if tensor.dim() == 1 or name.endswith(("bias", "A_log")) or "norm" in name.split(".")[-2:][0]:
            tensor += 0.1 * noise
        else:
            sizes = (0.5 + torch.rand(*tensor.shape[:-1], 1)) * (0.3 if "experts.down_proj" in name else 1)
            tensor.copy_(noise * sizes * tensor.shape[-1] ** -0.5)


def _build(model_type, overrides):
    config = shrunk_config(model_type, **overrides)
    kind, options = _model_class(config), {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        count = kind._from_config(copy.deepcopy(config), **options).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"{count:,} parameters remain")
    model = kind._from_config(config, dtype=torch.float32, **options).eval()
    _randomise(model)
    with torch.no_grad():
        if not model(input_ids=torch.tensor([TOKENS])).logits.isfinite().all():
            raise ValueError("the logits are not finite")
    return model


def save_census_model(folder, model_type, dtype=torch.float32, **overrides):
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)
            model = _build(model_type, overrides)
        model.to(dtype).save_pretrained(folder)
    except Exception as error:
        raise Unbuildable(f"{model_type}: {type(error).__name__}: {error}") from error
    save_tokenizer(folder)
    return Path(folder)


def load_plain(folder, **kwargs):
    """The model as transformers alone runs it, and its loading info."""
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True, **options | kwargs)
    return model.eval(), info
