"""The logits of a window of tokens, as they are served."""

import math
from typing import Any

from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_kernels.operands import PAGE, ceil_div

from ..runtime.model_runner import ModelRunner
from ..runtime.runner import start_runner
from ..runtime.sequence import Chunk
from ..settings import Settings


def window_runner(checkpoint: Checkpoint, length: int, **settings: Any) -> ModelRunner:
    """For one window at a time. It is one step, so even local layers get blocks for all of it."""
    limits: dict[str, Any] = {"max_model_len": length, "max_num_batched_tokens": length, "max_num_seqs": 1}
    return start_runner(
        checkpoint,
        Settings(**settings, **limits, enforce_eager=True, language_model_only=True, enable_prefix_caching=False),
    )


def window_logits(runner: ModelRunner, window: list[int]) -> Tensor:
    blocks = list(range(ceil_div(len(window), PAGE) * runner.groups))
    long_context = len(window) > (runner.model.spec.short_context or math.inf)
    return runner.run([Chunk(window, 0, blocks, len(window), long_context)]).to("cpu", copy=True)
