"""What measuring may cost. Nothing is timed, so a model always gets the same number of tokens."""

import contextlib
import os

from fp8_format.errors import Fp8KitError
from fp8_format.models.inventory import Inventory

from .texts import TOKENS, source_tokens

_VARIABLE, _SECONDS = "FP8KIT_VERDICT_SECONDS", "60"
_LEAST_TOKENS = 512  # these may take twice the time: a rough verdict is worth more than none
_CPU_FLOPS, _GPU_FLOPS = 1e11, 1e13  # in float32: two cores, and a guess at a card
_WEIGHTS_PER_SECOND = 5e8  # read, checked and laid out
_LOGITS = 7 << 20  # in float32 that is under 32 MB, above which glibc maps fresh pages for every tensor
_LOADS = 4  # the original and the result, then the original's forward and backward pass


def allowed_seconds() -> float:
    text = os.environ.get(_VARIABLE) or _SECONDS
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise Fp8KitError(f"{_VARIABLE} must be a number of seconds, or 0 for no verdict by default, not {text!r}")


def allowed_tokens(inventory: Inventory, device_type: str, seconds: float) -> int:
    """For a verdict that nobody asked for: 0 if even the fewest would take too long."""
    head = inventory.head.rows * inventory.head.columns
    stored = head + sum(matrix.rows * matrix.columns for matrix in inventory.projections)
    used = head + sum(weights_used(inventory).values())
    flops = _CPU_FLOPS if device_type == "cpu" else _GPU_FLOPS

    def estimate(tokens: int) -> float:
        products = 2 * tokens + 4 * source_tokens(tokens)  # with each weight
        return 2 * used * products / flops + _LOADS * stored / _WEIGHTS_PER_SECOND

    tokens = TOKENS
    while tokens > _LEAST_TOKENS and estimate(tokens) > seconds:
        tokens //= 2
    return tokens if estimate(tokens) <= 2 * seconds else 0


def logit_rows(inventory: Inventory) -> int:
    """How many to take at a time."""
    return max(min(_LOGITS // inventory.head.rows, 128), 1)


def weights_used(inventory: Inventory) -> dict[str, int]:
    """By unit: how many weights one token is multiplied by."""
    counts = dict.fromkeys(inventory.units, 0)
    for gemm in inventory.gemms:
        counts[gemm.unit] += gemm.groups[0].rows * gemm.groups[0].columns * (inventory.top_k if gemm.routed else 1)
    return counts
