"""What other engines do differently for particular model types. No other rule names one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# The model types whose loaders were read, without the `_text` of a wrapper's language model.
_EVERYWHERE = "gpt2 gpt_bigcode granite llama mistral mixtral phi3 qwen2"
_ALSO_SGLANG = f"{_EVERYWHERE} granitemoe llava mistral3 qwen3 qwen3_moe"
READ = {
    "vllm": f"""{_ALSO_SGLANG} deepseek_v2 deepseek_v3 deepseek_v32 gemma2 gemma3 gemma4 glm glm4 glm4_moe glm_moe_dsa
        gpt_oss granitemoehybrid llama4 minimax_m2 ministral ministral3 nemotron_h olmo olmo2 olmo3 qwen3_5 qwen3_5_moe
        qwen3_next qwen3_vl qwen3_vl_moe ultravox""".split(),
    "sglang": _ALSO_SGLANG.split(),
    "tgi": _EVERYWHERE.split(),
}

# Endings of module names, in whichever model has them.
VLLM_NEVER_QUANTIZES = (".shared_expert_gate", ".indexer.weights_proj")
VLLM_QUANTIZES_UNLESS_LISTED = (
    *(".in_proj_a", ".in_proj_b", ".in_proj_ba", ".indexer.wq_b", ".fc1_latent_proj", ".fc2_latent_proj"),
    *(".per_layer_input_gate", ".per_layer_projection", ".per_layer_model_projection"),
)
Pair = tuple[str, str, str]  # the engines that run two sibling modules as one, and the endings of the two
FUSED: tuple[Pair, ...] = (
    ("vllm sglang", ".q_a_proj", ".kv_a_proj_with_mqa"),
    ("vllm sglang", ".in_proj_qkv", ".in_proj_z"),
    ("vllm sglang", ".in_proj_b", ".in_proj_a"),
)


@dataclass(frozen=True)
class Quirks:
    """A finding here is (engines, problem, remedy)."""

    always: tuple[str, str, str] | None = None  # the finding for any FP8 checkpoint
    with_fp8_experts: tuple[str, str, str] | None = None
    with_compressed_blocks: tuple[str, str, str] | None = None  # block scales in compressed-tensors
    fused: tuple[Pair, ...] = ()  # beside FUSED
    # By part of a stacked tensor's name, the first that fits: the engines that cannot map its scales.
    unmapped_stacks: Mapping[str, str] = field(default_factory=dict)
    vllm_reads_scale_inv: bool = False  # as the name of a per-tensor scale
    vllm_quantizes_routers: bool = False  # unless the ignore list names them
    vllm_drops_kv_scales: bool = False
    vllm_expert_names: tuple[str, ...] = ()  # the only endings that it maps
    vllm_expert_config: tuple[str, str] | None = None  # a key and value that FP8 experts need in the fp8 dialect
    vllm_asks_for: tuple[str, str] | None = None  # re.sub's arguments, for another name that the ignore list must have


_LATENT_ATTENTION = Quirks(vllm_drops_kv_scales=True)
_NUMBERED = (".w1", ".w2", ".w3")
_QUIRKS = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"), _LATENT_ATTENTION),
    "deepseek_v4": Quirks(vllm_expert_names=_NUMBERED, vllm_expert_config=("expert_dtype", "fp8")),
    # The engines look up k and v in the ignore list even in layers that have none of their own.
    "gemma4": Quirks(fused=(("sglang", ".q_proj", ".k_proj"), ("vllm sglang", ".k_proj", ".v_proj"))),
    "gpt2": Quirks(
        always=(
            "tgi transformers",
            "it ignores the scales of GPT-2's Conv1D layers and outputs garbage",
            "use another engine",
        )
    ),
    "gpt_oss": Quirks(
        with_fp8_experts=(
            "vllm",
            "it cannot load FP8 GPT-OSS experts in this dialect",
            "quantize with --ignore experts",
        )
    ),
    "granitemoe": Quirks(
        with_fp8_experts=(
            "transformers",
            "it leaves FP8 GraniteMoe experts random, with no error",
            "quantize with --ignore experts",
        ),
        unmapped_stacks={"input_linear": "sglang vllm", "": "sglang"},
    ),
    "granitemoehybrid": Quirks(vllm_asks_for=(r"\.mamba\.", ".mixer.")),
    "llama4": Quirks(
        with_compressed_blocks=(
            "vllm",
            "it permutes Llama 4's query and key scales by row, which fails for blocks",
            "use the fp8 dialect or the dynamic recipe",
        )
    ),
    "minimax_m2": Quirks(vllm_expert_names=_NUMBERED),
    "mistral3": Quirks(vllm_reads_scale_inv=True),
    # Its experts have two matrices, and vLLM looks up the missing third as well.
    "nemotron_h": Quirks(vllm_asks_for=(r"(?<=\.experts\.0\.)up_proj$", "None")),
    "qwen3_moe": Quirks(vllm_quantizes_routers=True),
    "qwen3_vl_moe": Quirks(vllm_quantizes_routers=True),
}


def quirks_of(model_type: str) -> Quirks:
    return _QUIRKS.get(model_type.removesuffix("_text"), Quirks())


def respellings(model_type: str) -> tuple[tuple[str, str], ...]:
    """re.sub's arguments, for the further names under which engines look for an ignored module."""
    quirks = quirks_of(model_type)
    partners = [(rf"{re.escape(first)}$", second) for _, first, second in quirks.fused]
    return (*partners, *filter(None, [quirks.vllm_asks_for]))


def unread(model_type: str) -> list[str]:
    """The engines whose loader for this type was not read."""
    return [engine for engine, types in READ.items() if model_type.removesuffix("_text") not in types]
