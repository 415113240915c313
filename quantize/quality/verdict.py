"""Measures a written checkpoint against its original. It is the one module of the quantizer that uses the server."""

import copy
import gc
import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import refusing
from fp8_format.errors import Fp8KitError
from serve.model.generic.layerwise import Layerwise, measuring_backend

from .allowance import logit_rows
from .distance import summarise, window_sums
from .outcome import Verdict

_BATCH_TOKENS = 2048  # each batch reads the whole model once


@dataclass
class Judge:
    """The original runs once, however many checkpoints are measured."""

    original: Checkpoint
    windows: list[list[int]]
    device: torch.device
    firsts: Sequence[int] = ()  # the first position to score in each window, if not 0
    _states: list[Any] | None = None

    def measure(self, written: Checkpoint, spared: Container[str] = (), ignored: Iterable[str] = ()) -> Verdict:
        """As if the `spared` projections had 16-bit activations, and the `ignored` ones were the original's."""
        written = copy.copy(written)
        written.stored = written.stored | {name: self.original.stored[name] for name in ignored}
        batches, sums = self._batches(), []
        step = logit_rows(written.inventory)
        firsts, scored = dict(zip(map(tuple, self.windows), self.firsts, strict=False)), []
        with refusing(written.inventory.model_type, "cannot run it layer by layer"):
            if self._states is None:
                self._states = [
                    *map(Layerwise(self.original, measuring_backend(self.device)).states, map(_padded, batches))
                ]
            gc.collect()  # a model is a cycle, and the last one's embedding and head are large
            model = Layerwise(written, measuring_backend(self.device), spared)
            for batch, theirs in zip(batches, self._states, strict=True):
                ours = model.states(ids := _padded(batch))
                for index, window in enumerate(batch):
                    sums.append(torch.zeros(4, dtype=torch.float64))
                    scored.append(window[(first := firsts.get(tuple(window), 0)) :])
                    for start in range(first, len(window) - 1, step):
                        rows = slice(start, min(start + step, len(window) - 1))
                        logits, reference = (model.logits(ids, states, index, rows) for states in (ours, theirs))
                        sums[-1] += window_sums(logits, reference, window[start : rows.stop + 1])
            verdict = _verdict(torch.stack(sums), scored)
        if not math.isfinite(verdict.kl):
            raise Fp8KitError("the original or the result gives NaN or infinite logits on the verdict's text")
        return verdict

    def _batches(self) -> list[list[list[int]]]:
        batches: list[list[list[int]]] = []
        for window in sorted(self.windows, key=len, reverse=True):
            if not batches or (len(batches[-1]) + 1) * len(batches[-1][0]) > _BATCH_TOKENS:
                batches.append([])
            batches[-1].append(window)
        return batches


def _padded(batch: list[list[int]]) -> Tensor:
    """At the end, where no earlier token can see it."""
    return torch.tensor([window + window[-1:] * (len(batch[0]) - len(window)) for window in batch])


def _verdict(sums: Tensor, windows: list[list[int]]) -> Verdict:
    """The standard error is taken over windows, since the tokens of one are alike."""
    means, counts = summarise(sums.sum(dim=0), windows), torch.tensor([len(window) - 1 for window in windows])
    residuals = sums[:, 2] - means["kl"] * counts
    error = (
        float((residuals.square().sum() * len(counts) / (len(counts) - 1)).sqrt() / counts.sum())
        if len(counts) > 1
        else None
    )
    return Verdict(**means | {"kl": max(means["kl"], 0.0)}, kl_error=error, tokens=int(counts.sum()))
