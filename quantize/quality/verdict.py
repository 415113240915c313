"""Measures a written checkpoint against its original."""

import copy
import gc
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import refusing
from fp8_format.errors import Fp8KitError
from fp8_format.process.packages import load

from ..inputs.data.vision import ImageSample
from ..streaming.streamer import Batch, LayerStreamer, States, alone
from .allowance import logit_rows
from .distance import summarise, window_sums
from .outcome import Verdict

if TYPE_CHECKING:
    from serve.tools import packed_weights as served
else:
    served = load("serve.tools.packed_weights")

_BATCH_TOKENS = 2048  # each batch reads the whole model once


@dataclass
class Judge:
    """The original runs once, however many checkpoints are measured."""

    original: Checkpoint
    windows: list[list[int]]
    device: torch.device
    firsts: Sequence[int] = ()  # the first position to score in each window, if not 0
    _states: list[States] | None = None

    @torch.no_grad()
    def measure(self, written: Checkpoint, spared: Container[str] = (), ignored: Iterable[str] = ()) -> Verdict:
        """As if the `spared` projections had 16-bit activations, and the `ignored` ones were the original's."""
        written = copy.copy(written)
        written.stored = written.stored | {name: self.original.stored[name] for name in ignored}
        batches = self._batches()
        firsts = dict(zip(map(id, self.windows), self.firsts, strict=False))
        step = logit_rows(written.inventory)
        sums, scored = [], []
        with refusing(written.inventory.model_type, "cannot run it layer by layer"):
            if self._states is None:
                self._states = [*map(self._streamer(self.original).states, map(_padded, batches))]
            gc.collect()  # a model is a cycle, and the last one's embedding and head are large
            streamer = self._streamer(written, spared)
            for batch, theirs in zip(batches, self._states, strict=True):
                ours = streamer.states(_padded(batch))
                for index, window in enumerate(batch):
                    first = firsts.get(id(window), 0)
                    total = torch.zeros(4, dtype=torch.float64)
                    for start in range(first, len(window) - 1, step):
                        stop = min(start + step, len(window) - 1)
                        logits = streamer.logits(ours, ours.hidden[index, start:stop])
                        reference = streamer.logits(theirs, theirs.hidden[index, start:stop])
                        total += window_sums(logits, reference, window[start : stop + 1])
                    sums.append(total)
                    scored.append(window[first:])
            verdict = _verdict(torch.stack(sums), scored)
        if not math.isfinite(verdict.kl):
            raise Fp8KitError("the original or the result gives NaN or infinite logits on the verdict's text")
        return verdict

    def _streamer(self, checkpoint: Checkpoint, spared: Container[str] = ()) -> LayerStreamer:
        return LayerStreamer(served.PackedWeights(checkpoint, self.device, spared))

    def _batches(self) -> list[list[list[int]]]:
        """A window with images has its own."""
        batches: list[list[list[int]]] = []
        texts = [window for window in self.windows if not isinstance(window, ImageSample)]
        for window in sorted(texts, key=len, reverse=True):
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(window)
        return batches + [[window] for window in self.windows if isinstance(window, ImageSample)]


def _padded(batch: list[list[int]]) -> Batch:
    """At the end, where no earlier token can see it."""
    if len(batch) == 1:
        return alone(batch[0])
    return Batch(torch.tensor([window + window[-1:] * (len(batch[0]) - len(window)) for window in batch]))


def _verdict(sums: Tensor, windows: list[list[int]]) -> Verdict:
    """The standard error is taken over windows, since the tokens of one are alike."""
    means, counts = summarise(sums.sum(dim=0), windows), torch.tensor([len(window) - 1 for window in windows])
    residuals = sums[:, 2] - means["kl"] * counts
    error = None
    if len(counts) > 1:
        error = float((residuals.square().sum() * len(counts) / (len(counts) - 1)).sqrt() / counts.sum())
    return Verdict(**means | {"kl": max(means["kl"], 0.0)}, kl_error=error, tokens=int(counts.sum()))
