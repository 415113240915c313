"""The start-up proof: two interleaved, chunked sequences must give what the plain forward gives for each alone."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fp8_format.discovery.mixing import Unpackable
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE, Batch, ceil_div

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
# A cache's largest value that leaves float16 room both ways: for longer texts, and above its subnormals.
_FLOAT16_PEAKS = 2.0**-8, 2.0**12


class Expected:
    """The plain forward's logits. Activations are not rounded, since that would turn noise into differences."""

    def __init__(self, plain: Callable[[], Tensor], calls: Calls) -> None:
        dtype = calls.ops.dtype
        with calls.switched(unrounded=True):
            self.logits = plain()
            self._tolerance = _TOLERANCE
            if dtype != torch.float32:  # 16-bit noise grows with the model, so it is measured
                with calls.switched(jitter=torch.finfo(dtype).eps):
                    self._tolerance += 2 * self._error(plain(), list(range(len(self.logits))))

    def fault(self, logits: Tensor, rows: list[int]) -> str | None:
        """What is wrong with these rows, if anything."""
        error = self._error(logits, rows)
        return None if error <= self._tolerance else f"its logits are {error:.1%} from the plain forward's"

    def _error(self, logits: Tensor, rows: list[int]) -> float:
        """Relative, of the token at the upper quartile: noise may flip a few tokens' choice of experts."""
        spread = (self.logits - self.logits.mean(dim=1, keepdim=True)).norm(dim=1)
        errors = ((logits - self.logits).norm(dim=1) / spread).cpu()
        return float(errors[rows].quantile(0.75))


class Proof:
    def __init__(self, model: Any, calls: Calls) -> None:
        self._calls = calls
        self.state_bytes = self.token_bytes = 0  # what a sequence keeps outside our caches: at once, and per token
        self.fits_float16 = True  # what it caches

        def plain() -> Tensor:
            prompts = (torch.tensor([tokens], device=calls.ops.device) for tokens in _TOKENS)
            return torch.cat([model(input_ids=ids, use_cache=False).logits[0].float() for ids in prompts])

        self._expected = Expected(plain, calls)
        self.vocabulary = self._expected.logits.shape[1]

    def check(self, forward: Forward) -> Forward:
        """Returns it, or raises Unpackable."""
        ops, done = self._calls.ops, [0, 0]
        groups = len(forward.caches.groups)
        caches = trial_caches(forward.caches, ops)
        logits = self._expected.logits.clone()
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
        if fault := self._expected.fault(logits, computed):
            if forward.states and not forward.states.stepwise:
                forward.states.stepwise = True
                return self.check(forward)
            raise Unpackable(fault)
        if ops.cache_dtype != ops.dtype:
            self.fits_float16 = _fits_float16(forward.caches, caches, batch)
        return forward


def _fits_float16(spec: CacheSpec, caches: Caches, batch: Batch) -> bool:
    """Of caches that began as zeros."""
    least, most = _FLOAT16_PEAKS
    for layer, cache in zip(spec.attentions, caches.paged, strict=True):
        blocks = batch.tables[layer.group].flatten()
        if not all(least < half[blocks].abs().max() < most for half in cache):
            return False
    return True


def trial_caches(spec: CacheSpec, ops: Backend) -> Caches:
    return spec.allocate(ops, blocks=2 * ceil_div(PROVED_LENGTH, PAGE) * len(spec.groups), rows=2)


def trial_batch(
    runs: tuple[tuple[int, int], ...],
    done: list[int],
    groups: int,
    device: torch.device,
    tokens: Sequence[list[int]] = _TOKENS,
) -> Batch:
    """Of two sequences. Each has the row of its number, and in every group as many blocks as the longer needs."""

    def integers(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    places = [(sequence, done[sequence] + offset) for sequence, count in runs for offset in range(count)]
    owners, positions = (integers(column) for column in zip(*places, strict=True))
    rows = integers([sequence for sequence, _ in runs])
    pages = ceil_div(max(map(len, tokens)), PAGE)
    tables = integers(range(groups * 2 * pages)).view(groups, 2, pages)
    return Batch(
        tokens=integers([tokens[sequence][position] for sequence, position in places]),
        positions=positions,
        angles=positions.clone(),
        slots=(tables[:, owners, 0] * PAGE + positions).contiguous(),
        starts=integers([0, *accumulate(count for _, count in runs)]),
        table_rows=rows,
        state_rows=rows,
        tables=tables,
        longest_run=1 if len(places) == len(runs) else len(places),
    )
