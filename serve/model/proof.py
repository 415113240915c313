"""The start-up proof: two interleaved, chunked sequences must give what the plain forward gives for each alone."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fp8_format.discovery.mixing import Unpackable
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE, Batch

from .caches import Caches, CacheSpec
from .calls import Calls
from .forwards.base import Forward
from .forwards.states import nbytes

# Each step's runs, as (sequence, tokens). They are short, so that a leak or a lost state reaches most tokens.
_STEPS = (
    ((0, 5), (1, 3)),
    ((1, 4), (0, 1)),
    ((0, 1), (1, 1)),
    ((0, 6), (1, 1)),
    ((1, 3), (0, 5)),
    ((0, 1),),
    ((1, 1),),
)
_TOKENS = [
    [10 + 37 * (index + 20 * sequence) % 191 for index in range(length)] for sequence, length in enumerate((19, 13))
]
_SOME_WANTED = (0, 3)  # these steps ask for all logits but the first
PROVED_LENGTH = max(map(len, _TOKENS))
_TOLERANCE = 1e-3  # float32's own noise is a hundred times less


class Proof:
    """Activations are not rounded meanwhile, since that would turn noise into differences."""

    def __init__(self, model: Any, calls: Calls) -> None:
        self._calls = calls
        ops = calls.ops
        self.state_bytes = self.token_bytes = 0  # what a sequence keeps outside our caches: at once, and per token

        def plain() -> Tensor:
            ids = (torch.tensor([tokens], device=ops.device) for tokens in _TOKENS)
            return torch.cat([model(input_ids=each, use_cache=False).logits[0].float() for each in ids])

        with calls.switched(unrounded=True):
            self._expected, self._tolerance = plain(), _TOLERANCE
            if ops.dtype != torch.float32:  # 16-bit noise grows with the model, so it is measured
                with calls.switched(jitter=torch.finfo(ops.dtype).eps):
                    self._tolerance += 2 * self._error(plain(), list(range(len(self._expected))))
        self.vocabulary = self._expected.shape[1]

    def check(self, forward: Forward) -> Forward:
        """Returns it, or raises Unpackable."""
        ops, done = self._calls.ops, [0, 0]
        groups = len(forward.caches.groups)
        caches = trial_caches(forward.caches, ops)
        logits = self._expected.clone()
        computed = []  # its rows that have been replaced
        with self._calls.switched(unrounded=True):
            for step, runs in enumerate(_STEPS):
                batch = trial_batch(runs, done, groups, ops.device)
                rows: list[int] = []
                for sequence, count in runs:
                    first = sequence * len(_TOKENS[0]) + done[sequence]
                    rows += range(first, first + count)
                    done[sequence] += count
                wanted = None
                if step in _SOME_WANTED:
                    wanted = torch.arange(1, len(rows), dtype=torch.int32, device=ops.device)
                    rows = rows[1:]
                logits[rows] = forward(batch, caches, wanted).float()
                computed += rows
        if forward.states:
            longer, shorter = (nbytes(forward.states.caches[sequence]) for sequence in (0, 1))
            self.state_bytes, self.token_bytes = longer, max(longer - shorter, 0) // (done[0] - done[1])
            forward.states.retain(())
        error = self._error(logits, computed)
        if not error <= self._tolerance:
            if forward.states and not forward.states.stepwise:
                forward.states.stepwise = True
                return self.check(forward)
            raise Unpackable(f"its logits are {error:.1%} from the plain forward's")
        return forward

    def _error(self, logits: Tensor, rows: list[int]) -> float:
        """Relative, of the token at the upper quartile: noise may flip a few tokens' choice of experts."""
        spread = (self._expected - self._expected.mean(dim=1, keepdim=True)).norm(dim=1)
        errors = ((logits - self._expected).norm(dim=1) / spread).cpu()
        return float(errors[rows].quantile(0.75))


def trial_caches(spec: CacheSpec, ops: Backend) -> Caches:
    return spec.allocate(ops, blocks=4 * len(spec.groups), rows=2)


def trial_batch(runs: tuple[tuple[int, int], ...], done: list[int], groups: int, device: torch.device) -> Batch:
    """Sequence s has row s, and in each group two blocks."""

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    places = [(sequence, done[sequence] + offset) for sequence, count in runs for offset in range(count)]
    positions = [position for _, position in places]
    rows = integers([sequence for sequence, _ in runs])
    firsts = range(0, 4 * groups, 4)  # of each group's blocks
    return Batch(
        tokens=integers([_TOKENS[sequence][position] for sequence, position in places]),
        positions=integers(positions),
        angles=integers(positions),
        slots=integers(
            [[(first + 2 * sequence) * PAGE + position for sequence, position in places] for first in firsts]
        ),
        starts=integers([0, *accumulate(count for _, count in runs)]),
        table_rows=rows,
        state_rows=rows,
        tables=integers([[[first, first + 1, 0, 0], [first + 2, first + 3, 0, 0]] for first in firsts]),
        longest_run=1 if len(places) == len(runs) else len(places),
    )
