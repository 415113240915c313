"""The models that are timed. Those that cannot be downloaded everywhere have their real sizes and random weights."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fp8_format.files.source import open_source

from ..random_model import save_random_model

SMALL_MODEL = "SmolLM2"
_QWEN_0_8B = {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_GEMMA_1B = {
    "model_type": "gemma3_text",
    "architectures": ["Gemma3ForCausalLM"],
    "vocab_size": 262_144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
}
_BOTH = {"dtype": "bfloat16", "tie_word_embeddings": True, "max_position_embeddings": 32_768, "rms_norm_eps": 1e-6}
MODELS: dict[str, str | dict[str, Any]] = {
    SMALL_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite-4.0": "ibm-granite/granite-4.0-350m",
    "OLMo-2": "allenai/OLMo-2-0425-1B-Instruct",
    "Granite-MoE": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "Qwen3.5": _QWEN_0_8B | _BOTH,
    "Gemma-3": _GEMMA_1B | _BOTH,
}


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """A file or folder that an earlier run may have left. One that was cut short is made again."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        shutil.rmtree(unfinished, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished)
        unfinished.rename(path)
    return path


def original(name: str, folder: Path) -> Path:
    """The 16-bit weights of one of MODELS, or of any model's id or folder."""
    model = MODELS.get(name, name)
    if isinstance(model, dict):
        return made_once(folder / "original", lambda path: save_random_model(path, model))
    source = open_source(model)
    assert source.entries  # reading them downloads the weights
    return source.folder
