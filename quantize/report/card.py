"""The model card: where the checkpoint came from, under which licence, how good it is, and how to serve it."""

import contextlib
import html
import re

import yaml

from fp8_format.errors import Fp8KitError, printable
from fp8_format.files.companions import needed_files, public_name
from fp8_format.files.source import Source, is_legal
from fp8_format.files.text_files import read_text

from ..job import Job
from ..quality.outcome import Outcome
from .pages import RECIPE, REPORT, describe_scheme, outcome_rows

_CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
LINKS = (
    f"\n[The report]({REPORT}.html) has each layer's error, and [the recipe]({RECIPE}) makes this checkpoint again,\n"
    "from the same model and data.\n"
)


def write_card(job: Job, outcome: Outcome) -> str:
    source = job.plan.checkpoint.source
    name, adapter = public_name(source), source.adapter and public_name(source.adapter)
    own, adapters = _metadata(source), _metadata(source.adapter) if source.adapter else {}
    metadata = {key: value for key, value in (adapters | own).items() if key in _CARRIED}
    if len(licences := sorted({*_listed(own.get("license")), *_listed(adapters.get("license"))})) > 1:
        metadata["license"] = licences
    if bases := [name] if source.on_hub else [*filter(_HUB_ID.fullmatch, _listed(own.get("base_model")))]:
        relation = "quantized" if source.on_hub and not adapter else "merge" if len(bases) > 1 else "finetune"
        metadata |= {"base_model": bases if len(bases) > 1 else bases[0], "base_model_relation": relation}
    metadata |= {"library_name": "transformers", "tags": ["fp8", "fp8kit", job.plan.dialect]}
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
    table = "\n".join(f"| {label} | {_plain(text)} |" for label, text in rows)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {_plain(name)} in FP8\n\n"
        f"| | |\n|---|---|\n{table}\n\nTo serve it over the OpenAI API:\n\n"
        "```sh\nfp8kit serve FOLDER_OR_HUB_ID\n```\n\n"
        f"`fp8kit check FOLDER_OR_HUB_ID` says which other engines can load it.\n{LINKS}"
    )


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


def _plain(text: str) -> str:
    return re.sub(r"([|\[\]*`\\])", r"\\\1", html.escape(printable(text), quote=False))
