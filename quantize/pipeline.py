"""Carries out a job in one pass over the layers: calibrate, round, write."""

import contextlib
import gc
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import track

from fp8_format.errors import Fp8KitError, first_line, some
from fp8_format.models.inventory import Layer
from fp8_format.process.heap import release_heap

from .budget import Budget
from .calibration.samples import without_drawn
from .inputs.data.vision import ImageSample, count_images, identity
from .job import Job, with_default_verdict
from .layers import LayerQuantizer, empty_statistics
from .output.staging import check_room
from .output.writer import Writer, write_checkpoint
from .progress import Progress, work_key
from .quality.outcome import Effects, Outcome
from .quality.sources import as_written, error_sources
from .quality.texts import ranking_text
from .report.card import write_card
from .report.pages import Measurement, saved_recipe, write_report

if TYPE_CHECKING:
    from .calibration.calibrator import Calibrator
    from .quality.verdict import Judge

_MOST_WORKERS = 8  # each holds one fused group

logger = logging.getLogger(__name__)


class _Rewrite(Exception):
    """A budget needs tensors that cannot be copied from those written, so this job is to be carried out instead."""


def run(job: Job) -> tuple[Job, list[Measurement], Outcome]:
    """Returns the job as it was carried out, which may spare more than was asked, and what was measured."""
    device = _device(job.device)
    job = _with_images_encoded(job, device)
    if job.recipe.keep_worst:
        job = _keeping_worst(job, device)
    job, outcome = with_default_verdict(job, device.type)
    judge = budget = None
    effects: Effects = {}
    if job.texts:
        from .quality.verdict import Judge  # imports transformers' models, which takes seconds

        judge = Judge(job.plan.checkpoint, job.texts.held_out, device, job.texts.firsts)
        if job.recipe.max_kl:
            check_room(job.out, 2 * job.plan.nbytes)  # the choice is copied from a first checkpoint
            effects = _effects(job, job.texts.ranking, device)
    while True:
        try:
            with write_checkpoint(job.plan, job.out, job.overwrite, work_key(job, device)) as writer:
                measurements = _write_layers(job, writer, device)
                errors_left = [(measured.unit, measured.error_left) for measured in measurements]
                if judge and job.recipe.max_kl:
                    budget = budget or Budget(job, as_written(effects, errors_left))
                    job, outcome = _within_budget(job, writer, judge, budget), budget.outcome()
                    ignored = set(job.ignored_units)
                    measurements = [measured for measured in measurements if measured.unit not in ignored]
                elif judge:
                    outcome = _judged(job, writer, judge, errors_left)
                writer.manifest["recipe"] = saved_recipe(job)
                write_report(writer.folder, job, measurements, outcome)
                writer.card = write_card(job, outcome, writer.finish()).encode()
            return job, measurements, outcome
        except _Rewrite as rewrite:
            (job,) = rewrite.args


def _with_images_encoded(job: Job, device: torch.device) -> Job:
    """The tower runs here alone, for calibration, the ranking and both models of the verdict."""
    own = [*job.samples, *(job.texts.held_out + job.texts.ranking if job.texts else ())]
    if not count_images(own + job.drawn):
        return job
    from .calibration.tower import Tower  # imports transformers' models, which takes seconds

    assert job.vision
    check_room(job.out, job.plan.nbytes)
    try:
        with _status("Encoding images"):
            tower = Tower(job.plan.checkpoint, job.vision.processor, device)
            pictured = (sample for sample in own + job.drawn if isinstance(sample, ImageSample))
            encoded = {tuple(identity(sample)): sample for sample in tower.run(pictured)}
    except Fp8KitError as error:
        if count_images(own):
            raise Fp8KitError(f"the model cannot be given the data's images, so give it text alone: {error}") from None
        logger.warning(without_drawn(error))  # it may name a local path, so it is not published
        return replace(job, drawn=[], notes=[*job.notes, without_drawn("the model's tower could not be run")])

    def ready(samples: list[list[int]]) -> list[list[int]]:
        return [encoded.get(tuple(identity(sample)), sample) for sample in samples]

    texts = job.texts and job.texts._replace(held_out=ready(job.texts.held_out), ranking=ready(job.texts.ranking))
    return replace(job, samples=ready(job.samples), drawn=ready(job.drawn), texts=texts)


def _write_layers(job: Job, writer: Writer, device: torch.device) -> list[Measurement]:
    layers, progress = job.plan.inventory.layers, Progress(writer)
    with _workers() as pool, _calibrator(job, device) if job.samples else contextlib.nullcontext() as calibrator:
        hidden = progress.restore(calibrator.hidden if calibrator else [])
        if progress.layers_done:
            logger.info("resuming after layer %d of %d", progress.layers_done, len(layers))
        if calibrator and progress.layers_done < len(layers):
            calibrator.catch_up(layers[: progress.layers_done], hidden)
        del hidden
        for layer in _shown(layers[progress.layers_done :], "Quantizing"):
            observed = calibrator.observe(layer, empty_statistics(job.recipe, layer, device)) if calibrator else None
            measurements = LayerQuantizer(writer, job.recipe, layer, observed).run(pool)
            del observed  # before the next layer's statistics are allocated
            progress.finish_layer(measurements, calibrator.hidden if calibrator else [])
            release_heap()
    return progress.measurements


def _judged(job: Job, writer: Writer, judge: "Judge", errors_left: list[tuple[str, float]]) -> Outcome:
    """The checkpoint is sound, and is kept, even if it cannot be measured."""
    assert job.texts
    written, outcome = writer.finish(), Outcome()
    try:
        with _status("Measuring the result"):
            outcome.verdict = judge.measure(written)
            effects = _effects(job, job.texts.ranking, judge.device)
            outcome.sources = error_sources(job.plan, as_written(effects, errors_left))
    except (Fp8KitError, MemoryError, torch.OutOfMemoryError) as error:
        reason = str(error) if isinstance(error, Fp8KitError) else "there was too little memory"
        if outcome.verdict:
            logger.warning("the report cannot say where the error comes from: %s", reason)
        else:
            logger.warning("there is no verdict: %s", reason)  # it may name a local path, so it is not published
            outcome.failure = "the model could not be run"
    return outcome


def _within_budget(job: Job, writer: Writer, judge: "Judge", budget: Budget) -> Job:
    with _status("Measuring the result"):
        revised = budget.revise(partial(judge.measure, writer.finish()))
    if job.recipe.equalise and revised.plan.ignored != job.plan.ignored:
        raise _Rewrite(revised)
    writer.narrow(revised.plan)
    return revised


def _effects(job: Job, text: list[list[int]], device: torch.device) -> Effects:
    from .quality.ranking import predict_effects  # imports transformers' models, which takes seconds

    gc.collect()  # a model is a cycle, and the last one's embedding and head are large
    return predict_effects(job.plan, text, device, job.recipe.equalise)


def _keeping_worst(job: Job, device: torch.device) -> Job:
    """A pass of its own: the list of tensors must be settled before any is written."""
    plan, count = job.plan, job.recipe.keep_worst
    units = {name: unit for name, unit in plan.inventory.units.items() if unit[0].name not in plan.ignored}
    if count >= len(units):
        raise Fp8KitError(f"--keep-worst {count} leaves nothing to quantize: there are {len(units)} fused groups")
    check_room(job.out, plan.nbytes)
    with _status("Ranking"):
        effects = _effects(job, ranking_text(job.samples), device)
    shares = {source.unit: source.share for source in error_sources(plan, effects)}
    worst = sorted(units, key=lambda unit: shares.get(unit, 0.0), reverse=True)[:count]
    ignored = plan.ignored | {member.name for name in worst for member in units[name]}
    notes = [*job.notes, f"kept in 16 bits as the worst: {some(worst, 8)}"]
    return replace(job, plan=replace(plan, ignored=ignored), notes=notes, kept=tuple(worst))


def _calibrator(job: Job, device: torch.device) -> "Calibrator":
    from .calibration.calibrator import Calibrator  # imports transformers' models, which takes seconds

    return Calibrator(job.plan, job.samples, job.drawn, device, job.recipe.equalise)


@contextlib.contextmanager
def _workers() -> Iterator[Executor]:
    """Threads share out whole matrices, which scales better than splitting each small operation."""
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS)

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, and would undo the next line
        torch.set_num_threads(threads // workers)

    pool = ThreadPoolExecutor(workers, initializer=take_share)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        return False  # never hidden, since a run that is killed could not bring it back


def _status(label: str) -> contextlib.AbstractContextManager[object]:
    console = _Console(stderr=True)
    return console.status(label) if console.is_terminal else contextlib.nullcontext()


def _shown(steps: Sequence[Layer], label: str) -> Iterable[Layer]:
    console = _Console(stderr=True)
    return track(steps, label, console=console) if console.is_terminal else steps


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise Fp8KitError(f"the device {name!r} cannot be used: {first_line(error)}") from None
