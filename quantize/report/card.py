"""The model card: where the checkpoint came from, under which licence, how good it is, and how to serve it."""

import contextlib
import html
import re

import yaml

from fp8_format.errors import Fp8KitError, printable
from fp8_format.files.companions import CARD, needed_files, public_name
from fp8_format.files.source import Source
from fp8_format.files.text_files import read_text

from ..job import Job
from ..quality.outcome import Outcome
from .pages import RECIPE, REPORT, outcome_rows

_CARRIED = ("license", "license_name", "license_link", "language", "pipeline_tag")


def write_card(job: Job, outcome: Outcome) -> str:
    source = job.plan.checkpoint.source
    name, adapter = public_name(source), source.adapter
    carried = {key: value for key, value in _metadata(source).items() if key in _CARRIED}
    origin = (
        {"base_model": name, "base_model_relation": "finetune" if adapter else "quantized"} if source.on_hub else {}
    )
    metadata = carried | origin | {"library_name": "transformers", "tags": ["fp8", "fp8kit", job.plan.dialect]}
    files = [each for each in needed_files(source) if each.lower().startswith(("licen", "copying", "use_policy"))]
    licence = ", ".join([*filter(None, [str(carried.get("license_name") or carried.get("license") or "")]), *files])
    rows = [
        ("Base model", f"{name}, with the adapter {adapter} merged" if adapter else name),
        ("Licence", f"as the base model's: {licence or 'its folder states none'}"),
        ("Scheme", f"{job.plan.scheme}{', FP8 KV cache' * job.plan.kv_cache}, as {job.plan.dialect}"),
        ("Calibration", job.recipe.data_name if job.samples else "none"),
        *outcome_rows(job, outcome, advise=False),
    ]
    table = "\n".join(f"| {label} | {_plain(text)} |" for label, text in rows)
    return (
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {_plain(name)} in FP8\n\n"
        f"| | |\n|---|---|\n{table}\n\nTo serve it over the OpenAI API:\n\n"
        "```sh\nfp8kit serve FOLDER_OR_HUB_ID\n```\n\n"
        f"`fp8kit check FOLDER_OR_HUB_ID` says which other engines can load it. [The report]({REPORT}.html) has\n"
        f"each layer's error, and [the recipe]({RECIPE}) makes this checkpoint again.\n"
    )


def _metadata(source: Source) -> dict[str, object]:
    """The front matter of the source's own card. No checkpoint is worth losing over a card that cannot be read."""
    with contextlib.suppress(Fp8KitError, OSError, yaml.YAMLError, RecursionError):
        if source.snapshot and CARD in source.snapshot.names:
            source.snapshot.fetch([CARD])
        front = re.match(r"\s*---\s*\n(.*?)\n---", read_text((source.snapshot or source).folder / CARD), re.DOTALL)
        if isinstance(values := front and yaml.load(front[1], yaml.BaseLoader), dict):
            return values
    return {}


def _plain(text: str) -> str:
    return re.sub(r"([|\[\]*`\\])", r"\\\1", html.escape(printable(text), quote=False))
