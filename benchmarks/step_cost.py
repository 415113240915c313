"""What a decode step costs beside its arithmetic: models of tiny widths and 24 layers, on the CPU, against a Llama.

Then what a batch costs a hybrid: a step of 16 sequences of a tiny 64-layer Qwen3.5, against a step of one.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from quantize import quantize
from serve import LLM, SamplingParams

from .harness import machine, print_table
from .random_model import llama, save_random_model

_SHAPE = llama(64, 128, 24, 4, 2, 256)
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
MODELS: dict[str, dict[str, Any]] = {
    "Llama": {},
    "OLMo-2": {"model_type": "olmo2"},
    "Gemma 3": {"model_type": "gemma3_text", "head_dim": 16},
    "GLM-4 MoE": {"model_type": "glm4_moe", "head_dim": 16, **_EXPERTS},
    "GPT-OSS": {"model_type": "gpt_oss", "head_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 2},
    "DeepSeek-V3": {"model_type": "deepseek_v3", "num_key_value_heads": 4, **_EXPERTS, **_LATENT},
}
_LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_HYBRID = {"model_type": "qwen3_5_text", "num_hidden_layers": 64, "head_dim": 16, **_LINEAR}
_BATCH = 16
MOST_RATIO, LLAMA_MILLISECONDS = 4.0, 2.0
_TOKENS, _ROUNDS = 64, 15


def milliseconds_a_step(llm: LLM, sequences: int = 1) -> float:
    started = time.perf_counter()
    llm.generate([[1]] * sequences, SamplingParams(temperature=0, max_tokens=_TOKENS, ignore_eos=True), use_tqdm=False)
    return 1e3 * (time.perf_counter() - started) / _TOKENS


def _load(folder: Path, changes: dict[str, Any]) -> LLM:
    source = save_random_model(folder / "source", _SHAPE | changes)
    return LLM(quantize(source, folder / "fp8", verify=False), speculative_config=None)


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        loaded = {name: _load(Path(scratch, name), changes) for name, changes in MODELS.items()}
        rounds = [{name: milliseconds_a_step(llm) for name, llm in loaded.items()} for _ in range(_ROUNDS)]
        hybrid = _load(Path(scratch, "hybrid"), _HYBRID)
        pairs = [(milliseconds_a_step(hybrid), milliseconds_a_step(hybrid, _BATCH)) for _ in range(_ROUNDS)]
    alone, batched = map(statistics.median, zip(*pairs, strict=True))
    times = {name: statistics.median(taken[name] for taken in rounds) for name in MODELS}
    ratios = {name: taken / times["Llama"] for name, taken in times.items()}
    print(f"{machine()}\n")
    print_table(
        ["", "ms a step", "to Llama"], [[name, f"{times[name]:.2f}", f"{ratios[name]:.2f}x"] for name in MODELS]
    )
    print(f"\nQwen3.5: {alone:.2f} ms for one sequence, and {batched:.2f} for {_BATCH}: {batched / alone:.2f}x")
    return int(times["Llama"] >= LLAMA_MILLISECONDS or max(*ratios.values(), batched / alone) >= MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
