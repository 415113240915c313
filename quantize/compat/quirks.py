"""What vLLM does differently for particular model types. No other rule about vLLM names one."""

import re
from dataclasses import dataclass

# The model types that `make vllm-check` loads, without the `_text` of a wrapper's language model.
VLLM_TYPES = [
    "deepseek_v2", "deepseek_v3", "gemma2", "gemma3", "gemma4", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "gpt2",
    "gpt_bigcode", "gpt_oss", "granite", "granitemoe", "granitemoehybrid", "llama", "llama4", "llava", "minimax_m2",
    "ministral", "ministral3", "mistral", "mistral3", "mixtral", "nemotron_h", "olmo", "olmo2", "olmo3", "olmoe",
    "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl",
    "qwen3_vl_moe",
]  # fmt: skip

# The model types for which no fault is known in transformers' FP8 KV cache.
KV_CACHE_WORKS = [
    "gpt2", "gpt_bigcode", "granite", "granitemoe", "llama", "llava", "ministral", "mistral", "mistral3", "mixtral",
    "phi3", "qwen2", "qwen3", "qwen3_moe",
]  # fmt: skip

# Endings of module names, in whichever model has them.
VLLM_NEVER_QUANTIZES = (".shared_expert_gate", ".indexer.weights_proj")
VLLM_QUANTIZES_UNLESS_LISTED = (
    *(".in_proj_a", ".in_proj_b", ".in_proj_ba", ".indexer.wq_b", ".fc1_latent_proj", ".fc2_latent_proj"),
    *(".per_layer_input_gate", ".per_layer_projection", ".per_layer_model_projection"),
)
VLLM_REPLICATES = (  # whole on every rank
    *(".q_a_proj", ".kv_a_proj_with_mqa", ".fc1_latent_proj", ".fc2_latent_proj"),
    *(".per_layer_input_gate", ".per_layer_projection"),
)
Pair = tuple[str, str]
# The endings of two sibling modules that it runs as one.
FUSED = ((".q_a_proj", ".kv_a_proj_with_mqa"), (".in_proj_qkv", ".in_proj_z"), (".in_proj_b", ".in_proj_a"))


@dataclass(frozen=True)
class Quirks:
    fused: tuple[Pair, ...] = ()  # beside FUSED
    sglang_fused: tuple[Pair, ...] = ()  # not known from a run, but naming both costs nothing
    vllm_asks_for: Pair | None = None  # re.sub's arguments, for the name under which it looks up a module or a scale
    vllm_loads_no_fp8_experts: bool = False
    vllm_permutes_scales: bool = False  # of q and k, by row, in compressed-tensors
    vllm_unmapped_stack: str | None = None  # part of a stacked tensor's name, whose scales it cannot map
    vllm_reads_scale_inv: bool = False  # as the name of a per-tensor scale
    vllm_quantizes_routers: bool = False  # unless the ignore list names them
    vllm_drops_kv_scales: bool = False
    vllm_finds_no_class: bool = False  # for a wrapper's language model, unless its config names one
    vllm_expert_names: tuple[str, ...] = ()  # the only endings that it maps


_QUIRKS = {
    "deepseek_v2": Quirks(vllm_drops_kv_scales=True),
    "deepseek_v3": Quirks(vllm_drops_kv_scales=True),
    # The engines look up k and v in the config even in layers that have none of their own.
    "gemma4": Quirks(fused=((".k_proj", ".v_proj"),), sglang_fused=((".q_proj", ".k_proj"),)),
    # It adds `.attn` to the name of a KV scale only where the module is not itself called so.
    "gpt2": Quirks(vllm_asks_for=(r"(?<=\d\.attn\.)(?=[kv]_scale$)", "attn.")),
    "gpt_oss": Quirks(vllm_loads_no_fp8_experts=True),
    "granitemoe": Quirks(vllm_unmapped_stack="input_linear"),
    "granitemoehybrid": Quirks(vllm_asks_for=(r"\.mamba\.", ".mixer.")),
    "llama4": Quirks(vllm_permutes_scales=True),
    "minimax_m2": Quirks(vllm_expert_names=(".w1", ".w2", ".w3")),
    "mistral3": Quirks(vllm_reads_scale_inv=True),
    "mistral4": Quirks(vllm_finds_no_class=True),
    # Its experts have two matrices, and vLLM looks up the missing third as well.
    "nemotron_h": Quirks(vllm_asks_for=(r"(?<=\.experts\.0\.)up_proj$", "None")),
    "qwen3_moe": Quirks(vllm_quantizes_routers=True),
    "qwen3_vl_moe": Quirks(vllm_quantizes_routers=True),
}


def quirks_of(model_type: str) -> Quirks:
    return _QUIRKS.get(model_type.removesuffix("_text"), Quirks())


def respellings(model_type: str) -> tuple[Pair, ...]:
    """re.sub's arguments, for the further names under which engines look for a module or a KV scale."""
    quirks = quirks_of(model_type)
    rules = [(rf"{re.escape(first)}$", second) for first, second in quirks.sglang_fused + quirks.fused]
    if quirks.vllm_asks_for:
        rules.append(quirks.vllm_asks_for)
    return tuple(rules)


def was_run(model_type: str) -> bool:
    return model_type.removesuffix("_text") in VLLM_TYPES
