"""The models and sizes that are timed: the real ones, and toys that take the same steps."""

from typing import Any, NamedTuple

from ..random_model import LLAMA_8B, LLAMA_70B, llama

Config = dict[str, Any]


class Model(NamedTuple):
    name: str
    config: Config  # with the real depth
    layers: int  # that are kept
    prompt: int  # tokens that it reads before it is compared with the reference: more than a window
    compared: int  # the prompt's last tokens whose logits are compared, and as many decode steps
    streams: list[int]
    tokens: int  # that each stream generates


class Mixer(NamedTuple):
    heads: int
    key_heads: int
    keys: int
    values: int
    per_key: bool  # each key has a decay of its own
    delta: bool


class Sizes(NamedTuple):
    gemms: dict[str, Config]  # the GEMM is timed at the shapes of each
    rows: list[int]
    cold_bytes: int  # timed calls rotate through this much weight, so that none finds its own in the L2 cache
    repeats: int
    mixers: dict[str, Mixer]
    mixer_steps: list[tuple[int, int]]  # sequences, and the tokens of each
    models: dict[str, Model]  # by part
    step_tokens: int


def _windowed(shape: Config, head: int, window: int) -> Config:
    attention = {"head_dim": head, "query_pre_attn_scalar": head, "sliding_window": window}
    return shape | attention | {"model_type": "gemma3_text", "max_position_embeddings": 131072}


def _hybrid(shape: Config, head: int, state: int, key_heads: int) -> Config:
    states = {"linear_key_head_dim": state, "linear_value_head_dim": state}
    heads = {"head_dim": head, "linear_num_key_heads": key_heads, "linear_num_value_heads": 2 * key_heads}
    return shape | states | heads | {"model_type": "qwen3_5_text", "max_position_embeddings": 262144}


_GEMMA_12B = _windowed(llama(3840, 15360, 48, 16, 8, 262208), head=256, window=1024)
_QWEN_9B = _hybrid(llama(4096, 12288, 32, 16, 4, 248320), head=256, state=128, key_heads=16)
FULL = Sizes(
    gemms={"Llama 3 8B": LLAMA_8B, "Llama 3 70B": LLAMA_70B},
    rows=[1, 16, 64, 256, 1024, 8192],
    cold_bytes=256 << 20,
    repeats=20,
    mixers={
        "gated delta rule": Mixer(32, 16, 128, 128, per_key=False, delta=True),
        "KDA": Mixer(32, 32, 128, 128, per_key=True, delta=True),
        "Mamba-2": Mixer(64, 8, 128, 64, per_key=False, delta=False),
        "Mamba-1": Mixer(8192, 1, 16, 1, per_key=True, delta=False),
    },
    mixer_steps=[(1, 1), (32, 1), (256, 1), (1, 2048), (8, 256)],
    models={
        "decode": Model("Llama 3 8B", LLAMA_8B, 32, 600, 32, [1, 32, 256], 128),
        "windowed": Model("Gemma 3 12B", _GEMMA_12B, 24, 1200, 32, [1, 32], 128),
        "hybrid": Model("Qwen3.5 9B", _QWEN_9B, 8, 600, 32, [1, 32], 128),
    },
    step_tokens=512,
)

_TOY = llama(64, 128, 2, 2, 1, 256)
_TOY_HYBRID = _hybrid(_TOY, head=32, state=16, key_heads=1) | {"layer_types": ["linear_attention", "full_attention"]}
TOY = Sizes(
    gemms={"a toy Llama": _TOY},
    rows=[1, 70],
    cold_bytes=1,
    repeats=1,
    mixers={"toy": Mixer(2, 1, 16, 16, per_key=False, delta=True)},
    mixer_steps=[(2, 1), (1, 3)],
    models={
        "decode": Model("toy Llama", _TOY, 1, 18, 2, [1, 2], 2),
        "windowed": Model("toy Gemma 3", _windowed(_TOY, head=32, window=8), 1, 12, 2, [2], 2),
        "hybrid": Model("toy Qwen3.5", _TOY_HYBRID, 2, 18, 2, [2], 2),
    },
    step_tokens=16,
)
