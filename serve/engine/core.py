"""One step: schedule, run, postprocess. A failure ends only the generation that caused it.

With overlap, a step is postprocessed only after the next has been launched, so that the host schedules and
detokenizes while the device computes. An answer that stops therefore costs one token that nobody sees.
"""

import logging
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import first_line

from ..parallel.ranks import RankError, Ranks
from ..runtime.runner import start_runner
from ..settings import Settings
from .draft import Draft
from .generation import NOT_FINITE, Generation, Update, Work
from .policies import make_scheduler, make_speculator
from .readout import Readout
from .sampler import Sampler

logger = logging.getLogger(__name__)

# The figures are those of docs/benchmarks.md.
_WEIGHT_ONLY_ADVICE = (
    "activations are rounded to FP8, and --weight-only is about as fast on a CPU and closer to the original "
    "(a KL of 0.0042 against 0.0128, for SmolLM2 with the accurate recipe)"
)
# After these the device is in no state to go on.
_FATAL = (torch.AcceleratorError, RankError)


class _Failure(NamedTuple):
    """It is reported in its turn, after any token that is on its way."""

    generation: Generation
    error: Exception


Launched = list[Readout | _Failure]


class Engine:
    """Takes generations, which hold token ids, sampling settings and a mask. Not thread-safe."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None = None, streaming: bool = False
    ) -> None:
        """`streaming` if clients wait for each token, so that even steps matter more than throughput."""
        # The device's side.
        self.runner = start_runner(checkpoint, settings, ranks)
        self.sampler = Sampler(self.runner.ops, self.runner.token_counts)
        self.spec = self.runner.model.spec

        # Limits.
        self.vocabulary = self.spec.vocabulary
        self.max_length = self.runner.max_length
        self._short_context = self.spec.short_context or self.max_length

        # The host's side.
        self.scheduler = make_scheduler(self.runner, checkpoint.inventory, settings, streaming)
        self.speculator = make_speculator(self.runner, checkpoint.inventory, settings, self.scheduler)

        # A per-sequence model has finished a step by the time that it is launched, and a guess needs the last token.
        self.overlap = self.runner.costs.overlaps and self.spec.packed and not self.speculator
        self._in_flight: Launched = []

    @property
    def description(self) -> str:
        description = self.spec.description
        if self.speculator:
            description += " and n-gram speculation"
        if self.spec.rounds_activations and self.runner.ops.name == "cpu":
            description += f"; {_WEIGHT_ONLY_ADVICE}"
        return description

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def add(self, generation: Generation) -> None:
        generation.long_context = len(generation.tokens) > self._short_context
        self.scheduler.add(generation)

    def abort(self, generation: Generation) -> None:
        generation.ended = True
        self.scheduler.remove(generation)
        self._free_states()

    def step(self) -> list[Update]:
        work, draft = self._schedule()
        launched = self._run_apart(work) if self.spec.stateful else self._run(work, draft)
        if self.overlap:
            launched, self._in_flight = self._in_flight, launched
        updates = self._postprocess(launched)
        while draft and (work := draft.accept(work)):  # the logits after a right guess are there already
            updates += self._postprocess(self._run(work, draft))
        return updates

    def _schedule(self) -> tuple[Work, Draft | None]:
        work = self.scheduler.schedule()
        self._free_states()
        if snapshots := self.scheduler.cache.snapshots:
            self.runner.copy_states(snapshots.take_copies())
        if work and self.speculator and (guesses := self.speculator.guess(work)):
            return work, Draft(self.speculator, work, guesses)
        return work, None

    def _free_states(self) -> None:
        if not self.spec.packed:
            self.runner.retain_states(generation.row for generation in self.scheduler.running)

    def _run_apart(self, work: Work) -> Launched:
        """Each sequence that was in a failed step has a pass of its own, where only the culprit can fail."""
        trusted = [(generation, chunk) for generation, chunk in work if chunk.start >= generation.suspect_until]
        suspects = [(generation, chunk) for generation, chunk in work if chunk.start < generation.suspect_until]
        launched = self._run(trusted)
        for suspect in suspects:
            launched += self._run([suspect])
        return launched

    def _run(self, work: Work, draft: Draft | None = None) -> Launched:
        """Queues the forward pass and the draws. Until both are queued, nothing changes that a retry would not redo."""
        if not work:
            return []
        try:
            readout = Readout(self.sampler, work, self._logits(work, draft))
        except _FATAL:
            raise
        except Exception as error:
            return self._retry(work, draft, error)
        self._advance(work, readout)
        return [readout]

    def _logits(self, work: Work, draft: Draft | None) -> Tensor:
        for generation, _ in work:
            if not generation.sent:
                self.sampler.enter(generation)
        if draft:
            return draft.logits(work, self.runner.run)
        return self.runner.run([chunk for _, chunk in work])

    def _retry(self, work: Work, draft: Draft | None, error: Exception) -> Launched:
        """With less each time: without the guesses, and then each sequence alone, where only the culprit can fail."""
        if draft:
            logger.warning("a step with guesses failed, so its requests go on without: %s", first_line(error))
            draft.give_up()
            if draft.depth:  # each has had its token for this step
                return []
            return self._run([(generation, chunk._replace(sent=0)) for generation, chunk in work])
        if len(work) == 1:
            generation, _ = work[0]
            self.scheduler.remove(generation)
            return [_Failure(generation, error)]
        if self.spec.stateful:
            self._restart(work)
            return []
        launched: Launched = []
        for generation, chunk in work:
            launched += self._run([(generation, chunk._replace(sent=0))])
        return launched

    def _restart(self, work: Work) -> None:
        """The failed step may have moved their states on, so each is admitted again: at a snapshot, or at 0."""
        for generation, chunk in reversed(work):
            generation.suspect_until = chunk.start + len(chunk.tokens)
            self.scheduler.preempt(generation)

    def _advance(self, work: Work, readout: Readout) -> None:
        """All that follows from a step whatever tokens it draws."""
        if drawn := readout.drawn:
            self.sampler.count(drawn)
            if self.overlap:
                self.runner.table.remember(drawn.rows, drawn.tokens)
        for generation, chunk in work:
            self.scheduler.cache.advance(generation, len(chunk.tokens))
        for generation, targets in readout.scoring:
            generation.unscored = generation.unscored[len(targets) :]
        for index, generation in enumerate(readout.drawing):
            generation.pending += 1
            if generation.constraint:
                generation.fetch_pending = partial(readout.token, index)
            if generation.sampling.temperature:
                generation.sampling.roll()
            length = len(generation.tokens) + generation.pending
            if length >= generation.full_length:
                self.scheduler.remove(generation)
            elif length > self._short_context and not generation.long_context:
                self.scheduler.preempt(generation)  # what it has cached holds only for a short context
                generation.long_context = True

    def _postprocess(self, launched: Launched) -> list[Update]:
        updates = []
        for result in launched:
            if isinstance(result, _Failure):
                updates += self._fail(result.generation, result.error)
            else:
                updates += self._collect(result)
        return updates

    def _collect(self, readout: Readout) -> list[Update]:
        with self.runner.together():
            scores, draws = readout.wait()
        updates = []
        for generation, scored in scores:
            if scored is None:
                updates += self._fail(generation, FloatingPointError(NOT_FINITE))
            else:
                generation.prompt_logprobs += scored
        for generation, token, logprobs in draws:
            generation.pending -= 1
            if generation.ended:
                continue
            try:
                update = generation.append(token, logprobs)
            except Exception as error:
                updates += self._fail(generation, error)
                continue
            updates.append(update)
            if update.finish_reason:
                self.abort(generation)
        return updates

    def _fail(self, generation: Generation, error: Exception) -> list[Update]:
        if generation.ended:
            return []
        self.abort(generation)
        logger.error("a request failed, and the others go on", exc_info=error)
        return [Update(generation, error=f"generation failed: {first_line(error)}")]
