"""The report that goes into every output folder, as JSON and as one self-contained page."""

import importlib.metadata
import math
import shlex
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment

from fp8_format.errors import printable
from fp8_format.files.text_files import write_json

from ..job import Job

REPORT = "fp8kit-report"
RECIPE = "fp8kit-recipe.yaml"
_MAPS = {
    "damage": ("Damage", "How much rounding this GEMM alone, weights and inputs, changes the layer's output."),
    "weight_error": ("Weight error", "The relative error that the rounded weights cause in the GEMM's own output."),
    "outlier_ratio": ("Activation outliers", "The largest input, over the typical channel's root mean square."),
}


@dataclass(frozen=True)
class Measurement:
    """Of one GEMM. The last three need calibration data."""

    layer: str
    role: str  # the GEMM's label
    unit: str  # the name that ignores it
    weight_error: float
    damage: float | None
    outlier_ratio: float | None
    unreached_experts: list[int]


def worst_units(measurements: list[Measurement], count: int = 5) -> dict[str, float]:
    """By damage where there was data, and otherwise by weight error."""
    parts = defaultdict(list)
    for measured in measurements:
        parts[measured.unit].append(measured.weight_error if measured.damage is None else measured.damage)
    totals = {unit: math.hypot(*values) for unit, values in parts.items()}
    return dict(sorted(totals.items(), key=lambda item: -item[1])[:count])


def write_report(folder: Path, job: Job, measurements: list[Measurement]) -> None:
    source, recipe = job.plan.checkpoint.source, job.recipe.as_file()
    (folder / RECIPE).write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
    revision = ["--revision", source.revision] if source.revision else []
    report = {
        "model": source.name,
        "scheme": str(job.plan.scheme),
        "format": job.plan.dialect,
        "source_bytes": source.nbytes,
        "output_bytes": job.plan.nbytes,
        "calibration_tokens": sum(map(len, job.samples)),
        "ignored": job.ignored_units,
        "notes": job.notes,
        "recipe": recipe,
        "command": shlex.join(
            ["python", "-m", "quantize", "--model", source.name, *revision, "--config", RECIPE, "--out", "DIR"]
        ),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "worst": worst_units(measurements),
        "measurements": [asdict(measured) for measured in measurements],
    }
    write_json(folder / f"{REPORT}.json", report)
    template = Environment(autoescape=True, finalize=printable).from_string(
        Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    )
    layers = [layer.name for layer in job.plan.inventory.layers]
    titles = {gemm.label: gemm.title for gemm in job.plan.inventory.gemms}
    maps = list(filter(None, (_heat_map(field, layers, [*titles], measurements) for field in _MAPS)))
    page = template.render(report, maps=maps, titles=titles.values())
    (folder / f"{REPORT}.html").write_text(page, encoding="utf-8")


def _heat_map(
    field: str, layers: list[str], labels: list[str], measurements: list[Measurement]
) -> dict[str, Any] | None:
    """Shades run from the least value to the greatest, on a log scale."""
    cells = {(measured.layer, measured.role): (measured.unit, getattr(measured, field)) for measured in measurements}
    logs = [math.log(value) for _, value in cells.values() if value]
    if not logs:
        return None
    least, span = min(logs), max(max(logs) - min(logs), math.log(2))

    def cell(layer: str, label: str) -> dict[str, Any]:
        if (layer, label) not in cells:
            return {"text": "16-bit", "name": layer, "heat": 0}
        unit, value = cells[layer, label]
        text = "-" if value is None else f"{value:,.0f}x" if field == "outlier_ratio" else f"{value:.2%}"
        return {"text": text, "name": unit, "heat": round((math.log(value) - least) / span, 2) if value else 0}

    title, meaning = _MAPS[field]
    return {"title": title, "meaning": meaning, "rows": [[cell(layer, label) for label in labels] for layer in layers]}
