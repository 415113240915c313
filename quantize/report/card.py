"""The model card: where the checkpoint came from, under which licence, how good it is, and how to serve it."""

import contextlib
import re

import yaml

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS
from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.files.source import Source, is_legal
from fp8_format.files.text_files import read_text

from ..compat.engines import findings
from ..compat.finding import ENGINES
from ..job import Job
from ..output.companions import needed_files, public_name
from ..quality.outcome import Outcome
from .markdown import plain
from .pages import RECIPE, REPORT, describe_images, describe_scheme, outcome_rows
from .usage import FIRST_LINE, FIRST_LINE_IF_NOT_SERVED, LAST_LINE, describe_usage, working_engines

_CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_OUR_TAG = re.compile(rb"(?m)^( *- )fp8kit(\r?\n)(?:\1(?:fp8|compressed-tensors)\2)?")  # and the dialect's after it
LINKS = (
    f"\n[The report]({REPORT}.html) has each layer's error, and [the recipe]({RECIPE}) makes this checkpoint again,\n"
    "from the same model and data.\n"
)


def write_card(job: Job, outcome: Outcome, written: Checkpoint) -> str:
    source = job.plan.checkpoint.source
    name, adapter = public_name(source), source.adapter and public_name(source.adapter)
    own, adapters = _metadata(source), _metadata(source.adapter) if source.adapter else {}
    metadata = {key: value for key, value in (adapters | own).items() if key in _CARRIED}
    if len(licences := sorted({*_listed(own.get("license")), *_listed(adapters.get("license"))})) > 1:
        metadata["license"] = licences
    if bases := [name] if source.on_hub else [*filter(_HUB_ID.fullmatch, _listed(own.get("base_model")))]:
        relation = "quantized" if source.on_hub and not adapter else "merge" if len(bases) > 1 else "finetune"
        metadata |= {"base_model": bases if len(bases) > 1 else bases[0], "base_model_relation": relation}
    found = findings(written)
    if engines := working_engines(found):
        metadata["library_name"] = engines[0]
    metadata["tags"] = ["fp8", "fp8kit", job.plan.dialect, *engines]
    files = [*filter(is_legal, needed_files(source))]
    licence = _licence(own, [file for file in files if not file.endswith(".adapter")]) or "none was found with it"
    if further := _licence(adapters, [file for file in files if file.endswith(".adapter")]):
        licence += f"; and the adapter's: {further}"
    rows = [
        ("Base model", f"{name}, with the adapter {adapter} merged" if adapter else name),
        ("Licence", f"as the base model's: {licence}"),
        ("Scheme", _scheme(job.plan)),
        ("Calibration", job.recipe.data_name + describe_images(job) if job.samples else "none"),
        *outcome_rows(job, outcome, advise=False),
    ]
    table = "\n".join(_row(label, text) for label, text in rows)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {plain(name)} in FP8\n\n"
        f"| | |\n|---|---|\n{table}\n\n{describe_usage(written, found)}{LINKS}"
    )


def converted_card(card: bytes, plan: Plan, written: Checkpoint, same_values: bool) -> bytes:
    """The source's card, in whatever encoding, with what we wrote in it made true of the new checkpoint."""
    found = findings(written)
    card = card.replace(LINKS.encode(), b"")  # the report stays behind
    start = max(card.find(line.encode()) for line in (FIRST_LINE, FIRST_LINE_IF_NOT_SERVED))
    stop = card.rfind(LAST_LINE.encode())
    if 0 <= start < stop:
        card = card[:start] + describe_usage(written, found).encode() + card[stop + len(LAST_LINE) :]
    front = re.match(rb"\s*---\s*\n.*?\n---", card, re.DOTALL)
    if not front:
        return card
    metadata, body = front[0], card[front.end() :]
    untrue = {*ENGINES} - {*working_engines(found)}
    if plan.dialect != COMPRESSED_TENSORS:
        untrue.add(COMPRESSED_TENSORS)
    mention = rb"(?m)^(library_name:| *-) *[\"']?(%b)[\"']? *\r?\n" % "|".join(untrue).encode()
    metadata = re.sub(mention, b"", metadata)
    if not _OUR_TAG.search(metadata):
        return metadata + body
    metadata = _OUR_TAG.sub(rb"\1fp8kit\2\1%b\2" % plan.dialect.encode(), metadata)
    body = _with_row(body, "Scheme", _scheme(plan))
    if not same_values:
        body = _with_row(body, "Verdict", "not measured since it was converted, which changed its values")
        body = re.sub(rb"(?m)^\| (Measured|Budget|Warning) \|.*\n", b"", body)
    return metadata + body


def _with_row(card: bytes, label: str, text: str) -> bytes:
    return re.sub(rb"(?m)^\| %b \|.*\|" % label.encode(), lambda _: _row(label, text).encode(), card, count=1)


def _row(label: str, text: str) -> str:
    return f"| {label} | {plain(text)} |"


def _scheme(plan: Plan) -> str:
    return f"{describe_scheme(plan)}, as {plan.dialect}"


def _licence(metadata: dict[str, object], files: list[str]) -> str:
    return ", ".join([*_listed(metadata.get("license_name") or metadata.get("license")), *files])


def _listed(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item]


def _metadata(source: Source) -> dict[str, object]:
    """The front matter of the source's own card. No checkpoint is worth losing over a card that cannot be read."""
    with contextlib.suppress(Fp8KitError, OSError, yaml.YAMLError, RecursionError):
        front = (card := source.card()) and re.match(r"\s*---\s*\n(.*?)\n---", read_text(card), re.DOTALL)
        if isinstance(values := front and yaml.load(front[1], yaml.BaseLoader), dict):
            return values
    return {}
