"""A tiny random model of any type that the installed transformers has, made by shrinking its default config."""

import copy
import dataclasses
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from fp8_format.checkpoint.reader import read_matrix
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.discovery.blank import blank_model
from fp8_format.discovery.parameters import Parameters
from models import BOS, EOS, TOKENS, config_of, save_tokenizer


def _installed(names):
    return [name for name in names.split() if name in CONFIG_MAPPING]


def _sizes(table):
    return {key: size for size, keys in table.items() for key in keys.split()}


CAUSAL = list(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WRAPPERS = _installed(
    "qwen3_vl qwen3_vl_moe qwen2_5_vl idefics3 smolvlm internvl paligemma llava_next glm4v qwen2_audio voxtral "
    "granite_speech kimi_k25 aya_vision cohere2_vision deepseek_vl exaone4_5 glm46v glm4v_moe glm_ocr "
    "granite4_vision idefics2 lfm2_vl lighton_ocr llava llava_onevision mistral3 ovis2 paddleocr_vl qwen2_vl vipllava "
    "cohere_compass hunyuan_vl hyperclovax_vision_v2 janus lfm3_vl llava_onevision1_5 muse_glimmer video_llama_3"
)
WRAPPERS = [name for name in WRAPPERS if name not in CAUSAL]
MOST_WANTED = _installed(
    "qwen3_5 qwen3_5_moe gemma4 glm_moe_dsa deepseek_v4 deepseek_v3 deepseek_v32 qwen3_vl nemotron_h minimax_m2 "
    "qwen3_next glm4_moe ministral3 gemma3 llama4"
)
MAX_PARAMETERS = 20_000_000

# The most that each key may be. An unset key stays so: the config derives it, or it switches a feature off.
SIZES = _sizes({
    512: "vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size encoder_hash_byte_group_vocab "
    "codebook_size",
    256: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length model_max_length "
    "original_max_position_embeddings position_embedding_size num_position_embeddings mm_posemb_size",
    128: "intermediate_size ffn_dim n_inner d_ff dff dim_ff d_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size mlp_dim "
    "mamba_d_ssm feed_forward_size",
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "out_hidden_size vision_output_dim projector_input_dim projector_output_dim projection_dim "
    "output_proj_dims hidden_dim encoder_hidden_size projection_hidden_size mm_embed_dim adapter_in_dim ple_embed_dim "
    "adapter_out_dim adapter_input_size input_embedding_size output_embedding_size hidden_size_global output_channels "
    "ext_pw_out_channel depthwise_separable_out_channel nemo_conv_channels downsample_hidden_size",
    48: "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size shared_experts_intermediate_size",
    32: "q_lora_rank kv_lora_rank o_lora_rank index_head_dim indexer_head_dim hc_lowrank adapter_rank base_channels "
    "router_hidden_size",
    24: "query_pre_attn_scalar",
    # An indexer sums ReLUs over its heads. With few heads many scores are exactly zero, and top-k breaks ties at will.
    16: "index_n_heads index_topk indexer_budget head_dim swa_head_dim dim_head kv_channels qk_rope_head_dim "
    "qk_nope_head_dim v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim state_size ssm_state_size "
    "mamba_d_state mamba_head_dim mamba_d_head hidden_size_per_layer_input laurel_rank time_step_rank mamba_dt_rank",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window sliding_window_size window_size "
    "attention_chunk_size attention_window_size local_attention floor_scale mamba_n_heads mamba_num_heads chunk_size "
    "mamba_chunk_size rotary_dim index_block_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "swa_num_attention_heads linear_num_heads linear_num_value_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_topk "
    "moe_k n_group n_groups o_groups attn_layer_period zero_expert_num num_blocks num_global_layers",
    1: "topk_group first_k_dense_replace num_dense_layers attn_layer_offset n_shared_experts",
})  # fmt: skip
# Some default configs leave these unset although the model needs them.
NEEDED = {"num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"}
NEEDED |= {"head_dim", "num_key_value_heads", "n_shared_experts"}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth")
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_SHARED_KV = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KV | {"global_head_dim": 32, "final_logit_softcapping": 30.0}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}}
_UNCLAMPED = {"time_step_min": 1e-9}  # transformers may clamp a prompt's time steps to it, but not a decoded token's
# By the type of a config or sub-config: sizes that depend on each other, and features that the default leaves off.
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {_FULL: _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
    | {"head_dim": 32, "index_topk": 4},  # the indexer picks among blocks of four tokens
    "dory": _layers(_SLIDING, _FULL, _SLIDING) | {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 300}},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
        "moe_intermediate_size": [48, 32],
    },
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n_text": _SHARED_KV | {"intermediate_size": 128, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm4v_text": _MROPE,
    "glm_ocr_text": _MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]], "spatial_target_layers": []},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "hunyuan_vl_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "hunyuan_v1_moe": {"num_experts": 8, "moe_topk": 2},
    "kolibri1_1": _layers(_SLIDING, "indexed_attention", "indexed_attention")
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0], "index_num_heads": 2},
    "lfm2": _layers("conv", _FULL) | {"full_attn_idxs": None, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": _layers("conv", _FULL),
    "llama4_text": {"moe_layers": [1], "interleave_moe_layer_step": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "nemotron_h": {"moe_latent_size": 32} | _UNCLAMPED,
    "paddleocr_vl_text": _MROPE,
    "prophetnet": {"pad_token_id": 0, "num_encoder_layers": 2, "num_decoder_layers": 2},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xlstm": {"qk_dim_factor": 1.0},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": [_LINEAR, "hybrid", "hybrid"]},
    "zamba2": _UNCLAMPED,
}


class Unbuildable(Exception):
    """A tiny model of this type cannot be made, or does not run on text."""


def _kept_layers(lists):
    """The first layer of each kind, and at least two."""
    kinds = [repr(kind) for kind in zip(*lists, strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})
    return kept if len(kept) > 1 else [0, 0]


def _fields(config):
    """Read from vars(), since getattr refuses a value that varies by layer. A tower that is left out is filled in."""
    keys = [field.name for field in dataclasses.fields(config)]
    values = {key: vars(config).get(config.attribute_map.get(key, key)) for key in keys}
    for key in config.sub_configs:
        tower = f"{config.model_type}_{key.removesuffix('_config')}"
        if values.get(key) is None and tower in CONFIG_MAPPING:
            values[key] = CONFIG_MAPPING[tower]()
    return values


def _shrunk(default, text, overrides, wrapper):
    """The arguments that build a small version of the config `default`. `text` is the text model's config."""
    values, small = _fields(default), {}
    unset = {field.name for field in dataclasses.fields(default) if field.default is None}
    depth = next((values[key] for key in DEPTHS if values.get(key)), None)
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    kept = _kept_layers(value for value in lists.values() if list(value) != list(range(depth)))
    for index, (key, value) in enumerate(values.items()):
        if isinstance(value, PreTrainedConfig):
            small[key] = type(value)(**_shrunk(value, text, overrides, wrapper.get(key, {})))
        elif key == "head_dim" and key in unset and value:
            continue  # derived from other sizes, not always by division
        elif key in SIZES and type(value) is int and value > 0:
            small[key] = min(value, SIZES[key])
        elif key in NEEDED and not value:
            small[key] = SIZES[key]
        elif key in DEPTHS and type(value) is int:
            small[key] = len(kept)
        elif key in lists:
            small[key] = [SIZES.get(key, value[layer]) for layer in kept]
        elif key in ("bos_token_id", "eos_token_id"):
            small[key] = BOS if key == "bos_token_id" else EOS
        elif (key, value) == ("pad_token_id", 1):
            continue  # RoBERTa and its kin count positions from it
        elif key.endswith(("token_id", "token_index")) and value is not None:
            small[key] = 300 + index  # no text encodes to these
    if "vocab_size" in small:
        small["vocab_size"] = SIZES["vocab_size"]
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has no grouped heads
        small["num_key_value_heads"] = SIZES["num_attention_heads"]
    if "num_local_experts" in small and "moe_intermediate_size" not in small and "intermediate_size" in small:
        small["intermediate_size"] = SIZES["moe_intermediate_size"]
    small |= copy.deepcopy(SPECIAL.get(default.model_type, {}))
    small |= {key: value for key, value in wrapper.items() if not isinstance(values.get(key), PreTrainedConfig)}
    if default is not text:
        return small
    alias = default.attribute_map  # one size may have two names, and the override must win under both
    given = {alias.get(key, key) for key in overrides}
    return {key: value for key, value in small.items() if alias.get(key, key) not in given} | overrides


def shrunk_config(model_type, wrapper=None, **overrides):
    """The overrides apply to the text config. One that changes the depth must give the per-layer lists too.

    `wrapper` has those of the outer config, with a dict for each tower's.
    """
    default = CONFIG_MAPPING[model_type]()
    text = getattr(default, "text_config", None) or default
    return type(default)(**_shrunk(default, text, overrides, copy.deepcopy(wrapper or {})))


def _model_class(config):
    """The whole wrapper where there are towers, as in real checkpoints."""
    tables = [auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES]
    if hasattr(config, "text_config"):
        tables.insert(0, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    return next(getattr(transformers, table[config.model_type]) for table in tables if config.model_type in table)


def _fan_in(module, tensor):
    if isinstance(module, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
        return tensor[0].numel()
    transposed = type(module).__name__ in ("Conv1D", "Llama4TextExperts") or getattr(module, "is_transposed", False)
    return tensor.shape[-2 if transposed else -1]


@torch.no_grad()
def _randomise(model):
    """Matrices get rows of unequal size. The rest moves a little from its initial value, which keeps decay rates
    sane and suits the norms that multiply by 1 + weight."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf == "tid2eid":  # DeepSeek-V4's table of experts by token starts as zeros
            tensor.copy_(torch.rand(len(tensor), len(module.weight)).topk(tensor.shape[1]).indices)
        elif not isinstance(tensor, torch.nn.Parameter) and not leaf.endswith(("bias", "scalar")):
            continue
        elif tensor.squeeze().dim() < 2 or leaf.endswith(("bias", "A_log")) or "Norm" in type(module).__name__:
            tensor += 0.1 * torch.randn(tensor.shape)
        else:
            sizes = 0.5 + torch.rand(*tensor.shape[:-1], 1)
            # Rounding can flip a routing choice. As in a trained model, one expert must not dominate.
            sizes *= 0.3 if "experts.down_proj" in name else 1
            tensor.copy_(torch.randn(tensor.shape) * sizes * _fan_in(module, tensor) ** -0.5)


def _build(model_type, overrides):
    config = shrunk_config(model_type, **overrides)
    kind = _model_class(config)
    with torch.device("meta"):
        count = kind._from_config(copy.deepcopy(config), **EAGER).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"{count:,} parameters remain")
    model = kind._from_config(config, dtype=torch.float32, **EAGER).eval()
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
        for tensor in model.state_dict(keep_vars=True).values():  # model.to() warns of Llama 4's complex buffer
            tensor.data = tensor.data.to(dtype if tensor.is_floating_point() else tensor.dtype)
        model.save_pretrained(folder)
    except Exception as error:
        raise Unbuildable(f"{model_type}: {type(error).__name__}: {error}") from error
    save_tokenizer(folder)
    return Path(folder)


def load_plain(folder, **kwargs):
    """The model as transformers alone runs it, and its loading info."""
    kind = getattr(transformers, config_of(folder)["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True, **{"dtype": torch.float32} | EAGER | kwargs)
    return model.eval(), info


def weights_in_transformers(folder):
    """transformers' model with a checkpoint's weights decoded, also where transformers could not load them."""
    checkpoint = open_checkpoint(folder)
    inventory, model = checkpoint.inventory, blank_model(checkpoint.inventory.config)
    matrices = {f"{matrix.name}.weight": matrix for matrix in inventory.projections}

    def read(name):
        if matrix := matrices.get(name):
            return read_matrix(checkpoint, matrix).T if matrix.transposed else read_matrix(checkpoint, matrix)
        return checkpoint.entries[name].tensor()

    parameters = Parameters(model, inventory, checkpoint.entries, torch.float32)
    parameters.load(parameters.makers, read, torch.device("cpu"))
    return model
