"""Turns a request into a plan. Every mistake that can be found before the work is found here."""

import contextlib
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from fp8_format.checkpoint.dialects import COMPRESSED_TENSORS, find_quant_config
from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.files.hub import HubError
from fp8_format.files.source import Source, open_source
from fp8_format.files.text_files import read_json_object
from fp8_format.models.choice import read_limits
from fp8_format.models.inventory import CONV1D, Matrix
from fp8_format.models.tokenizer import Tokenizer, find_vocabulary, load_backend
from fp8_format.process.heap import keep_few_kernels

from .calibration.samples import drawn_samples, load_samples, without_drawn
from .compat.quirks import respellings
from .compat.vllm_blocks import block_obstacles, dialect_for_blocks
from .ignore import resolve_ignore
from .inputs.adapters.merge import merge, open_fine_tune
from .inputs.data.vision import Vision
from .output.staging import check_destination, resolve_destination
from .quality.allowance import allowed_seconds, allowed_tokens
from .quality.outcome import Outcome
from .quality.texts import Texts, choose_texts
from .recipe import Recipe

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    plan: Plan
    recipe: Recipe
    samples: list[list[int]]  # token ids; empty when the recipe needs no data
    out: Path
    device: str
    overwrite: bool
    notes: list[str]
    first_sample: str  # as text. It is no note, since those are published and the data may be private
    kept: tuple[str, ...] = ()  # the units that --keep-worst chose
    texts: Texts | None = None  # if the result is to be measured
    drawn: list[list[int]] = field(default_factory=list)  # samples with pictures made by code, for the ranges alone
    vision: Vision | None = None

    @property
    def ignored_units(self) -> list[str]:
        return [name for name, unit in self.plan.inventory.units.items() if unit[0].name in self.plan.ignored]


def prepare(
    model: str | os.PathLike[str] | Source,
    out: str | os.PathLike[str],
    recipe: Recipe,
    revision: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    dry_run: bool = False,
    adapter: str | os.PathLike[str] | None = None,
) -> Job:
    if recipe.calibrates:
        keep_few_kernels()
    source, lora = open_fine_tune(model, adapter, revision, headers_only=dry_run)
    if found := find_quant_config(source):
        if lora:
            cause = f"cannot be merged into {source.name}, which is already quantized"
            raise lora.refusal(cause, "give the 16-bit base as the model, and the adapter as --adapter")
        raise Fp8KitError(f"{source.name} is already quantized (see its {found[0]}): start from the 16-bit model")
    limits = read_limits(source.config)
    destination = resolve_destination(out)
    check_destination(destination, source, overwrite)
    if recipe.ignore and source.on_hub and not dry_run:  # a typo should not cost the download
        headers = open_source(source.name, source.revision, headers_only=True)
        with contextlib.suppress(HubError):
            resolve_ignore(recipe.ignore, Checkpoint(headers).inventory, [*headers.entries])
    if lora:
        source = merge(source, lora)
        limits = read_limits(source.config)
    samples: list[list[int]] = []
    notes: list[str] = []
    first_sample = ""
    drawn: list[list[int]] = []
    texts = vision = None
    if recipe.calibrates or recipe.verifies:
        tokenizer = Tokenizer(source)
        vision = Vision(source, tokenizer, limits.context)
        if recipe.calibrates:
            samples, notes = load_samples(recipe, tokenizer, limits, vision=vision)
            first_sample = vision.shown(samples[0])
        if recipe.fixes_ranges:
            try:
                drawn = drawn_samples(tokenizer, vision)
            except Fp8KitError as error:
                notes.append(without_drawn(error))
        if recipe.verifies:
            texts = choose_texts(recipe, tokenizer, limits, vision=vision)
            notes += texts.notes
    elif find_vocabulary(source):
        load_backend(source)  # one that cannot be loaded would make the output impossible to serve
    else:
        logger.warning("%s has no tokenizer, so the output cannot be served until one is copied into it", source.name)
    if defaults := source.find("generation_config.json"):
        read_json_object(defaults)  # the server reads it too
    checkpoint = Checkpoint(source)
    plain = replace(recipe, rounding="nearest")
    if recipe.max_kl and checkpoint.inventory.repeats and recipe.calibrates and not plain.calibrates:
        recipe, samples = plain, []
        notes.append("its layers run more than once, so weights are rounded to nearest, with no compensation")
    if recipe.calibrates and checkpoint.inventory.repeats:
        raise Fp8KitError(
            f"the architecture {checkpoint.inventory.model_type!r} runs its layers more than once, so it cannot be "
            "calibrated one layer at a time: use the dynamic, block or weight-only recipe"
        )
    ignored, widened = resolve_ignore(recipe.ignore, checkpoint.inventory, [*source.entries])
    spared = resolve_ignore(recipe.keep_activations, checkpoint.inventory, [*source.entries])[0]
    if recipe.weights == "block" and not recipe.format:
        recipe, changes = _with_blocks_for_vllm(recipe, checkpoint, ignored)
        notes += changes
    conv1d = any(matrix.caveat == CONV1D for matrix in checkpoint.inventory.projections)
    if conv1d and recipe.built_in and recipe.weights == "channel":
        recipe = replace(recipe, weights="tensor")
        notes.append("one weight scale per tensor: transformers loads Conv1D layers with no other")
    plan = Plan(
        checkpoint,
        recipe.scheme,
        recipe.dialect,
        ignored,
        recipe.kv_cache,
        respellings(checkpoint.inventory.model_type),
        spared,
    )
    job = Job(plan, recipe, samples, destination, device, overwrite, notes + widened, first_sample)
    return replace(job, texts=texts, drawn=drawn, vision=vision)


def _with_blocks_for_vllm(recipe: Recipe, checkpoint: Checkpoint, ignored: frozenset[str]) -> tuple[Recipe, list[str]]:
    """The built-in recipe gives up blocks that vLLM cannot use. A file keeps them, in a form that is not misread."""

    def blocked(matrix: Matrix) -> bool:
        return matrix.name not in ignored

    obstacle = next(block_obstacles(checkpoint, blocked, recipe.dialect), None)
    if obstacle is None:
        return recipe, []
    reason = f"since vLLM cannot use {obstacle.what}"
    if recipe.built_in and any(block_obstacles(checkpoint, blocked, COMPRESSED_TENSORS)):
        note = f"no block scales, {reason}: --format {recipe.dialect} writes blocks anyway"
        return replace(recipe, weights="channel"), [note]
    if recipe.dialect != COMPRESSED_TENSORS and dialect_for_blocks(checkpoint, blocked) == COMPRESSED_TENSORS:
        return replace(recipe, format=COMPRESSED_TENSORS), [f"written in {COMPRESSED_TENSORS}, {reason}"]
    return recipe, []


def with_default_verdict(job: Job, device_type: str) -> tuple[Job, Outcome]:
    """Gives texts to a job that says nothing of a verdict, if one is quick. The outcome holds if there are none."""
    if job.texts or job.recipe.verify is False:
        return job, Outcome()
    tokens = allowed_tokens(job.plan.inventory, device_type, allowed_seconds())
    if not tokens:
        return job, Outcome(too_slow=True)
    source = job.plan.checkpoint.source
    if not find_vocabulary(source):
        return job, Outcome(failure="the model has no tokenizer")
    try:
        texts = choose_texts(job.recipe, Tokenizer(source), read_limits(source.config), tokens)
    except Fp8KitError as error:
        logger.warning("there is no verdict: %s", error)
        return job, Outcome(failure="the built-in text could not be tokenized for it")
    return replace(job, texts=texts, notes=job.notes + texts.notes), Outcome()
