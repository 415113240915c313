"""Steps without Python: recorded once per padded shape, then replayed on fixed buffers.

On a GPU these are CUDA graphs. The CPU backend replays its list of C calls in the same way.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fp8_format.errors import first_line
from fp8_kernels.costs import StepCosts
from fp8_kernels.interface import Backend
from fp8_kernels.operands import Batch

from ..parallel.step import StepShape
from .batches import SequenceTable

_INPUTS = (
    "tokens",
    "positions",
    "angles",
    "slots",
    "starts",
    "table_rows",
    "state_rows",
)  # a batch's tables never move
# Where all-reduces add in no fixed order, FP8 rounding grows the difference to several percent of the
# logits' spread. A replay that reads stale inputs is off by about all of it.
_UNORDERED_TOLERANCE = 0.25

Forward = Callable[[Batch, Tensor | None, Tensor], Tensor]  # (batch, wanted rows, where the logits go)

logger = logging.getLogger(__name__)


class Bucket(NamedTuple):
    shape: StepShape
    decode: bool  # every sequence has one token


def plan_buckets(costs: StepCosts, max_sequences: int, step_tokens: int) -> list[Bucket]:
    """The cheapest first."""
    decode_sizes = _up_to(costs.decode_sizes, step_tokens if costs.replays_runs else max_sequences)
    buckets = [Bucket(StepShape(size, size, size), decode=True) for size in decode_sizes]
    for size in _up_to(costs.mixed_sizes, step_tokens):
        sequences = min(size, decode_sizes[-1])
        buckets.append(Bucket(StepShape(size, sequences, sequences), decode=False))
    return buckets


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    """The first that reaches the limit is cut down to it."""
    return sorted({min(size, limit) for size in sizes})


def bucket_for(buckets: list[Bucket], shape: StepShape) -> Bucket | None:
    """None if the step must run eagerly."""
    for bucket in buckets:
        if bucket.decode == shape.decode and shape.tokens <= bucket.shape.tokens:
            return bucket if max(shape.sequences, shape.logits) <= bucket.shape.sequences else None
    return None


class Graphs:
    def __init__(
        self,
        ops: Backend,
        forward: Forward,
        table: SequenceTable,
        buckets: list[Bucket],
        logits: Tensor,
        least: Callable[[int], int],
        reproducible: bool,
    ) -> None:
        """Every graph writes to `logits`. `least` is over the ranks, which must all replay or none."""
        self._ops, self._forward, self._table, self._logits = ops, forward, table, logits
        self._least, self._reproducible = least, reproducible
        self.buckets = buckets  # empty once graphs are off
        self._buffers: dict[Bucket, list[Tensor]] = {}  # the inputs that it was recorded on
        self._replays: dict[Bucket, Callable[[], Tensor]] = {}
        self._checked: set[Bucket] = set()

    def record_all(self) -> None:
        """On padding alone, and the largest first, so that the others fit in its memory."""
        for bucket in sorted(self.buckets, reverse=True):
            if self.buckets:
                eager = self._load(bucket, *self._table.advance(self._table.describe([]), *bucket))
                self._guarded(bucket, partial(self._record, bucket, eager))

    def run(self, bucket: Bucket, batch: Batch, wanted: Tensor, rows: int) -> Tensor:
        """The first `rows` logits of a batch that is padded to the bucket."""
        if bucket not in self._checked:
            repeatable = replace(batch, state_rows=torch.full_like(batch.state_rows, -1))
            self._guarded(bucket, partial(self._check, bucket, self._load(bucket, repeatable, wanted), rows))
        eager = self._load(bucket, batch, wanted)
        return self._replays.get(bucket, eager)()[:rows]

    def turn_off(self, reason: str) -> None:
        logger.warning("GRAPHS ARE OFF, and steps will be slower: %s", reason)
        self.release()

    def release(self) -> None:
        self.buckets, self._replays, self._checked = [], {}, set()

    def _load(self, bucket: Bucket, batch: Batch, wanted: Tensor) -> Callable[[], Tensor]:
        """Copy a step into the fixed buffers. Returns its eager forward pass on them."""
        inputs = [*(getattr(batch, name) for name in _INPUTS), wanted]
        if bucket not in self._buffers:
            with torch.inference_mode(False):  # so that either mode may write to them
                self._buffers[bucket] = [torch.empty_like(values) for values in inputs]
        buffers = self._buffers[bucket]
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(values)

        def eager() -> Tensor:
            fixed = replace(batch, **dict(zip(_INPUTS, buffers, strict=False)))  # type: ignore[arg-type]
            return self._forward(fixed, None if bucket.decode else buffers[-1], self._logits[: bucket.shape.logits])

        return eager

    def _record(self, bucket: Bucket, eager: Callable[[], Tensor]) -> None:
        self._replays[bucket] = self._ops.capture(eager)

    def _check(self, bucket: Bucket, eager: Callable[[], Tensor], rows: int) -> None:
        """A step that moves no state only rewrites its own cache slots, and the same kernels give the same bits."""
        if bucket not in self._replays:
            self._record(bucket, eager)
        rows = max(rows, 1)  # a step that wants no logits still gets those of its first token
        expected = eager()[:rows].nan_to_num(0, 0, 0)
        self._logits[:rows].fill_(torch.nan)
        error = self._replays[bucket]()[:rows].nan_to_num(0, 0, 0).sub_(expected).norm()
        spread = expected.sub_(expected.mean(dim=1, keepdim=True)).norm()
        if error > (0 if self._reproducible else _UNORDERED_TOLERANCE) * spread:
            raise RuntimeError("its first replay differs from an eager step")
        self._checked.add(bucket)

    def _guarded(self, bucket: Bucket, action: Callable[[], None]) -> None:
        fault = None
        try:
            action()
        except Exception as error:
            fault = first_line(error)
        if not self._least(fault is None):
            self.turn_off(f"the graph for {bucket.shape.tokens} tokens failed: {fault or 'on another rank'}")
