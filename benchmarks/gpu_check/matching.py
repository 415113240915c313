"""Whether a served model gives the right logits, at a size for which no tolerance is known beforehand.

Rounding grows with depth, so the torch reference backend measures it: it serves the same checkpoint, and rounds at
the same places. The kernels must come about as close as it does to transformers in float32.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.operands import PAGE, ceil_div
from serve.runtime.model_runner import ModelRunner
from serve.runtime.runner import start_runner
from serve.runtime.sequence import Chunk
from serve.settings import Settings

from .isolation import Failure
from .sizes import Model

_SLACK = 1.5  # times the reference's distance
_FARTHEST = 0.5  # for the reference itself. Unrelated logits are at 1.4


class _Widened(torch.nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def some_tokens(model: Model) -> list[int]:
    return torch.randint(256, (model.prompt + model.compared,), generator=torch.Generator().manual_seed(0)).tolist()


@torch.no_grad()
def exact_logits(loaded: Any, model: Model) -> Tensor:
    """Makes transformers' model compute in float32. Each weight is widened as it is used, to spare the card."""
    for module in list(loaded.modules()):
        for name, _ in list(module.named_parameters(recurse=False)):
            register_parametrization(module, name, _Widened(), unsafe=True)
    ids = torch.tensor([some_tokens(model)], device="cuda")
    return loaded(input_ids=ids, use_cache=False, logits_to_keep=2 * model.compared).logits[0].cpu()


def served_logits(runner: ModelRunner, model: Model) -> Tensor:
    """Of the end of the prompt, which goes in chunks, and of the decode steps after it."""
    tokens, prompt = some_tokens(model), model.prompt
    blocks = list(range(ceil_div(len(tokens), PAGE)))
    starts = [*range(0, prompt, runner.step_tokens), *range(prompt, len(tokens))]
    logits = []
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        wanted = max(end - max(start, prompt - model.compared), 0)
        logits.append(runner.run([Chunk(tokens[start:end], start, blocks, wanted)]).to("cpu", copy=True))
    return torch.cat(logits)


def reference_logits(folder: Path, model: Model, **options: Any) -> Tensor:
    settings = Settings(model=str(folder), backend="reference", max_num_seqs=1, **options)
    runner = start_runner(open_checkpoint(folder), settings)
    try:
        return served_logits(runner, model)
    finally:
        runner.close()


def match(ours: Tensor, reference: Tensor, exact: Tensor) -> str:
    """The distances in words, if they are small enough."""
    kernels, yardstick = (float((logits - exact).norm() / exact.norm()) for logits in (ours, reference))
    words = f"logits are {kernels:.2%} from transformers' in float32, and the reference backend's are {yardstick:.2%}"
    if not (kernels <= _SLACK * yardstick and yardstick < _FARTHEST):
        raise Failure(f"it does not match: its {words}")
    return words
