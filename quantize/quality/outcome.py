"""The verdict as data, and what it means."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..recipe import Recipe

# Upper bounds in nats per token.
_READINGS = {0.005: "practically the same model", 0.02: "close to the original", 0.05: "noticeably changed"}
CLOSE = 0.02

Effects = dict[tuple[str, str], float]  # predicted KL by unit, and "activations" or "weights"


@dataclass(frozen=True)
class Verdict:
    kl: float  # from the original, in nats per token
    kl_error: float | None  # its standard error; None with a single window
    top1: float
    perplexity: float
    reference_perplexity: float
    tokens: int

    @property
    def reading(self) -> str:
        return next((words for bound, words in _READINGS.items() if self.kl < bound), "damaged")

    def __str__(self) -> str:
        error = "" if self.kl_error is None else f" ± {self.kl_error:.2g}"
        perplexity = f"perplexity {self.reference_perplexity:.2f} -> {self.perplexity:.2f}"
        return f"KL {self.kl:.3g}{error}, the same top token {self.top1:.1%} of the time, {perplexity}"


class Point(NamedTuple):
    """A choice of groups to spare. The shares are of the projections' arithmetic."""

    fp8_activations: float
    fp8_weights: float
    kl: float


class Source(NamedTuple):
    """One group's shares of the whole error."""

    unit: str
    weights: float
    activations: float

    @property
    def share(self) -> float:
        return self.weights + self.activations


@dataclass
class Outcome:
    verdict: Verdict | None = None
    failure: str = ""  # why there is none, though one was wanted
    too_slow: bool = False  # there is none, since it would take too long unasked
    sources: list[Source] = field(default_factory=list)
    # With a budget:
    chosen: Point | None = None
    measured: list[Point] = field(default_factory=list)
    predicted: list[Point] = field(default_factory=list)


def advice(recipe: Recipe, verdict: Verdict) -> str:
    """What would bring it closer, the cheapest first. Nothing, if it is close already or met its budget."""
    if verdict.kl < CLOSE or recipe.max_kl:
        return ""
    steps = {
        "drop --kv-cache": recipe.kv_cache,
        "use --config accurate": recipe.activations != "none"
        and (recipe.rounding, recipe.activations) != ("compensated", "dynamic"),
        f"add --max-kl {CLOSE * 3 / 4:g}": True,
    }
    return ", or ".join(step for step, helps in steps.items() if helps)
