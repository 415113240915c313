"""One step: schedule, launch, collect. A failure ends only the generation that caused it.

On a GPU a step is collected only after the next has been launched, so that the host schedules and
detokenizes while the device computes. An answer that stops therefore costs one token that nobody sees.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.errors import first_line
from fp8_format.models.inventory import Inventory
from fp8_kernels.operands import PAGE, Attention

from ..parallel.ranks import RankError, Ranks
from ..runtime.runner import Runner
from ..runtime.sequence import Chunk
from ..settings import Settings
from .blocks import BlockManager
from .generation import NOT_FINITE, Generation, Update
from .prompts import Prompts, read_conventions
from .readout import Readout
from .sampler import Sampler
from .scheduler import Scheduler

logger = logging.getLogger(__name__)

# After these the device is in no state to go on.
_FATAL = (torch.AcceleratorError, RankError)

Collector = Callable[[], list[Update]]


class Engine:
    """Not thread-safe, apart from `prompts`."""

    def __init__(self, settings: Settings, ranks: Ranks | None = None) -> None:
        checkpoint = open_checkpoint(settings.model, settings.revision)
        conventions = read_conventions(checkpoint, settings)  # a fault here should not cost a model load
        self.runner = runner = Runner(checkpoint, settings, ranks)
        self.prompts = Prompts(conventions, runner.decoder.vocabulary, runner.max_length, settings.seed)
        self.sampler = Sampler(runner.ops, runner.token_counts)
        on_cpu = runner.ops.device.type == "cpu"
        # A CPU's cache costs memory only where it has been written, so old prefixes may not fill it.
        frugal = on_cpu and settings.kv_cache_memory_bytes is None
        self._states = runner.decoder.states  # which no block holds, so no prefix can be reused
        share = settings.enable_prefix_caching and not self._states
        blocks = BlockManager(runner.blocks, PAGE, runner.blocks // 16 if frugal else None, share)
        # On a CPU, a whole step's tokens deep in a context would hold the other sequences up for many seconds.
        depth = _attention_depth(checkpoint.inventory, runner.decoder.attentions) if on_cpu else runner.max_length
        self.scheduler: Scheduler[Generation] = Scheduler(blocks, runner.max_sequences, runner.step_tokens, depth)
        self.overlap = not (on_cpu or self._states)  # those have finished a step by the time that it is launched
        self._in_flight: list[Collector] = []
        self._short_context = runner.choice.short_context or runner.max_length
        why = runner.choice.why_generic
        self.description = f"transformers' forward ({why}), {runner.decoder.mode}" if why else "the native decoder"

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
        collectors = self._launch_isolated(work) if work else []
        if self.overlap:
            collectors, self._in_flight = self._in_flight, collectors
        return [update for collect in collectors for update in collect()]

    def _launch_isolated(self, work: list[tuple[Generation, Chunk]]) -> list[Collector]:
        """If the step fails, each sequence is tried alone, where only the culprit can."""
        try:
            readout = self._launch(work)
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

    def _launch(self, work: list[tuple[Generation, Chunk]]) -> Readout:
        """Queues the step on the device. It leaves no trace that another try would not overwrite."""
        for generation, _ in work:
            if not generation.sent:
                self.sampler.enter(generation)
        return Readout(self.sampler, work, self.runner.run([chunk for _, chunk in work]))

    def _advance(self, work: list[tuple[Generation, Chunk]], readout: Readout) -> None:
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


def _attention_depth(inventory: Inventory, attentions: list[Attention]) -> int:
    """The context at which a token's attention takes as much arithmetic as its projections."""
    used = ((gemm.groups[0], inventory.top_k if gemm.routed else 1) for gemm in inventory.gemms)
    weights = sum(group.rows * group.columns * count for group, count in used)
    return max(weights // max(sum(spec.heads * (spec.head_dim + spec.value_width) for spec in attentions), 1), 1)
