"""The table of rotary angles, with each kind of context scaling."""

import math
from typing import Any

import torch
from torch import Tensor


def long_context_start(rope: dict[str, Any] | None) -> int | None:
    """With LongRoPE, a sequence longer than this uses other frequencies for all of its tokens."""
    return int(rope["original_max_position_embeddings"]) if rope and rope["rope_type"] == "longrope" else None


def stretched_context(rope: dict[str, Any] | None) -> int:
    """What the scaling reaches, which a config may leave out of its own context length. Otherwise 0."""
    if rope is None or rope["rope_type"] == "default":
        return 0
    return int(rope["factor"] * rope["original_max_position_embeddings"])


def rotary_table(rope: dict[str, Any], length: int) -> Tensor:
    """[positions, dims]: cosines, then sines. LongRoPE's long table follows its short one."""
    base = 1.0 / rope["rope_theta"] ** (torch.arange(0, rope["dims"], 2, dtype=torch.float32) / rope["dims"])
    kind, factor, original = rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]
    parts, gain = [(length, base)], 1.0
    if kind == "linear":
        parts = [(length, base / factor)]
    elif kind == "llama3":
        turns = original * base / (2 * math.pi)  # over the original context
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        parts = [(length, torch.lerp(base / factor, base, kept))]
    elif kind == "yarn":
        parts, gain = [(length, torch.lerp(base, base / factor, _yarn_ramp(rope)))], _yarn_gain(rope)
    elif kind == "longrope":
        parts = [
            (int(original), base / base.new_tensor(rope["short_factor"])),
            (length, base / base.new_tensor(rope["long_factor"])),
        ]
        gain = rope.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))
    angles = torch.cat(
        [torch.arange(count, dtype=torch.float32)[:, None] * frequencies for count, frequencies in parts]
    )
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(gain)


def _yarn_ramp(rope: dict[str, Any]) -> Tensor:
    """0 for the fast dimensions, which stay as they are, to 1 for the slow ones, which are stretched."""

    def dimension_with(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return rope["dims"] / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = dimension_with(rope.get("beta_fast") or 32), dimension_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope["dims"] - 1)
    return ((torch.arange(rope["dims"] // 2, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    both = rope.get("mscale") and rope.get("mscale_all_dim")
    return float(rope.get("attention_factor", gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)))
