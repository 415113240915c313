"""The model card: where the checkpoint came from, under which licence, how good it is, and how to serve it."""

import contextlib
import re

import yaml

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.files.source import Source, is_legal
from fp8_format.files.text_files import read_text

from ..compat.engines import ENGINES, findings
from ..job import Job
from ..output.companions import needed_files, public_name
from ..quality.outcome import Outcome
from .markdown import plain
from .pages import RECIPE, REPORT, describe_scheme, outcome_rows
from .usage import FIRST_LINE, FIRST_LINE_IF_NOT_SERVED, LAST_LINE, describe_usage, working_engines

_CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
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
    licence = _licence(own, [each for each in files if not each.endswith(".adapter")]) or "none was found with it"
    further = _licence(adapters, [each for each in files if each.endswith(".adapter")])
    rows = [
        ("Base model", f"{name}, with the adapter {adapter} merged" if adapter else name),
        ("Licence", f"as the base model's: {licence}" + f"; and the adapter's: {further}" * bool(further)),
        ("Scheme", f"{describe_scheme(job.plan)}, as {job.plan.dialect}"),
        ("Calibration", job.recipe.data_name if job.samples else "none"),
        *outcome_rows(job, outcome, advise=False),
    ]
    table = "\n".join(f"| {label} | {plain(text)} |" for label, text in rows)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {plain(name)} in FP8\n\n"
        f"| | |\n|---|---|\n{table}\n\n{describe_usage(written, found)}{LINKS}"
    )


def converted_card(card: bytes, written: Checkpoint) -> bytes:
    """The source's card, in whatever encoding, with what it says of engines made true of the new checkpoint."""
    found = findings(written)
    card = card.replace(LINKS.encode(), b"")  # the report stays behind
    start = max(card.find(line.encode()) for line in (FIRST_LINE, FIRST_LINE_IF_NOT_SERVED))
    stop = card.rfind(LAST_LINE.encode())
    if 0 <= start < stop:
        card = card[:start] + describe_usage(written, found).encode() + card[stop + len(LAST_LINE) :]
    if front := re.match(rb"\s*---\s*\n.*?\n---", card, re.DOTALL):
        refusing = b"|".join(engine.encode() for engine in ENGINES if engine not in working_engines(found))
        mention = rb"(?m)^(library_name:| *-) *[\"']?(%b)[\"']? *\r?\n" % refusing
        card = re.sub(mention, b"", front[0]) + card[front.end() :]
    return card


def _licence(metadata: dict[str, object], files: list[str]) -> str:
    return ", ".join([*_listed(metadata.get("license_name") or metadata.get("license")), *files])


def _listed(value: object) -> list[str]:
    return [str(each) for each in (value if isinstance(value, list) else [value]) if each]


def _metadata(source: Source) -> dict[str, object]:
    """The front matter of the source's own card. No checkpoint is worth losing over a card that cannot be read."""
    with contextlib.suppress(Fp8KitError, OSError, yaml.YAMLError, RecursionError):
        front = (card := source.card()) and re.match(r"\s*---\s*\n(.*?)\n---", read_text(card), re.DOTALL)
        if isinstance(values := front and yaml.load(front[1], yaml.BaseLoader), dict):
            return values
    return {}
