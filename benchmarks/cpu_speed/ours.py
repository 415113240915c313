"""fp8kit's rate in a case, and its memory."""

import random
import time
from pathlib import Path
from unittest import mock

import psutil

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.discovery.blank import blank_model
from fp8_format.process.heap import release_heap
from serve import LLM, SamplingParams
from serve.chat.frontend import read_conventions
from serve.engine.generation import Update
from serve.runtime.runner import start_runner
from serve.settings import Settings

from ..harness import seconds
from .cases import Case


def load(checkpoint: Path, weight_only: bool = False) -> LLM:
    return LLM(checkpoint, backend="cpu", speculative_config=None, weight_only=weight_only)


def rate(llm: LLM, case: Case) -> float:
    """Through `LLM`, with sampling and detokenizing. Decode counts the steps in which every stream decodes."""
    engine = llm._engine
    # A prompt that is timed is new each time. Any other is the same, and so is cached from the second round on.
    draw = random.Random(None if case.new_tokens == 1 else case.prompt)
    prompts = [draw.choices(range(engine.vocabulary), k=case.prompt) for _ in range(case.streams)]
    params = SamplingParams(max_tokens=case.new_tokens, ignore_eos=True, **dict(case.sampling))
    if case.new_tokens == 1:
        return case.prompt / seconds(lambda: llm.generate(prompts, params, use_tqdm=False))

    ends: list[float] = []
    step = engine.step

    def timed_step() -> list[Update]:
        updates = step()
        if len(updates) == case.streams:
            ends.append(time.perf_counter())
        return updates

    with mock.patch.object(engine, "step", timed_step):
        llm.generate(prompts, params, use_tqdm=False)
    return case.streams * (len(ends) - 1) / (ends[-1] - ends[0])


def loaded_bytes(folder: Path) -> int:
    """Resident memory that loading adds, beyond the imports and the tokenizer. The cache is still untouched."""
    checkpoint = open_checkpoint(folder)
    settings = Settings(model=str(folder), backend="cpu")
    kept: list[object] = [read_conventions(checkpoint, settings), blank_model(checkpoint.inventory.config)]
    release_heap()
    before = psutil.Process().memory_info().rss
    kept.append(start_runner(checkpoint, settings))
    return int(psutil.Process().memory_info().rss - before)
