"""Replay on fixed buffers: CUDA graphs on the simulated device or a real one, and the CPU backend's recorded calls."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from fp8_kernels.costs import GPU_COSTS
from models import DEVICE, TOKENS, assert_tight, runner_for
from serve.runtime import graphs, model_runner
from serve.runtime.sequence import Chunk
from simulated_cuda import simulated_cuda


@pytest.fixture
def load(request, tiny, quantized, monkeypatch):
    backend = getattr(request, "param", "cpu")
    monkeypatch.setattr(model_runner, "check_kernels", lambda *_: [])  # slow when interpreted, and tested on its own
    if backend == "cpu":  # a GPU's decode buckets, so that there is padding
        buckets = [bucket for bucket in graphs.plan_buckets(GPU_COSTS, 4, 32) if bucket.decode]
        monkeypatch.setattr(model_runner, "plan_buckets", lambda *_: buckets)
    with contextlib.ExitStack() as stack:

        def make(family="llama", **settings):
            out = quantized(tiny(family, num_hidden_layers=1))
            simulated = settings.setdefault("backend", backend) == "triton" and DEVICE.type == "cpu"
            gpu = stack.enter_context(simulated_cuda()) if simulated else SimpleNamespace()
            gpu.compute = False  # start-up computes only padding
            served, gpu.compute = runner_for(out, max_num_seqs=4, max_num_batched_tokens=32, **settings), True
            return served

        yield make


def steps(served, runs):
    """Each step gives the first sequences that many tokens. Sequence s owns blocks 2s and 2s + 1."""
    done, logits = [0] * 4, []
    for lengths in runs:
        chunks = [
            Chunk(TOKENS[s + done[s] :][:length], done[s], [2 * s, 2 * s + 1], min(length, 1 + (s == 2)))
            for s, length in enumerate(lengths)
        ]
        logits.append(served.run(chunks).to("cpu", copy=True))
        done[: len(lengths)] = [chunk.start + len(chunk.tokens) for chunk in chunks]
    return torch.cat(logits)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # rows of padding
@pytest.mark.parametrize(
    ("load", "family"),
    [
        *(("cpu", family) for family in ("llama", "mixtral", "gpt2")),
        *(pytest.param("triton", family, marks=pytest.mark.slow) for family in ("llama", "mixtral", "gpt2")),
    ],
    indirect=["load"],
)
def test_padded_replays_equal_eager_steps(load, family):
    runs = [[13, 2, 3], [1, 1, 1], [1], [1, 4], [1, 1, 1, 1], [1, 1, 9]]
    expected = steps(load(family, weight_only=True, enforce_eager=True, backend="cpu"), runs)
    replayed = load(family, weight_only=True)
    assert_tight(steps(replayed, runs), expected, 0 if replayed.ops.name == "cpu" else 2e-5)
    mixed = set() if replayed.ops.name == "cpu" else {(16, False), (32, False)}
    assert {(each.shape.tokens, each.decode) for each in replayed.graphs._checked} == {(1, True), (4, True)} | mixed


@pytest.mark.parametrize("load", ["cpu", "triton"], indirect=True)
def test_replays_run_no_python_op_and_share_one_logits_buffer(load, monkeypatch):
    served = load()
    runs = [[1, 1], [1]] + [[3, 1]] * (served.ops.name == "triton")
    expected = steps(served, runs)
    monkeypatch.setattr(served.model, "forward", None)
    assert torch.equal(steps(served, runs), expected)
    batches = ([Chunk([1] * length, 0, [s], 1) for s, length in enumerate(lengths)] for lengths in runs)
    assert len({served.run(chunks).data_ptr() for chunks in batches}) == 1


def test_a_step_beyond_every_bucket_runs_eagerly():
    buckets = graphs.plan_buckets(GPU_COSTS, 256, 4096)
    assert graphs.bucket_for(buckets, graphs.StepShape(17, 17, 17)) == ((32, 32, 32), True)
    assert graphs.bucket_for(buckets, graphs.StepShape(600, 200, 199)) == ((640, 256, 256), False)
    assert graphs.bucket_for(buckets, graphs.StepShape(4096, 1, 0)) == ((4096, 256, 256), False)
    assert graphs.bucket_for(buckets, graphs.StepShape(600, 200, 257)) is None


@pytest.mark.parametrize("reproducible", [True, False])
@pytest.mark.parametrize("fault", ["capture fails", "no replay", "stale inputs", "rounding"])
def test_a_fault_turns_graphs_off_loudly_but_unordered_sums_do_not(load, monkeypatch, caplog, fault, reproducible):
    def capture(step):
        out = step()
        stale = out.roll(1, 0)
        faults = {"no replay": lambda: out, "stale inputs": lambda: out.copy_(stale)}
        return (faults | {"rounding": lambda: step().add_(0.05 * out.std() * torch.randn_like(out))})[fault]

    served, runs = load(), [[5, 6], [1, 1], [1, 1]]
    served.graphs._reproducible = reproducible
    monkeypatch.setattr(served.ops, "capture", capture)
    actual, expected = steps(served, runs), steps(load(enforce_eager=True), runs)
    tolerated = fault == "rounding" and not reproducible
    assert torch.equal(actual, expected) != tolerated
    assert (caplog.text.count("GRAPHS ARE OFF"), bool(served.graphs.buckets)) == (not tolerated, tolerated)
