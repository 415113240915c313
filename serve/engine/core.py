"""One step: schedule, launch, collect. A failure ends only the generation that caused it.

On a GPU a step is collected only after the next has been launched, so that the host schedules and
detokenizes while the device computes. An answer that stops therefore costs one token that nobody sees.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import first_line
from fp8_format.models.inventory import Inventory
from fp8_kernels.operands import PAGE, Attention

from ..parallel.ranks import RankError, Ranks
from ..runtime.runner import Runner
from ..runtime.sequence import Chunk
from ..runtime.transfers import upload
from ..settings import Settings
from .blocks import BlockManager
from .generation import NOT_FINITE, Generation, Update
from .readout import Readout
from .sampler import Sampler
from .scheduler import Scheduler
from .speculation import Speculator

logger = logging.getLogger(__name__)

# After these the device is in no state to go on.
_FATAL = (torch.AcceleratorError, RankError)

# Rows that take as long to multiply as the weights take to read, by (on a CPU, with experts): each row reads its own.
_FREE_ROWS = {(True, False): 3.0, (True, True): 1.2, (False, False): 64.0, (False, True): 4.0}

Collector = Callable[[], list[Update]]
Work = list[tuple[Generation, Chunk]]


class Engine:
    """Takes generations, which hold token ids, sampling settings and a mask. Not thread-safe."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None = None) -> None:
        self.runner = runner = Runner(checkpoint, settings, ranks)
        self.vocabulary = runner.model.spec.vocabulary
        self.max_length = runner.max_length
        self.sampler = Sampler(runner.ops, runner.token_counts)
        on_cpu = runner.ops.device.type == "cpu"
        # A CPU's cache costs memory only where it has been written, so old prefixes may not fill it.
        frugal = on_cpu and settings.kv_cache_memory_bytes is None
        self._states = runner.model.states  # which no block holds, so no prefix can be reused
        share = settings.enable_prefix_caching and not self._states
        blocks = BlockManager(runner.blocks, PAGE, runner.blocks // 16 if frugal else None, share)
        # On a CPU, a whole step's tokens deep in a context would hold the other sequences up for many seconds.
        depth = _attention_depth(checkpoint.inventory, runner.model.spec.attentions) if on_cpu else runner.max_length
        self.scheduler: Scheduler[Generation] = Scheduler(blocks, runner.max_sequences, runner.step_tokens, depth)
        self._short_context = runner.model.spec.short_context or runner.max_length
        self.speculator = self._speculator(settings, checkpoint.inventory)
        # The first two have finished a step by the time that it is launched, and a guess needs the last token.
        self.overlap = not (on_cpu or self._states or self.speculator)
        self._in_flight: list[Collector] = []
        self.description = runner.model.spec.description
        self.description += " and n-gram speculation" * bool(self.speculator)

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
        work = self.scheduler.schedule()
        self._free_states()
        if work and self.speculator and (guesses := self.speculator.guess(work)):
            if (updates := self._speculate(work, guesses)) is not None:
                return updates
            work = [self._afresh(*each) for each in work]
        collectors = self._launch_isolated(work) if work else []
        if self.overlap:
            collectors, self._in_flight = self._in_flight, collectors
        return [update for collect in collectors for update in collect()]

    def _speculator(self, settings: Settings, inventory: Inventory) -> Speculator | None:
        """By default only where a token's logits are the same bits in any step, so that no answer can change."""
        speculation, ops = settings.speculation(), self.runner.ops
        exact = ops.name == "cpu" and self.runner.model.spec.exact
        if not speculation or (settings.speculative_config == "auto" and not exact):
            return None
        if self._states:
            logger.warning("speculation is off: this model keeps a state, which a wrong guess would spoil")
            return None
        free_rows = _FREE_ROWS[ops.device.type == "cpu", any(gemm.routed for gemm in inventory.gemms)]
        return Speculator(speculation, self.scheduler, free_rows, self._short_context)

    def _speculate(self, work: Work, guesses: dict[Generation, list[int]]) -> list[Update] | None:
        """One forward pass, then an ordinary draw for each token in turn, while the guess before it was right.

        What fails here is left to an ordinary step, which finds the culprit. None if nothing at all was drawn.
        """
        assert self.speculator
        chunks = [
            chunk._replace(tokens=chunk.tokens + more, logits=chunk.logits + len(more))
            for generation, chunk in work
            for more in [guesses.get(generation, [])]
        ]
        starts = itertools.accumulate((chunk.logits for chunk in chunks), initial=0)
        first_row = {generation: start for (generation, _), start in zip(work, starts, strict=False)}
        updates = None
        for depth in itertools.count():
            try:
                if not depth:
                    logits = self._forward(work, chunks)
                    if logits[:, 0].isnan().any():  # from a guess, attention spreads it to the rows before
                        raise FloatingPointError(NOT_FINITE)
                rows = [first_row[each] + depth + row for each, chunk in work for row in range(chunk.logits)]
                readout = Readout(self.sampler, work, _rows_of(logits, rows))
            except _FATAL:
                raise
            except Exception as error:
                logger.warning("a step with guesses failed, so its requests go on without: %s", first_line(error))
                self.speculator.give_up(guesses)
                break
            self._advance(work, readout)
            updates = (updates or []) + self._collect(readout)
            right = [each for each in work if guesses.get(each[0], [])[depth : depth + 1] == each[0].tokens[-1:]]
            self.speculator.accepted += len(right)
            work = [
                (generation, chunk._replace(tokens=generation.tokens[-1:], start=generation.computed))
                for generation, chunk in right
                if not generation.ended
            ]
            if not work:
                break
        for generation in guesses:
            generation.rewound = True
        return updates

    def _launch_isolated(self, work: Work) -> list[Collector]:
        """If the step fails, each sequence is tried alone, where only the culprit can."""
        try:
            readout = Readout(self.sampler, work, self._forward(work, [chunk for _, chunk in work]))
        except _FATAL:
            raise
        except Exception as error:
            if len(work) == 1:
                self.scheduler.remove(work[0][0])
                return [partial(self._fail, work[0][0], error)]  # in its turn, after any token that is on its way
            return [collector for each in work for collector in self._launch_isolated([self._afresh(*each)])]
        self._advance(work, readout)
        return [partial(self._collect, readout)]

    def _afresh(self, generation: Generation, chunk: Chunk) -> tuple[Generation, Chunk]:
        if self._states:  # the failed step may have moved some of them on
            chunk = chunk._replace(tokens=generation.tokens[: chunk.start] + chunk.tokens, start=0)
            generation.computed = 0
        return generation, chunk._replace(sent=0)

    def _free_states(self) -> None:
        if self._states:
            self._states.retain(generation.row for generation in self.scheduler.running)

    def _forward(self, work: Work, chunks: list[Chunk]) -> torch.Tensor:
        """Queues the step on the device. It leaves no trace that another try would not overwrite."""
        for generation, _ in work:
            if not generation.sent:
                self.sampler.enter(generation)
        return self.runner.run(chunks)

    def _advance(self, work: Work, readout: Readout) -> None:
        """All that follows from a step whatever tokens it draws."""
        if drawn := readout.drawn:
            self.sampler.count(drawn)
            if self.overlap:
                self.runner.table.remember(drawn.rows, drawn.tokens)
        for generation, chunk in work:
            self.scheduler.blocks.advance(generation, len(chunk.tokens))
        for generation, targets in readout.scoring:
            generation.unscored = generation.unscored[len(targets) :]
        for index, generation in enumerate(readout.drawing):
            generation.pending += 1
            if generation.constraint:
                generation.fetch_pending = partial(readout.token, index)
            if generation.temperature:
                generation.roll()
            length = len(generation.tokens) + generation.pending
            if length >= generation.full_length:
                self.scheduler.remove(generation)
            elif length > self._short_context and not generation.long_context:
                self.scheduler.preempt(generation)  # what it has cached holds only for a short context
                generation.long_context = True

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
                updates.append(update := generation.append(token, logprobs))
            except Exception as error:
                updates += self._fail(generation, error)
            else:
                if update.finish_reason:
                    self.abort(generation)
        return updates

    def _fail(self, generation: Generation, error: Exception) -> list[Update]:
        if generation.ended:
            return []
        self.abort(generation)
        logger.error("a request failed, and the others go on", exc_info=error)
        return [Update(generation, error=f"generation failed: {first_line(error)}")]


def _rows_of(logits: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """The rows ascend. Without gaps they need no copy."""
    if rows[-1] - rows[0] < len(rows):
        return logits[rows[0] : rows[-1] + 1]
    return logits[upload(logits.device, np.array(rows, np.int32))[0]]


def _attention_depth(inventory: Inventory, attentions: list[Attention]) -> int:
    """The context at which a token's attention takes as much arithmetic as its projections."""
    used = ((gemm.groups[0], inventory.top_k if gemm.routed else 1) for gemm in inventory.gemms)
    weights = sum(group.rows * group.columns * count for group, count in used)
    return max(weights // max(sum(spec.heads * (spec.head_dim + spec.value_width) for spec in attentions), 1), 1)
