"""What other engines do differently for particular model types. No other rule names one."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Quirks:
    """A finding here is (engines, problem, remedy)."""

    always: tuple[str, str, str] | None = None  # the finding for any FP8 checkpoint
    with_fp8_experts: tuple[str, str, str] | None = None
    # By part of a stacked tensor's name, the first that fits: the engines that cannot map its scales.
    unmapped_stacks: Mapping[str, str] = field(default_factory=dict)
    vllm_reads_scale_inv: bool = False  # as the name of a per-tensor scale
    vllm_quantizes_routers: bool = False  # unless the ignore list names them


_QUIRKS = {
    "gpt2": Quirks(
        always=(
            "tgi transformers",
            "it ignores the scales of GPT-2's Conv1D layers and outputs garbage",
            "use another engine",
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
    "mistral3": Quirks(vllm_reads_scale_inv=True),
    "qwen3_moe": Quirks(vllm_quantizes_routers=True),
}


def quirks_of(model_type: str) -> Quirks:
    return _QUIRKS.get(model_type, Quirks())
