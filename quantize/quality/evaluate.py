"""Measure how far a checkpoint, as served, is from its original model run in float32 by transformers."""

import argparse
import json
import logging
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8_format.checkpoint.dialects import find_quant_config
from fp8_format.checkpoint.validation import Checkpoint, open_checkpoint
from fp8_format.discovery.blank import refusing
from fp8_format.errors import Fp8KitError
from fp8_format.files.source import Source, open_source
from fp8_format.models.choice import read_limits
from fp8_format.models.tokenizer import Tokenizer
from fp8_format.process.command import Parser
from fp8_format.process.packages import load

from ..inputs.data.reader import Reader, unseen_parts
from ..streaming.streamer import LayerStreamer, alone
from ..streaming.weights import PlainWeights
from .distance import summarise, window_sums

if TYPE_CHECKING:
    from serve import settings
    from serve.tools import windows as served
else:
    settings = load("serve.settings")
    served = load("serve.tools.windows")

_SETTINGS = ("model", "backend", "weight_only", "kv_cache_dtype", "tensor_parallel_size")

logger = logging.getLogger(__name__)


class Reference:
    """An original model in float32 on the CPU, with none of the server's code."""

    def __init__(self, source: Source) -> None:
        if find_quant_config(source):
            raise Fp8KitError(f"{source.name} is quantized: give the original model as --reference")
        checkpoint = Checkpoint(source)
        self._model_type = checkpoint.inventory.model_type
        self._streamer = LayerStreamer(PlainWeights(checkpoint, torch.device("cpu"), torch.float32))

    @torch.no_grad()
    def logits(self, window: list[int]) -> Tensor:
        with refusing(self._model_type, "cannot run it layer by layer"):
            states = self._streamer.states(alone(window))
            return self._streamer.logits(states, states.hidden[0])


def read_windows(reader: Reader, tokenizer: Tokenizer, count: int, length: int) -> list[list[int]]:
    """The first `count` windows of running text; or of other data, a row in each."""
    windows = reader.samples(tokenizer, count, length)
    for note in reader.notes:
        logger.warning(note)
    tokens = sum(map(len, windows))
    if reader.is_running_text and tokens < count * length:
        raise Fp8KitError(f"{reader.name} has {tokens} tokens, short of {count} windows of {length}: lower --windows")
    if len(windows) < count:
        raise Fp8KitError(f"{reader.name} has {len(windows)} usable rows, short of {count} windows: lower --windows")
    if max(map(len, windows)) < 2:
        raise Fp8KitError(f"{reader.name} has only one token in each row, so there is nothing to predict")
    return [window for window in windows if len(window) > 1]


def _parse_flags() -> argparse.Namespace:
    parser = Parser("quantize.evaluate", __doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR")
    add("--reference", required=True, metavar="ID_OR_DIR", help="the original model")
    add("--text", required=True, metavar="FILE_OR_DATASET", help="in any format that calibration reads")
    add("--text-column", metavar="NAME", help="the column to read")
    add("--text-split", metavar="NAME", help="of a dataset (default: train)")
    add("--text-config", metavar="NAME", help="of a dataset that has several")
    add("--windows", type=int, default=8)
    add("--window-length", type=int, default=512)
    add("--backend", choices=settings.CHOICES["backend"], default="auto")
    add("--weight-only", action="store_true")
    add("--kv-cache-dtype", choices=settings.CHOICES["kv_cache_dtype"], default="auto")
    add("--tensor-parallel-size", type=int, default=1, metavar="N")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args()
    if args.windows < 1 or args.window_length < 2:
        parser.error("--windows must be at least 1, and --window-length at least 2")
    return args


@torch.no_grad()
def main() -> None:
    args = _parse_flags()
    checkpoint, original = open_checkpoint(args.model), open_source(args.reference)
    limits = read_limits(checkpoint.source.config)
    if read_limits(original.config).vocab != limits.vocab:
        raise Fp8KitError(f"{args.reference} has another vocabulary, so it is not the original of {args.model}")
    if args.window_length > limits.context:
        raise Fp8KitError(f"--window-length is beyond the model's context of {limits.context} tokens")

    reader = Reader("text", args.text, args.text_column, args.text_split, args.text_config, verbatim=True)
    windows = read_windows(reader, Tokenizer(checkpoint.source), args.windows, args.window_length)
    if max(map(max, windows)) >= limits.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {limits.vocab}")
    parts = [(window, 0) for window in windows] if reader.is_running_text else unseen_parts(windows)
    if repeats := len(windows) - len(parts):
        logger.warning("%d of the %d rows repeat an earlier one once cut, and are not scored", repeats, len(windows))

    reference = Reference(original)
    runner = served.window_runner(checkpoint, args.window_length, **{key: getattr(args, key) for key in _SETTINGS})
    sums = torch.zeros(4, dtype=torch.float64)
    for window, first in parts:
        ours, theirs = served.window_logits(runner, window), reference.logits(window)
        sums += window_sums(ours[first:], theirs[first:], window[first:])
    result = summarise(sums, [window[first:] for window, first in parts])
    text = "perplexity {perplexity:.3f} (original {reference_perplexity:.3f}), KL {kl:.5f}, top-1 {top1:.1%}"
    print(json.dumps(result) if args.json else text.format(**result))
