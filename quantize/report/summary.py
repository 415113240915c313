"""What the command prints: the plan, and after a run what came of it."""

import re
import shlex
from collections import defaultdict

from fp8_format.errors import printable, some
from fp8_format.models.inventory import REASONS, UNLOADED, in_any

from ..compat.finding import ENGINES, Finding, about, verdict
from ..job import Job
from ..output.companions import left_behind
from ..quality.outcome import Outcome
from .pages import REPORT, Measurement, describe_images, describe_scheme, outcome_rows, worth_ignoring

_SHOWN = 300  # characters of the first sample: enough to get past a chat template's own system prompt


def size(nbytes: float) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def table(rows: list[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<13}{printable(text)}" for label, text in rows)


def describe_plan(job: Job, whole: bool) -> str:
    plan, checkpoint = job.plan, job.plan.checkpoint
    inventory = checkpoint.inventory
    ignored = job.ignored_units
    rows = [
        ("Model", f"{checkpoint.source.name} ({inventory.model_type}, {len(inventory.layers)} layers)"),
        ("Scheme", describe_scheme(plan)),
        ("Format", plan.dialect),
        ("FP8", f"{len(plan.quantized)} of {len(inventory.projections)} projections"),
        ("Ignored", some(ignored, len(ignored) if whole else 4) or "none"),
        *_kept_rows(job, whole),
    ]
    if job.samples:
        data = (job.recipe.calibration or job.recipe.data_name) + describe_images(job)
        rows.append(("Calibration", f"{len(job.samples)} samples, {sum(map(len, job.samples)):,} tokens, from {data}"))
        ellipsis = "..." if len(job.first_sample) > _SHOWN else ""
        rows.append(("First sample", repr(job.first_sample[:_SHOWN]) + ellipsis))
    if job.recipe.max_kl and whole:
        rows.append(("Budget", f"KL {job.recipe.max_kl:g}: the run will choose what more stays in 16 bits"))
    rows += [("Size", f"{size(checkpoint.source.nbytes)} -> {size(plan.nbytes)}"), ("Output", str(job.out))]
    if behind := left_behind(checkpoint.source):
        rows.append(("Left behind", f"{some(behind, len(behind) if whole else 8)}: the model does not need them"))
    return table(rows + [("Note", note) for note in job.notes])


def _kept_rows(job: Job, whole: bool) -> list[tuple[str, str]]:
    """What is never quantized, by reason. Norms and biases go without saying."""
    inventory, by_reason = job.plan.inventory, defaultdict(list)
    for matrix in inventory.unquantized:
        by_reason[matrix.reason].append(matrix.name)
    for name, reason in inventory.reasons.items():
        by_reason[reason].append(name.removesuffix(".weight"))
    by_reason[REASONS["tower"]] = [
        tower for tower in inventory.towers if any(in_any(name, (tower,)) for name in job.plan.checkpoint.entries)
    ]
    by_reason.pop(UNLOADED, None)
    rows = [("16 bits", f"{patterns(names)}: {reason}") for reason, names in by_reason.items() if names]
    rows = rows if whole else [("16 bits", "embeddings, norms, the head, routers and the like; --dry-run lists them")]
    if inventory.unloaded:
        carried = patterns(sorted(inventory.unloaded), None if whole else 3)
        rows.append(("Carried over", f"{carried}: {UNLOADED}"))
    return rows


def patterns(names: list[str], shown: int | None = None) -> str:
    """Names that differ only in their numbers become one, with a star."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name.split("."))
    columns = (zip(*group, strict=True) for group in alike.values())
    merged = [".".join(parts[0] if len({*parts}) == 1 else "*" for parts in group) for group in columns]
    return some(merged, shown or len(merged))


def describe_outcome(job: Job, outcome: Outcome) -> str:
    return table(outcome_rows(job, outcome)) + "\n"


def describe_measurements(job: Job, measurements: list[Measurement], outcome: Outcome) -> str:
    lines = [""]
    if worst := worth_ignoring(job, outcome):
        lines.append("Groups that stand out, by their share of the error:")
        lines += [f"  {value:6.2%}  {unit}" for unit, value in worst.items()]
        lines += ["To leave them in 16 bits:", f"  --ignore {shlex.join([*job.recipe.ignore, *job.kept, *worst])}"]
    by_unit = {measurement.unit: measurement.unreached_experts for measurement in measurements}
    unreached = [f"{unit}.{expert}" for unit, experts in by_unit.items() for expert in experts]
    if unreached:
        static = job.plan.scheme.activations == "static"
        policy = "takes the largest input scale of its layer" if static else "has its weights rounded to nearest"
        lines.append(f"Calibration never reached {some(unreached)}: each {policy}.")
    return "\n".join(map(printable, [*lines, f"Report: {job.out / REPORT}.html"]))


def describe_verdicts(findings: list[Finding], engines: list[str]) -> str:
    lines = ["", "In other engines, by the rules of these versions:"]
    for engine in engines:
        lines.append(f"  {ENGINES[engine]:<21}{verdict(engine, findings)}")
        lines += [f"    {printable(str(finding))}" for finding in about(engine, findings)]
    return "\n".join(lines)
