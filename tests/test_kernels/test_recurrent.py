"""`convolve` and `recur` on every backend, against their formulas in float64.

Without a GPU, Triton is interpreted with every load and store checked against its tensors' bounds.
"""

import pytest
import torch

from bounds import checked_bounds
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.cpu.memory import lazy_zeros
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.verify import verifying
from fp8_kernels.reference import Reference
from models import DEVICE
from recurrent_steps import (
    CASES,
    NO_ROW,
    OTHERS,
    ROWS,
    SMALL,
    Run,
    assert_close,
    assert_same_bits,
    batch_of,
    check_step,
)
from test_compilation import TARGETS, assert_as_intended, compiled


@pytest.fixture(params=["reference", *usable_isas(), "triton", "triton-bfloat16"])
def ops(request):
    if request.param == "reference":
        yield Reference(torch.device("cpu"))
    elif request.param.startswith("triton"):
        with checked_bounds():
            yield TritonBackend(DEVICE, torch.bfloat16 if request.param.endswith("bfloat16") else torch.float32)
    else:
        yield CpuBackend(request.param)


@pytest.mark.parametrize("name", SMALL)
def test_a_ragged_step_with_strides_empty_runs_and_padding(ops, name):
    before = torch.randn(ROWS, *SMALL[name].state_shape)
    before[4] = torch.nan
    runs = [Run(2, 9, 1), Run(NO_ROW, 0, 0), Run(4, 0, 2), Run(0, 1, 5), Run(NO_ROW, 0, 0)]
    check_step(ops, SMALL[name], runs, before, padding=2, gap=3)


@pytest.mark.parametrize("name", OTHERS)
def test_other_sizes(ops, name):
    check_step(ops, OTHERS[name], [Run(1, 7, 2), Run(0, 0, 1)], torch.randn(2, *OTHERS[name].state_shape))


@pytest.mark.parametrize("name", ["convolution", "delta rule, by key", "mamba-1"])
def test_a_state_goes_to_its_state_row_or_nowhere(ops, name):
    """The first run is longer than what any backend takes at a time."""
    runs = [Run(1, 5, 35, -1), Run(0, 0, 1, -1), Run(2, 3, 1, -1), Run(3, 8, 2, 5)]
    check_step(ops, CASES[name], runs, torch.randn(ROWS, *CASES[name].state_shape))


@pytest.mark.parametrize("name", ["convolution", "delta rule", "mamba-1"])
def test_a_reused_row_forgets_its_last_sequence(ops, name):
    state = torch.full((2, *CASES[name].state_shape), torch.nan)
    for runs in ([Run(1, 0, 4)], [Run(1, 0, 1), Run(0, 0, 1)], [Run(0, 1, 1), Run(1, 1, 1)]):
        state = check_step(ops, CASES[name], runs, state)


@pytest.mark.parametrize("name", ["convolution", "delta rule", "mamba-1"])
def test_a_step_of_padding_alone_touches_no_state(ops, name):
    check_step(ops, CASES[name], [Run(NO_ROW, 0, 0)] * 2, torch.randn(1, *CASES[name].state_shape), padding=2)


@pytest.mark.parametrize("name", ["delta rule", "mamba-1"])
def test_zero_keys_and_total_decay(ops, name):
    case = CASES[name]
    q, k, v, log_decay, beta = inputs = case.inputs(4, ops.dtype)
    k[1], q[1], log_decay[2], log_decay[3] = 0, 0, -torch.inf, -95
    state = torch.zeros(1, *case.state_shape, device=ops.device)
    out = case.bound(ops)([x.to(ops.device) for x in inputs], state, batch_of([Run(0, 0, 4)], ops.device))
    y, after = case.exact(torch.zeros(case.state_shape).double(), *(x.double() for x in (q, k, v, log_decay, beta)))
    assert_close(out, y, ops.dtype)
    assert_close(state[0], after, torch.float32)


def in_chunks(ops, case, inputs, lengths, neighbour=0):
    """One sequence's results and last state. Each chunk follows a run of `neighbour` tokens of another."""
    state = torch.full((2, *case.state_shape), torch.nan, device=ops.device)
    results, position = [], 0
    for length in lengths:
        pairs = zip(case.inputs(neighbour, ops.dtype), inputs, strict=True)
        chunk = [torch.cat([other, x[position : position + length]]).to(ops.device) for other, x in pairs]
        batch = batch_of([Run(0, 0, neighbour), Run(1, position, length)], ops.device)
        results.append(case.bound(ops)(chunk, state, batch)[neighbour:])
        position += length
    return torch.cat(results), state[1]


@pytest.mark.parametrize("name", ["convolution", "delta rule, by key", "mamba-1"])
def test_chunks_add_up_to_the_whole(ops, name):
    case, lengths = CASES[name], [1, 2, 18, 1]
    inputs = case.inputs(sum(lengths), ops.dtype)
    y, after = case.exact(torch.zeros(case.state_shape).double(), *(x.double() for x in inputs))
    out, state = in_chunks(ops, case, inputs, lengths)
    assert_close(out, y, ops.dtype)
    assert_close(state, after, torch.float32)


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("name", CASES)
def test_on_a_cpu_no_bit_depends_on_chunks_neighbours_or_threads(isa, name):
    ops, case = CpuBackend(isa), CASES[name]
    inputs = case.inputs(70, ops.dtype)
    torch.set_num_threads(1)
    whole = in_chunks(ops, case, inputs, [70])
    for threads, lengths, neighbour in ((1, [1] * 70, 0), (3, [2, 33, 35], 5)):
        torch.set_num_threads(threads)
        for actual, expected in zip(in_chunks(ops, case, inputs, lengths, neighbour), whole, strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.skipif(not usable_isas(), reason="the C core is not built")
@pytest.mark.parametrize("name", ["convolution", "delta rule", "mamba-1"])
def test_a_recorded_step_follows_its_batch(name):
    ops, case = CpuBackend(), CASES[name]
    inputs, state = case.inputs(4, ops.dtype), torch.randn(ROWS, *case.state_shape)
    batch = batch_of([Run(NO_ROW, 0, 0)] * 3, ops.device, padding=4)
    replay = ops.capture(lambda: case.bound(ops)(inputs, state, batch))
    other, eager = batch_of([Run(3, 0, 1), Run(1, 6, 2), Run(2, 4, 1, -1)], ops.device), state.clone()
    for field in ("positions", "starts", "table_rows", "state_rows"):
        getattr(batch, field).copy_(getattr(other, field))
    assert_same_bits(replay(), case.bound(ops)(inputs, eager, other))
    assert_same_bits(state, eager)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="only a CPU's untouched memory is free")
@pytest.mark.parametrize("name", ["convolution", "delta rule", "mamba-1"])
def test_a_state_beyond_32_bits_of_offset(ops, name):
    case, before = CASES[name], torch.randn(CASES[name].state_shape)
    state = lazy_zeros((2**31 + before.numel(),), torch.float32).as_strided(
        (3, *before.shape), (2**30, *before.stride())
    )
    state[2] = before
    inputs = case.inputs(1, ops.dtype)
    y, after = case.exact(before.double(), *(x.double() for x in inputs))
    assert_close(case.bound(ops)(inputs, state, batch_of([Run(2, 1, 1)], ops.device)), y, ops.dtype)
    assert_close(state[2], after, torch.float32)


@pytest.mark.parametrize("forgets", [False, True])
@pytest.mark.parametrize(("name", "op"), [("convolution", "convolve"), ("delta rule", "recur")])
def test_the_start_up_check_advances_a_state_once_and_compares_it(monkeypatch, name, op, forgets):
    def forgetful(ops, *operands):
        return kernel(ops, *operands[:-2], operands[-2].clone(), operands[-1])

    kernel, ops = getattr(TritonBackend, op), TritonBackend(DEVICE)
    if forgets:
        monkeypatch.setattr(TritonBackend, op, forgetful)
    with verifying(ops) as retired:
        check_step(ops, CASES[name], [Run(1, 3, 2)], torch.randn(2, *CASES[name].state_shape), gap=3)
    assert retired == ([op] if forgets else [])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_the_kernels_compile_without_spills(target):
    parts = ["usual", "rare"] if target == "sm_90" else ["usual"]
    kernels = compiled(target, *parts, script="compile_recurrent.py")
    assert {kernel["kernel"] for kernel in kernels} == {"convolve_kernel", "recur_kernel"}
    assert_as_intended(kernels, target)
