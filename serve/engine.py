"""One step: schedule, compute, sample. A failure ends only the generation that caused it."""

import itertools
import logging

import torch
from torch import Tensor

from fp8_format.checkpoint import open_checkpoint
from fp8_format.errors import first_line
from fp8_kernels.operands import PAGE

from . import sampler
from .blocks import BlockManager
from .generation import Generation, Update
from .parallel.ranks import RankError, Ranks
from .prompts import Prompts
from .rope import long_context_start
from .runner import Runner
from .scheduler import Scheduler
from .sequence import Chunk
from .settings import Settings

logger = logging.getLogger(__name__)

# After these the device is in no state to go on.
_FATAL = (torch.AcceleratorError, RankError)


class Engine:
    """Not thread-safe, apart from `prompts`."""

    def __init__(self, settings: Settings, ranks: Ranks | None = None) -> None:
        checkpoint = open_checkpoint(settings.model, settings.revision)
        self.prompts = Prompts(checkpoint, settings.chat_template)
        self.runner = runner = Runner(checkpoint, settings, ranks)
        self.prompts.max_length = runner.max_length
        # A CPU's cache costs memory only where it has been written, so old prefixes may not fill it.
        frugal = runner.ops.device.type == "cpu" and settings.kv_cache_memory_bytes is None
        blocks = BlockManager(runner.blocks, PAGE, runner.blocks // 16 if frugal else None)
        self.scheduler: Scheduler[Generation] = Scheduler(blocks, settings.max_num_seqs, runner.step_tokens)
        self._long_after = long_context_start(checkpoint.architecture.rope) or runner.max_length

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, generation: Generation) -> None:
        generation.long_context = len(generation.tokens) > self._long_after
        self.scheduler.add(generation)

    def abort(self, generation: Generation) -> None:
        self.scheduler.remove(generation)

    def step(self) -> list[Update]:
        work = self.scheduler.schedule()
        updates = self._compute(work) if work else []
        for update in updates:
            generation = update.generation
            if update.last:
                self.scheduler.remove(generation)
            elif len(generation.tokens) > self._long_after and not generation.long_context:
                self.scheduler.preempt(generation)  # LongRoPE now rotates every token differently
                generation.long_context = True
        return updates

    def _compute(self, work: list[tuple[Generation, Chunk]]) -> list[Update]:
        try:
            logits = self.runner.run([chunk for _, chunk in work])
            ends = list(itertools.accumulate(chunk.logits for _, chunk in work))
            ready = [(each, end - 1) for (each, chunk), end in zip(work, ends, strict=True) if _completes(each, chunk)]
            rows = logits if len(ready) == len(logits) else logits[[row for _, row in ready]]
            drawing = [each for each, _ in ready]
            tokens = dict(zip(drawing, sampler.sample(rows, drawing), strict=True)) if ready else {}
        except _FATAL:
            raise
        except Exception as error:
            if len(work) == 1:
                return [_failed(work[0][0], error)]
            return [update for each in work for update in self._compute([each])]  # alone, only the culprit fails
        updates = []
        for (generation, chunk), end in zip(work, ends, strict=True):
            try:
                self.scheduler.blocks.advance(generation, len(chunk.tokens))
                if generation.unscored and chunk.logits:
                    _score(generation, logits[end - chunk.logits : end])
                if generation in tokens:
                    updates.append(_append(generation, tokens[generation], logits, end - 1))
            except _FATAL:
                raise
            except Exception as error:
                updates.append(_failed(generation, error))
        return updates


def _completes(generation: Generation, chunk: Chunk) -> bool:
    return chunk.start + len(chunk.tokens) == len(generation.tokens)


def _score(generation: Generation, logits: Tensor) -> None:
    scored, generation.unscored = generation.unscored[: len(logits)], generation.unscored[len(logits) :]
    targets = generation.tokens[scored.start + 1 : scored.stop + 1]
    generation.prompt_logprobs += sampler.logprobs_of(
        logits[: len(scored)], targets, generation.params.prompt_logprobs or 0
    )


def _append(generation: Generation, token: int | None, logits: Tensor, row: int) -> Update:
    if token is None:
        raise FloatingPointError("the model's output is not finite")
    if not generation.limit:
        return Update(generation, finish_reason="length")
    wanted = generation.params.logprobs
    return generation.append(
        token, None if wanted is None else sampler.logprobs_of(logits[row, None], [token], wanted)[0]
    )


def _failed(generation: Generation, error: Exception) -> Update:
    logger.error("a request failed, and the others go on", exc_info=error)
    return Update(generation, error=f"generation failed: {first_line(error)}")
