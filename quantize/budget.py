"""Meets --max-kl at the least cost: it spares the activations or the whole of the groups that gain most by it."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from itertools import accumulate
from typing import NamedTuple

from fp8_format.checkpoint.plan import Plan
from fp8_format.errors import Fp8KitError

from .job import Job
from .quality.allowance import weights_used
from .quality.outcome import Effects, Outcome, Point, Verdict
from .quality.sources import error_sources, rounds_activations

_MARGIN = 1.5  # standard errors, so that other text of the kind meets the budget too
_NEAR_ENOUGH = 0.95  # of the budget: measuring is noisier than what a further search would gain
_LEAST_GAIN = 0.03  # of the arithmetic: less is not worth another trial
_BYTES_PRICE = 0.25  # of a share of the weights in 16 bits, where that share of the arithmetic costs 1
_MOST_TRIALS, _MOST_FAILURES = 4, 8

Measure = Callable[[Container[str], Iterable[str]], Verdict]  # as if these projections were spared, and those ignored


class Step(NamedTuple):
    unit: str
    weights: bool  # otherwise its activations alone
    effect: float  # the KL that it is predicted to remove
    share: float  # of the arithmetic
    cost: float  # the FP8 arithmetic that is lost, and the price of the bytes that are added

    @property
    def worth(self) -> float:
        return self.effect / self.cost


class Budget:
    """A choice is a number of steps."""

    def __init__(self, job: Job, effects: Effects) -> None:
        self._job, self._effects, self._limit = job, effects, job.recipe.max_kl or 0.0
        self._steps = _steps(job.plan, effects, weights_last=job.recipe.equalise)
        self._cheap = len(self._steps) - 1  # so many can be tried without writing again
        if job.recipe.equalise:  # a group's original weights do not fit its equalised neighbours
            self._cheap = sum(not step.weights for step in self._steps)
        self._left = [
            *accumulate(
                (step.effect for step in self._steps), float.__sub__, initial=sum(step.effect for step in self._steps)
            )
        ]
        self._steps.pop()  # something must stay in FP8
        self._tried: dict[int, Verdict] = {}
        self._chosen = 0

    def revise(self, measure: Measure) -> Job:
        """The job to carry out. `measure` judges the tensors that were last written.

        It meets the budget, unless it equalises and ignores more than they do: then it must be written and revised.
        """
        if self._chosen > self._cheap:
            self._tried[self._chosen] = measure((), ())
            if self._passes(self._chosen):
                return self._job_for(self._chosen)
        while len(self._steps) not in self._tried or self._passes(len(self._steps)):
            count = self._next()
            if count is None or count > self._cheap:
                self._chosen = min(filter(self._passes, self._tried)) if count is None else count
                return self._job_for(self._chosen)
            plan = self._job_for(count).plan
            self._tried[count] = measure(plan.spared, plan.ignored - self._job.plan.ignored)
        raise Fp8KitError(self._refusal(measure))

    def outcome(self) -> Outcome:
        verdict, counts = self._tried[self._chosen], sorted(self._tried)
        predicted = [self._point(count, self._predict(count)) for count in range(len(self._steps) + 1)]
        measured = [self._point(count, self._tried[count].kl) for count in counts]
        sources = error_sources(self._job_for(self._chosen).plan, self._effects)
        chosen = self._point(self._chosen, verdict.kl)
        return Outcome(verdict, sources=sources, chosen=chosen, measured=measured, predicted=predicted)

    def _bound(self, count: int) -> float:
        return _with_margin(self._tried[count])

    def _passes(self, count: int) -> bool:
        return self._bound(count) <= self._limit

    def _next(self) -> int | None:
        """The choice to try, between the nearest that failed and passed. None if the best so far is good enough."""
        last = len(self._steps)
        high = min(filter(self._passes, self._tried), default=last + 1)
        low = max((count for count in self._tried if count < high), default=-1)
        if high <= last and (
            high == low + 1 or self._bound(high) > _NEAR_ENOUGH * self._limit or len(self._tried) >= _MOST_TRIALS
        ):
            return None
        wanted = self._wanted(low, high)
        count = next((count for count in range(low + 1, high) if self._left[count] <= wanted), high - 1)
        if high <= last and count and sum(step.share for step in self._steps[count:high]) < _LEAST_GAIN:
            return None
        if len(self._tried) >= _MOST_FAILURES:
            count = last
        return min(count, self._cheap) if low < self._cheap else count

    def _wanted(self, low: int, high: int) -> float:
        """The predicted KL at which the measured one should just pass, by the trials on either side."""
        aim = (1 + _NEAR_ENOUGH) / 2 * self._limit
        known = [(self._left[count], self._bound(count)) for count in (low, high) if count in self._tried]
        if not known:
            return aim
        (left, bound), (least_left, least_bound) = [*known, (0.0, 0.0)][:2]
        if bound == least_bound:
            return left
        return least_left + (aim - least_bound) / (bound - least_bound) * (left - least_left)

    def _predict(self, count: int) -> float:
        """The ranking's own figures, scaled to the measurement that spared the least."""
        least = min(self._tried)
        return max(self._left[count], 0) / (self._left[least] or 1) * self._tried[least].kl

    def _point(self, count: int, kl: float) -> Point:
        plan, taken = self._job.plan, {(step.unit, step.weights) for step in self._steps[:count]}
        shares = {unit: share for unit, share in _shares(plan).items() if (unit, True) not in taken}
        rounded = (
            share for unit, share in shares.items() if (unit, False) not in taken and rounds_activations(plan, unit)
        )
        return Point(sum(rounded), sum(shares.values()), kl)

    def _job_for(self, count: int) -> Job:
        """Its recipe names the groups, and so gives the same checkpoint with no search."""
        job, units = self._job, self._job.plan.inventory.units
        whole = [step.unit for step in self._steps[:count] if step.weights]
        spared = [step.unit for step in self._steps[:count] if step.unit not in whole]
        ignored, unrounded = ({matrix.name for unit in names for matrix in units[unit]} for names in (whole, spared))
        plan = replace(job.plan, ignored=job.plan.ignored | ignored, spared=job.plan.spared | unrounded)
        recipe = replace(
            job.recipe, ignore=(*job.recipe.ignore, *whole), keep_activations=(*job.recipe.keep_activations, *spared)
        )
        return replace(job, plan=plan, recipe=recipe)

    def _refusal(self, measure: Measure) -> str:
        def least(verdict: Verdict) -> str:
            return f"{float(Context(2, ROUND_CEILING).create_decimal(_with_margin(verdict))):g}"

        if self._job.recipe.equalise:
            weights_alone = self._tried[self._cheap]
        else:
            dense = {matrix.name for matrix in self._job.plan.quantized if matrix.kind != "expert"}
            weights_alone = measure(dense, ())
        reachable = (
            f"{least(self._tried[len(self._steps)])} with nearly all in 16 bits, "
            f"or {least(weights_alone)} with every weight in FP8"
        )
        remedy = "raise it, or drop --kv-cache" if self._job.plan.kv_cache else "raise it"
        failed = f"--max-kl {self._limit:g} cannot be met, and nothing was written"
        return f"{failed}. It could meet {reachable}: {remedy}"


def _with_margin(verdict: Verdict) -> float:
    return verdict.kl + _MARGIN * (verdict.kl_error or 0)


def _shares(plan: Plan) -> dict[str, float]:
    """Each quantized unit's share of the arithmetic of all projections."""
    inventory, work = plan.inventory, weights_used(plan.inventory)
    total = sum(work.values())
    return {unit: count / total for unit, count in work.items() if inventory.units[unit][0].name not in plan.ignored}


def _steps(plan: Plan, effects: Effects, weights_last: bool) -> list[Step]:
    """The best first. Experts are spared whole or not at all, since vLLM refuses them with FP8 weights alone."""
    units, steps = plan.inventory.units, []
    sizes = {unit: sum(matrix.rows * matrix.columns for matrix in matrices) for unit, matrices in units.items()}
    price = _BYTES_PRICE / sum(sizes.values())
    for unit, share in _shares(plan).items():
        weights = Step(unit, True, effects.get((unit, "weights"), 0.0), share, price * sizes[unit])
        activations = Step(unit, False, effects.get((unit, "activations"), 0.0), share, share)
        if not rounds_activations(plan, unit):
            steps.append(weights)
        elif units[unit][0].kind != "expert" and (weights_last or activations.worth >= weights.worth):
            steps += [activations, weights]
        else:  # 16-bit weights cannot have FP8 activations, so both go at once
            steps.append(Step(unit, True, weights.effect + activations.effect, share, weights.cost + activations.cost))
    return sorted(steps, key=lambda step: (weights_last and step.weights, -step.worth))
