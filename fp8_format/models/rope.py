"""Every variant of RoPE: how a config spells it, how far it reaches, and its table of angles."""

import math
from typing import TYPE_CHECKING, Any

from ..errors import Fp8KitError, NotNative
from .values import Values, positive

if TYPE_CHECKING:  # checking a config must not wait for torch
    from torch import Tensor

Rope = dict[str, Any]  # as transformers' rope_parameters, with "dims" added

_ORIGINAL = "original_max_position_embeddings"
_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": (),
    "longrope": (),
}
_OPTIONS = ("factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def shadowed_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """What transformers loses of rope_parameters when a rope_scaling is added beside them, as model cards advise."""
    scaling, parameters = raw.get("rope_scaling"), raw.get("rope_parameters")
    if not (scaling and isinstance(scaling, dict) and isinstance(parameters, dict)):
        return {}
    lost = (key for key in ("rope_theta", "partial_rotary_factor") if key not in scaling and key not in raw)
    return {key: parameters[key] for key in lost if parameters.get(key)}


def with_whole_rope(raw: dict[str, Any]) -> dict[str, Any]:
    """The same text config, spelled so that transformers loses nothing."""
    lost = shadowed_rope(raw)
    return raw | {key: raw["rope_scaling"] | lost for key in ("rope_scaling", "rope_parameters") if lost}


def parse_rope(raw: dict[str, Any], values: Values, head_dim: int, context: int) -> Rope:
    where = "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"
    rope = {"rope_theta": values["rope_theta"], _ORIGINAL: context} | _given(raw, where)
    rope[_ORIGINAL] = values.get(_ORIGINAL, raw.get(_ORIGINAL) or rope[_ORIGINAL])  # an outer one wins
    kind = _kind(rope, values, where)
    for key in ("rope_theta", _ORIGINAL, *_NEEDS[kind], *filter(rope.get, _OPTIONS)):
        positive(key, rope.get(key))
    dims = _rotated_dims(rope, raw, values, head_dim)
    if kind == "longrope":
        _check_factor_lists(rope, dims // 2)
    positive("factor", rope.setdefault("factor", context / rope[_ORIGINAL]))
    return rope | {"rope_type": kind, "dims": dims}


def _given(raw: dict[str, Any], where: str) -> Rope:
    given = raw.get(where) or {}
    if not isinstance(given, dict):
        raise Fp8KitError(f"config.json: {where} cannot be {given!r}")
    if nested := [key for key, value in given.items() if isinstance(value, dict)]:
        raise NotNative(f"config.json: {where} by layer type ({', '.join(nested)}) is not implemented")
    return {key: value for key, value in given.items() if value is not None or key == "truncate"}  # null is false


def _kind(rope: Rope, values: Values, where: str) -> str:
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if _ORIGINAL in values and kind in ("su", "yarn"):  # Phi-3's older names
        return "longrope"
    if kind not in _NEEDS:
        known = ", ".join(_NEEDS)
        raise NotNative(f"config.json: RoPE scaling {kind!r} in {where} is not implemented; there are {known}")
    return kind


def _rotated_dims(rope: Rope, raw: dict[str, Any], values: Values, head_dim: int) -> int:
    share = positive("partial_rotary_factor", rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1))
    dims = int(head_dim * share)
    if dims % 2 or share > 1 or (share < 1 and "partial_rotary_factor" not in values):
        size = "head_dim" if values["head_dim"] else "hidden_size / num_attention_heads"
        raise NotNative(f"config.json: partial_rotary_factor {share} with {size} = {head_dim} is not implemented")
    return dims


def _check_factor_lists(rope: Rope, count: int) -> None:
    for key in ("short_factor", "long_factor"):
        if not isinstance(rope.get(key), list) or len(rope[key]) != count:
            raise Fp8KitError(f"config.json: LongRoPE's {key} must list {count} numbers")
        for value in rope[key]:
            positive(key, value)


def switch_length(rope: Rope | None) -> int | None:
    """With LongRoPE, a longer sequence uses other frequencies for all of its tokens. Their table starts at this row."""
    return int(rope[_ORIGINAL]) if rope and rope["rope_type"] == "longrope" else None


def stretched_context(rope: Rope | None) -> int:
    """What the scaling reaches, which a config may leave out of its own context length. Otherwise 0."""
    if rope is None or rope["rope_type"] == "default":
        return 0
    return int(rope["factor"] * rope[_ORIGINAL])


def rotary_table(rope: Rope, length: int) -> "Tensor":
    """[positions, dims]: cosines, then sines. LongRoPE's long table follows its short one."""
    import torch

    base = 1.0 / rope["rope_theta"] ** (torch.arange(0, rope["dims"], 2, dtype=torch.float32) / rope["dims"])
    kind, factor, original = rope["rope_type"], rope["factor"], rope[_ORIGINAL]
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


def _yarn_ramp(rope: Rope) -> "Tensor":
    """0 for the fast dimensions, which stay as they are, to 1 for the slow ones, which are stretched."""
    import torch

    def dimension_with(turns: float) -> float:
        wavelength = rope[_ORIGINAL] / turns
        return rope["dims"] / 2 * math.log(wavelength / (2 * math.pi), rope["rope_theta"])

    low, high = dimension_with(rope.get("beta_fast") or 32), dimension_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope["dims"] - 1)
    return ((torch.arange(rope["dims"] // 2, dtype=torch.float32) - low) / (high - low or 1e-3)).clamp(0, 1)


def _yarn_gain(rope: Rope) -> float:
    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(rope["factor"], 1))

    both = rope.get("mscale") and rope.get("mscale_all_dim")
    return float(rope.get("attention_factor", gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if both else gain(1)))
