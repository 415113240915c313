"""Compiles `convolve` and `recur` for one target with no GPU, as compile_kernels.py does. Prints JSON lines."""

import itertools

import torch

from compile_kernels import Compiler, main
from fp8_kernels.operands import Batch, Recurrence

DELTA_RULE, MAMBA = Recurrence(True, True, 0.1), Recurrence(False)
# Heads, key heads, keys, values, whether each key has a decay, and the rule.
USUAL = {
    "gated delta rule": (32, 16, 128, 128, False, DELTA_RULE),
    "kda": (32, 32, 128, 128, True, DELTA_RULE),
    "mamba-2": (64, 8, 128, 64, False, MAMBA),
    "mamba-1": (8192, 1, 16, 1, True, MAMBA),
}
RARE = {
    "three heads to a key": (48, 16, 128, 128, False, DELTA_RULE),
    "96 keys": (30, 30, 96, 192, False, DELTA_RULE),
    "256 keys": (32, 2, 256, 128, False, MAMBA),
    "tiny": (3, 1, 5, 7, True, DELTA_RULE),
}


def batch_of(sequences, longest_run):
    ints = torch.zeros(sequences + 2, dtype=torch.int32)[1:]
    return Batch(ints, ints, ints, ints[None], ints, ints[1:], ints[1:], ints[None, None], longest_run)


def compile_convolutions(ops, shapes):
    for (width, columns, bias), run in itertools.product(shapes, (1, 16)):
        ops.case = f"{ops.dtype}, {width} taps over {columns} columns, runs of {run}"
        taps, state = torch.empty(width, columns), torch.empty(1, width - 1, columns)
        ops.convolve(ops.empty(run, columns), taps, taps[0] if bias else None, True, state, batch_of(1, run))


def compile_recurrences(ops, cases):
    for name, (heads, key_heads, keys, values, per_key, spec) in cases.items():
        for sequences, run in ((1, 1), (3, 16)):
            ops.case, tokens = f"{ops.dtype}, {name}, {sequences} runs of {run}", sequences * run
            k, v = ops.empty(tokens, key_heads, keys), ops.empty(tokens, heads, values)
            log_decay = torch.empty((tokens, heads, keys) if per_key else (tokens, heads))
            beta = ops.empty(tokens, heads, dtype=None if spec.delta else torch.float32)
            ops.recur(k, k, v, log_decay, beta, spec, torch.empty(1, heads, keys, values), batch_of(sequences, run))


def compile_usual(ops):
    compile_convolutions(ops, [(4, 12288, True)])
    compile_recurrences(ops, USUAL)


def compile_rare(ops):
    compile_convolutions(ops, [(2, 2048, False), (3, 37, True)])
    compile_recurrences(ops, RARE)
    for ops.dtype in (torch.float16, torch.float32):
        compile_usual(ops)


if __name__ == "__main__":
    main(Compiler, {"usual": compile_usual, "rare": compile_rare})
