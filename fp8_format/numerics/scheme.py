"""What is quantized, and how finely."""

import math
from dataclasses import dataclass

FP8_MAX = 448.0
BLOCK = 128
WEIGHTS = ("tensor", "channel", "block")
ACTIVATIONS = ("dynamic", "static", "none")


@dataclass(frozen=True)
class Scheme:
    weights: str  # one of WEIGHTS
    activations: str  # one of ACTIVATIONS
    block: tuple[int, int] = (BLOCK, BLOCK)
    activation_group: int = 0  # columns that share a dynamic scale; 0 is the whole token
    activation_limit: float = math.inf  # cap on a dynamic absolute maximum

    def tile(self, rows: int, columns: int) -> tuple[int, int]:
        """The extent of the weights that share one scale."""
        return {"tensor": (rows, columns), "channel": (1, columns), "block": self.block}[self.weights]

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales. Edge blocks are partial."""
        height, width = self.tile(rows, columns)
        return math.ceil(rows / height), math.ceil(columns / width)

    def __str__(self) -> str:
        weights = "{}x{}-block".format(*self.block) if self.weights == "block" else f"per-{self.weights}"
        dynamic = f"dynamic per-{'group' if self.activation_group else 'token'}"
        activations = {"dynamic": dynamic, "static": "static", "none": "unquantized"}[self.activations]
        return f"{weights} weights, {activations} activations"


def exact_for_one(scale: float) -> float:
    """The least power of two, from `scale` up, by which 1.0 is quantized with no rounding and no clipping."""
    return 2.0 ** math.ceil(math.log2(max(scale, 1 / FP8_MAX)))
