"""The logits of a window of tokens, as they are served."""

import math

from torch import Tensor

from fp8_kernels.operands import PAGE, ceil_div

from ..runtime.runner import Runner
from ..runtime.sequence import Chunk


def window_logits(runner: Runner, window: list[int]) -> Tensor:
    blocks = list(range(ceil_div(len(window), PAGE)))
    long_context = len(window) > (runner.choice.short_context or math.inf)
    return runner.run([Chunk(window, 0, blocks, len(window), long_context)]).to("cpu", copy=True)
