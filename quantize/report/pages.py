"""The report that goes into every output folder, as JSON and as one self-contained page."""

import importlib.metadata
import shlex
import statistics
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment

from fp8_format.checkpoint.plan import Plan
from fp8_format.errors import printable
from fp8_format.files.text_files import write_json

from ..inputs.data.vision import count_images
from ..job import Job
from ..output.companions import public_name
from ..quality.outcome import Outcome, Point, Source, advice

REPORT = "fp8kit-report"
RECIPE = "fp8kit-recipe.yaml"
_LITTLE_FP8 = 0.5  # of the arithmetic
_GROUPS_SHOWN = 10
_WORST = 5
_STANDS_OUT = 2  # times the median group


@dataclass(frozen=True)
class Measurement:
    """Of one GEMM. Outliers and unreached experts need calibration data."""

    layer: str
    role: str  # the GEMM's label
    unit: str  # the name that ignores it
    weight_error: float
    outlier_ratio: float | None
    unreached_experts: list[int]
    error_left: float = 1.0  # the energy of the weights' error, over that of plain rounding


def worst_units(sources: list[Source]) -> dict[str, float]:
    """With their shares of the error."""
    return {source.unit: source.share for source in sources[:_WORST]}


def worth_ignoring(job: Job, outcome: Outcome) -> dict[str, float]:
    """The worst groups, if they stand out and the result is not good enough already."""
    if not (outcome.sources and outcome.verdict and advice(job.recipe, outcome.verdict)):
        return {}
    typical = statistics.median(source.share for source in outcome.sources)
    return {unit: share for unit, share in worst_units(outcome.sources).items() if share > _STANDS_OUT * typical}


def describe_scheme(plan: Plan) -> str:
    words = str(plan.scheme)
    spared = sum(matrix.name in plan.spared for matrix in plan.quantized)
    if spared and plan.scheme.activations != "none":
        words += f" (16 bits for {spared} of {len(plan.quantized)} projections)"
    if plan.kv_cache:
        words += ", FP8 KV cache"
    return words


def describe_images(job: Job) -> str:
    """To follow the name of the calibration data."""
    words = _with_images(job.samples)
    if job.drawn:
        words += f", and {len(job.drawn)} built-in drawn pictures for the ranges of image tokens"
    return words


def _with_images(samples: list[list[int]]) -> str:
    count = count_images(samples)
    if not count:
        return ""
    return ", with 1 image" if count == 1 else f", with {count} images"


def outcome_rows(job: Job, outcome: Outcome, advise: bool = True) -> list[tuple[str, str]]:
    """For the terminal, the report and the card."""
    if not (job.texts and (verdict := outcome.verdict)):
        if outcome.failure:
            return [("Verdict", f"not measured: {outcome.failure}")]
        return [("Verdict", "not measured; add --verify" if advise else "not measured")]
    origin = job.texts.origin + _with_images(job.texts.held_out)
    rows = [
        ("Verdict", verdict.reading),
        ("Measured", f"{verdict}, on {verdict.tokens:,} unseen tokens of {origin}"),
    ]
    if chosen := outcome.chosen:
        shares = f"{chosen.fp8_activations:.0%} has FP8 activations and {chosen.fp8_weights:.0%} FP8 weights"
        rows.append(("Budget", f"KL {job.recipe.max_kl:g} is met. Of the arithmetic, {shares}"))
        if chosen.fp8_activations < _LITTLE_FP8 and job.plan.scheme.activations != "none":
            left = f"only {chosen.fp8_activations:.0%} of the arithmetic is still in FP8, so expect little more speed"
            rows.append(("Warning", f"{left} than weight-only gives. A larger --max-kl keeps more"))
    if outcome.sources and advise:
        worst, activations = outcome.sources[0], sum(source.activations for source in outcome.sources)
        kinds = f"about {activations:.0%} activations and {1 - activations:.0%} weights"
        rows.append(("Error from", f"{kinds}; most of all {worst.unit}, with {worst.share:.0%}"))
    if advise and (words := advice(job.recipe, verdict)):
        rows.append(("Try next", words))
    return rows


def saved_recipe(job: Job) -> dict[str, Any]:
    """A budget's choice is named in it, so that it needs no second search."""
    recipe = job.recipe
    return (replace(recipe, max_kl=None, verify=True, format=job.plan.dialect) if recipe.max_kl else recipe).as_file()


def write_report(folder: Path, job: Job, measurements: list[Measurement], outcome: Outcome) -> None:
    source, recipe = job.plan.checkpoint.source, saved_recipe(job)
    (folder / RECIPE).write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
    name, adapter = public_name(source), source.adapter and public_name(source.adapter)
    origin = [name]
    if source.revision:
        origin += ["--revision", source.revision]
    if adapter:
        origin += ["--adapter", adapter]
    curve = {key: [point._asdict() for point in getattr(outcome, key)] for key in ("measured", "predicted")}
    report = {
        "model": name,
        "verdict": outcome.verdict and asdict(outcome.verdict),
        "budget": outcome.chosen and {"max_kl": job.recipe.max_kl, "chosen": outcome.chosen._asdict()} | curve,
        "scheme": str(job.plan.scheme),
        "format": job.plan.dialect,
        "source_bytes": source.nbytes,
        "output_bytes": job.plan.nbytes,
        "calibration_tokens": sum(map(len, job.samples)),
        "calibration_images": count_images(job.samples),
        "drawn_pictures": len(job.drawn),
        "ignored": job.ignored_units,
        "notes": job.notes,
        "recipe": recipe,
        "command": shlex.join(["python", "-m", "quantize", "--model", *origin, "--config", RECIPE, "--out", "DIR"]),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "sources": [source._asdict() for source in outcome.sources],
        "worst": worst_units(outcome.sources),
        "measurements": [asdict(measured) for measured in measurements],
    }
    write_json(folder / f"{REPORT}.json", report)
    template = Environment(autoescape=True, finalize=printable).from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    )
    page = template.render(
        report,
        images=describe_images(job),
        charts=_charts(job, outcome.sources),
        rows=outcome_rows(job, outcome),
        plot=_plot(job, outcome),
        advised=worth_ignoring(job, outcome),
    )
    (folder / f"{REPORT}.html").write_text(page, encoding="utf-8")


def _plot(job: Job, outcome: Outcome) -> dict[str, Any] | None:
    """KL against cost, in a box of 400 by 160. Activations and weights make half of the width each."""
    if not outcome.chosen:
        return None
    top = max(job.recipe.max_kl or 0, *(point.kl for point in outcome.measured))

    def place(point: Point) -> tuple[float, float]:
        return round(200 * (2 - point.fp8_activations - point.fp8_weights), 1), round(160 * (1 - point.kl / top), 1)

    points = {"predicted": [*map(place, outcome.predicted)], "measured": [*map(place, outcome.measured)]}
    return points | {
        "chosen": place(outcome.chosen),
        "limit": place(Point(1, 1, job.recipe.max_kl or 0))[1],
        "top": f"{top:.2g}",
    }


def _charts(job: Job, sources: list[Source]) -> dict[str, list[Source]]:
    """The same shares, by title: the largest, and summed by kind of group and by layer."""
    if not sources:
        return {}
    kinds: dict[str, str] = {}
    layers: dict[str, str] = {}
    for index, layer in enumerate(job.plan.inventory.layers):
        for gemm in layer.gemms:
            kinds[gemm.unit], layers[gemm.unit] = gemm.unit.removeprefix(f"{layer.name}."), f"layer {index}"

    def summed(labels: dict[str, str]) -> list[Source]:
        totals = {label: Source(label, 0.0, 0.0) for label in labels.values()}
        for unit, weights, activations in sources:
            total = totals[labels[unit]]
            totals[total.unit] = Source(total.unit, total.weights + weights, total.activations + activations)
        return [*totals.values()]

    return {"The largest groups": sources[:_GROUPS_SHOWN], "By kind": summed(kinds), "By layer": summed(layers)}
