"""Quantize a Hugging Face language model to FP8. Flags override the recipe."""

import argparse
import os
import shlex
import shutil
import sys
import time

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.process.command import Parser

from .compat.engines import findings
from .compat.finding import ENGINES
from .job import prepare
from .output.staging import resolve_destination
from .recipe import built_in_recipes, load_recipe
from .report.summary import describe_measurements, describe_outcome, describe_plan, describe_verdicts
from .report.usage import NOT_SERVED


def serve_command(parser: Parser) -> str:
    """In the user's own spelling, but naming this Python where the environment may not be activated."""
    python = shlex.quote(sys.executable)
    if not parser.is_subcommand:
        return f"{python} -m serve --model"
    return "fp8kit serve" if shutil.which("fp8kit") else f"{python} -m fp8kit serve"


def main() -> None:
    parser = Parser("quantize", __doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="ID_OR_DIR", help="a hub id or a folder, of a model or a LoRA adapter")
    add("--adapter", metavar="ID_OR_DIR", help="a LoRA adapter to merge into the model")
    add("--out", default="out", metavar="DIR", help="the output folder (default: out)")
    add("--config", default="dynamic", metavar="NAME_OR_FILE", help=f"{', '.join(built_in_recipes())}, or a YAML file")
    add("--ignore", nargs="+", action="extend", metavar="PATTERN", help="names, globs or re:REGEX to leave unquantized")
    add("--calibration", metavar="FILE_OR_DATASET", help="default: the built-in corpus")
    add("--calibration-split", metavar="NAME", help="of a dataset (default: train)")
    add("--calibration-config", metavar="NAME", help="of a dataset that has several")
    add("--samples", type=int, metavar="N", help="calibration samples (default: 64)")
    add("--max-length", type=int, metavar="N", help="tokens in a sample, at most, beside its images (default: 512)")
    add("--text-column", metavar="NAME", help="the column to calibrate on")
    add("--keep-worst", type=int, metavar="N", help="leave the N most damaging fused groups in 16 bits")
    add("--max-kl", metavar="NATS", help="compensate, then spare the worst groups, until the KL is at most this")
    add("--verify", action=argparse.BooleanOptionalAction, help="measure the result (default: where that is quick)")
    add("--kv-cache", action="store_true", default=None, help="calibrate scales for an FP8 KV cache")
    add("--format", metavar="compressed-tensors|fp8", help="default: compressed-tensors, or fp8 for blocks")
    add("--revision", help="of a hub model")
    add("--device", default="auto", help="where to calibrate: cpu, cuda, cuda:1, ... (default: a GPU if there is one)")
    add("--dry-run", action="store_true", help="show the plan; fetch no weights and write nothing")
    add("--overwrite", action="store_true", help="replace fp8kit's output for another model")
    options = vars(parser.parse_args())
    out = options.pop("out")
    request = {key: options.pop(key) for key in ("model", "adapter", "revision", "device", "overwrite", "dry_run")}

    started = time.monotonic()
    job = prepare(out=resolve_destination(out), recipe=load_recipe(**options), **request)
    if request["dry_run"]:
        print(describe_plan(job, whole=True), "Nothing was written.", sep="\n")
        return
    from .pipeline import run

    job, measurements, outcome = run(job)
    try:
        print(
            describe_outcome(job, outcome),
            describe_plan(job, whole=False),
            f"Done in {time.monotonic() - started:.0f} s.",
            sep="\n",
        )
        print(describe_measurements(job, measurements, outcome))
        print(describe_verdicts(findings(open_checkpoint(job.out)), [*ENGINES]))
        if outcome.too_slow:
            print("\nMeasure it with:\n ", parser.prog, shlex.join(["--verify", *sys.argv[1:]]))
        if job.plan.inventory.model_type not in NOT_SERVED:
            print("\nServe it with:\n ", serve_command(parser), shlex.quote(os.path.join(out, "")))
    except BaseException as error:
        error.add_note(f"{job.out} is complete")
        raise
