"""Replay on fixed buffers. The CPU backend records bare addresses, as a CUDA graph does, and stands in for one."""

import pytest
import torch

from models import DEVICE, TOKENS, runner_for
from serve import graphs, runner
from serve.sequence import Chunk


@pytest.fixture(params=["cpu", "triton"] if DEVICE.type == "cuda" else ["cpu"])
def load(request, tiny, quantized, monkeypatch):
    monkeypatch.setattr(runner, "bucket_sizes", lambda _, most: graphs.bucket_sizes(torch.device("cuda"), most))
    return lambda family="llama", **settings: runner_for(quantized(tiny(family)), backend=request.param, **settings)


def decode(served, counts):
    """Sequence s owns blocks 2s and 2s + 1. Padding rows point at block 0, or at a table left by a larger step."""
    served.run([Chunk(TOKENS[s : s + 14], 0, [2 * s], 1) for s in range(8)])
    lengths, logits = [14] * 8, []
    for count in counts:
        logits.append(served.run([Chunk([TOKENS[s]], lengths[s], [2 * s, 2 * s + 1], 1) for s in range(count)]).clone())
        lengths[:count] = [length + 1 for length in lengths[:count]]
    return torch.cat(logits)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_padded_replays_equal_eager_steps(load, family):
    counts, replayed = [8, 3, 5, 1, 3, 7, 8], load(family, weight_only=True)
    addresses = [buffer.data_ptr() for buffer in (replayed.graphs._tokens, replayed.graphs._tables)]
    actual, expected = decode(replayed, counts), decode(load(family, weight_only=True, enforce_eager=True), counts)
    assert torch.allclose(actual, expected, rtol=0, atol=1e-4 * (replayed.ops.name != "cpu"))
    assert replayed.graphs.sizes == [1, 2, 4, 8] and replayed.graphs._checked == {1, 4, 8}
    assert addresses == [buffer.data_ptr() for buffer in (replayed.graphs._tokens, replayed.graphs._tables)]


def test_a_replay_runs_no_python_op_and_padding_makes_no_nan(load, monkeypatch):
    served = load()
    served.graphs.record_all()
    decode(served, [3])
    monkeypatch.setattr(served.decoder, "forward", None)
    assert served.run([Chunk([1], 15, [2 * s], 1) for s in range(3)]).isfinite().all()
    assert served.graphs._replays[4]().isfinite().all()


@pytest.mark.parametrize("fault", ["capture fails", "stale replay"])
def test_a_fault_turns_graphs_off_loudly_and_the_answer_stays_right(load, monkeypatch, caplog, fault):
    served = load()
    served.graphs._replays.clear()
    monkeypatch.setattr(served.ops, "capture", lambda step: 1 / 0 if fault == "capture fails" else step().mul(0).clone)
    assert torch.equal(decode(served, [2, 2]), decode(load(enforce_eager=True), [2, 2]))
    assert caplog.text.count("DECODE GRAPHS ARE OFF") == 1 and not served.graphs.sizes
