"""Cases of `convolve` and `recur` with their formulas in float64, and a check of one step against those."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fp8_kernels.operands import Batch, Recurrence

ROWS = 6  # of states
NO_ROW = 1 << 30


class Run(NamedTuple):
    row: int
    position: int
    length: int
    state_row: int | None = None  # None is `row`

    @property
    def written(self):
        return self.row if self.state_row is None else self.state_row


def batch_of(runs, device, padding=0):
    def ints(values):
        return torch.tensor([0, *values], dtype=torch.int32, device=device)[1:]  # unaligned, as in a packed upload

    positions = ints([run.position + offset for run in runs for offset in range(run.length)] + [0] * padding)
    return Batch(
        tokens=positions,
        positions=positions,
        angles=positions,
        slots=positions[None],
        starts=ints(itertools.accumulate((run.length for run in runs), initial=0)),
        table_rows=ints(run.row for run in runs),
        state_rows=ints(run.written for run in runs),
        tables=ints([0] * ROWS).view(1, ROWS, 1),
        longest_run=max(1, *(run.length for run in runs)),
    )


def spaced(tensor, gap):
    """A copy whose rows lie among NaN, and the whole that it is a view of."""
    width = math.prod(tensor.shape[1:])
    whole = tensor.new_full((len(tensor), gap + width + gap), torch.nan)
    return whole[:, gap : gap + width].unflatten(1, tensor.shape[1:]).copy_(tensor), whole


class Convolution:
    def __init__(self, columns, width, bias=True, silu=True):
        generator = torch.Generator().manual_seed(columns)
        self.taps = torch.randn(width, columns, generator=generator)
        self.bias = torch.randn(columns, generator=generator) if bias else None
        self.silu = silu
        self.state_shape = (width - 1, columns)

    def inputs(self, tokens, dtype):
        return [torch.randn(tokens, self.taps.shape[1]).to(dtype)]

    def bound(self, ops):
        taps, bias = self.taps.to(ops.device), None if self.bias is None else self.bias.to(ops.device)
        return lambda inputs, state, batch: ops.convolve(*inputs, taps, bias, self.silu, state, batch)

    def exact(self, state, x):
        history = torch.cat([state, x])
        bias = None if self.bias is None else self.bias.double()
        y = F.conv1d(history.T, self.taps.double().T[:, None], bias, groups=x.shape[1]).T
        return F.silu(y) if self.silu else y, history[len(x) :]


class Rule:
    def __init__(self, heads, key_heads, keys, values, per_key=False, delta=False, normalise=False):
        self.key_heads, self.per_key = key_heads, per_key
        self.spec = Recurrence(delta, normalise, 0.7)
        self.state_shape = (heads, keys, values)

    def inputs(self, tokens, dtype):
        heads, keys, values = self.state_shape
        q, k = torch.randn(2, tokens, self.key_heads, keys) * (3 if self.spec.normalise else keys**-0.5)
        log_decay = -torch.rand((tokens, heads, keys) if self.per_key else (tokens, heads)).square()
        beta = torch.rand(tokens, heads).to(dtype if self.spec.delta else torch.float32)  # as the models give it
        return [q.to(dtype), k.to(dtype), torch.randn(tokens, heads, values).to(dtype), log_decay, beta]

    def bound(self, ops):
        return lambda inputs, state, batch: ops.recur(*inputs, self.spec, state, batch)

    def exact(self, state, q, k, v, log_decay, beta):
        """In the papers' form: S = (I - beta k k^T) D S + beta k v^T."""
        heads, keys, _ = self.state_shape
        state, y = state.clone(), torch.empty_like(v)
        for token, head in itertools.product(range(len(v)), range(heads)):
            query, key = (x[token, head * self.key_heads // heads] for x in (q, k))
            if self.spec.normalise:
                query, key = (x / math.sqrt(x @ x + 1e-6) for x in (query, key))
            transition = torch.diag(log_decay[token, head].exp().expand(keys))
            if self.spec.delta:
                transition = transition - beta[token, head] * torch.outer(key, key @ transition)
            state[head] = transition @ state[head] + beta[token, head] * torch.outer(key, v[token, head])
            y[token, head] = self.spec.scale * query @ state[head]
        return y, state


SMALL = {
    "convolution": Convolution(37, 4),
    "convolution, plain": Convolution(1100, 3, bias=False, silu=False),
    "convolution, two taps": Convolution(1, 2),
    "delta rule": Rule(2, 1, 5, 7, delta=True, normalise=True),
    "delta rule, by key": Rule(1, 1, 19, 3, per_key=True, delta=True),
    "mamba-2": Rule(4, 2, 3, 2),
    "mamba-1": Rule(70, 1, 5, 1, per_key=True),
}
OTHERS = {
    "convolution, one tap": Convolution(20, 1),
    "convolution, seven taps": Convolution(20, 7),
    "convolution, real": Convolution(2048, 4),
    "delta rule, real": Rule(2, 1, 128, 128, delta=True, normalise=True),
    "delta rule, ragged strips": Rule(1, 1, 33, 85, delta=True, normalise=True),
    "delta rule, one value": Rule(6, 2, 4, 1, per_key=True, delta=True, normalise=True),
    "kda, real": Rule(1, 1, 128, 128, per_key=True, delta=True, normalise=True),
    "mamba-2, real": Rule(2, 1, 128, 64),
    "mamba-1, real": Rule(130, 1, 16, 1, per_key=True),
    "one of everything": Rule(1, 1, 1, 1),
}
CASES = SMALL | OTHERS


def assert_close(actual, exact, dtype):
    """Within float32's sums, and one rounding to `dtype`."""
    if not exact.numel():
        return
    error, tolerance = actual.cpu().double() - exact, 2e-6 if dtype == torch.float32 else 2**-8
    assert error.abs().max() <= tolerance * exact.abs().max()
    assert error.norm() <= tolerance * exact.norm()


def assert_same_bits(actual, expected):
    assert torch.equal(actual.cpu().float().view(torch.int32), expected.cpu().float().view(torch.int32))


def check_step(ops, case, runs, before, padding=0, gap=0):
    """Returns the states after it."""
    inputs = case.inputs(sum(run.length for run in runs) + padding, ops.dtype)
    state, whole = spaced(before.to(ops.device), gap)
    operands = [spaced(x.to(ops.device), gap * (1 + index))[0] for index, x in enumerate(inputs)]
    out = case.bound(ops)(operands, state, batch_of(runs, ops.device, padding))
    assert out.dtype == ops.dtype and len(out) == len(inputs[0])
    untouched, start = spaced(before, gap)[1], 0
    for run in runs:
        if not run.length:
            continue
        tokens = slice(start, start + run.length)
        start += run.length
        initial = before[run.row] if run.position else torch.zeros(case.state_shape)
        y, after = case.exact(initial.double(), *(x[tokens].double() for x in inputs))
        assert_close(out[tokens], y, ops.dtype)
        if run.written >= 0:
            assert_close(state[run.written], after, torch.float32)
            untouched[run.written, gap : gap + after.numel()] = state[run.written].flatten().cpu()
    assert_same_bits(whole, untouched)
    return state.cpu().clone()
