"""Times the two ops of a recurrent mixer."""

import math
from functools import partial

import torch
from torch import Tensor

from fp8_kernels.backends import create_backend
from fp8_kernels.gpu import verify
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE, Batch, Recurrence, ceil_div
from serve.runtime.batches import make_batch
from serve.runtime.sequence import Chunk

from .gemm import milliseconds
from .isolation import Failure
from .sizes import Mixer, Sizes
from .tables import print_header, print_row


def time_mixers(sizes: Sizes) -> None:
    ops = create_backend("triton", torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
    title = (
        "One layer's recurrent ops. The rate counts a read and a write of each state, which is what bounds decoding."
    )
    print_header(title, "Op", "sequences x tokens", "us", "ns a token", "GB/s of state")
    wrong = 0
    for name, mixer in sizes.mixers.items():
        for sequences, tokens in sizes.mixer_steps:
            chunk = Chunk([0] * tokens, 1, [0] * ceil_div(tokens + 1, PAGE), 0)
            batch, _ = make_batch([chunk] * sequences, 0, ops.device)
            for op, (operands, shape) in _calls(ops, mixer, sequences * tokens).items():
                state = torch.randn(sequences, *shape, device=ops.device)
                fault = _fault(ops, op, operands, state, batch)
                cells = [f"WRONG: {fault}", "", ""] if fault else _timed(ops, op, operands, state, batch, sizes)
                print_row(f"{name}: {op}", f"{sequences} x {tokens}", *cells)
                wrong += fault is not None
    if wrong:
        raise Failure(f"the recurrent ops are wrong at {wrong} shapes")


def _calls(ops: Backend, mixer: Mixer, tokens: int) -> dict[str, tuple[tuple[object, ...], tuple[int, ...]]]:
    """Each op's leading arguments, and the shape of a sequence's state."""
    randn = partial(torch.randn, device=ops.device)
    heads, key_heads, keys, values = mixer.heads, mixer.key_heads, mixer.keys, mixer.values
    columns = heads * values + 2 * key_heads * keys
    convolution = randn(tokens, columns).to(ops.dtype), randn(4, columns), None, True
    q, k = (randn(tokens, key_heads, keys).to(ops.dtype) for _ in range(2))
    log_decay = -randn((tokens, heads, keys) if mixer.per_key else (tokens, heads)).abs()
    spec = Recurrence(mixer.delta, normalise=mixer.delta, scale=1 / math.sqrt(keys))
    recurrence = q, k, randn(tokens, heads, values).to(ops.dtype), log_decay, randn(tokens, heads).sigmoid(), spec
    return {"convolve": (convolution, (3, columns)), "recur": (recurrence, (heads, keys, values))}


def _fault(ops: Backend, op: str, operands: tuple[object, ...], state: Tensor, batch: Batch) -> str | None:
    ours, theirs = state.clone(), state.clone()
    actual = getattr(ops, op)(*operands, ours, batch)
    expected = verify.reference_op(ops, op)(*operands, theirs, batch)
    return verify.difference((actual, ours), (expected, theirs), ops.dtype)


def _timed(ops: Backend, op: str, operands: tuple[object, ...], state: Tensor, batch: Batch, sizes: Sizes) -> list[str]:
    states = [state.clone() for _ in range(ceil_div(sizes.cold_bytes, state.nbytes))]
    taken = milliseconds(lambda cold: getattr(ops, op)(*operands, cold, batch), states, sizes.repeats)
    return [f"{1e3 * taken:.1f}", f"{1e6 * taken / len(batch.tokens):.0f}", f"{2e-6 * state.nbytes / taken:.0f}"]
