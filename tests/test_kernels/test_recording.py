"""Results on the CPU are tensors of their own, and a recording repeats our calls and the torch ops between them."""

import gc
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.operands import FP8, Norm, Quantizer, Router

pytestmark = pytest.mark.skipif(not usable_isas(), reason="the C core is not built")
aten = torch.ops.aten


@pytest.fixture
def ops():
    return CpuBackend()


@pytest.mark.parametrize("rows", [1, 300])
def test_a_result_lasts_while_any_view_of_it_does(ops, rows):
    x = torch.randn(rows, 256)
    kept = [ops.activate(x + index, "relu", False, None).values[:, 1:] for index in range(4)]
    assert all(torch.equal(view, (x + index).relu()[:, 1:]) for index, view in enumerate(kept))


def test_a_second_prefill_faults_in_no_pages(ops):
    x = torch.randn(1100, 8192)  # past the size that malloc always maps afresh
    faults = []
    for rows in (1100, 1050):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        ops.activate(x[:rows], "relu", False, None)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert faults[1] * 10 < faults[0]


def mixed_step(ops, x):
    weight = ops.pack(torch.randn(4, 32, 32).to(FP8), torch.rand(4, 32, 1), torch.randn(4, 32))
    norm, gate, picks = Norm(torch.rand(32), None, 1e-5), torch.nn.Linear(32, 4), torch.tensor([4, 0, 0, 2, 1])

    @torch.no_grad()
    def step():
        y = x.clone()
        for _ in range(3):
            hidden = ops.add_norm(y, y.flip(0) * 0.5, norm, None).values
            weights, chosen = gate(hidden[None])[0].softmax(-1).topk(2)
            routing = ops.sort_pairs(chosen.int(), weights, 4)
            y = y + ops.combine(ops.scaled_mm(ops.quantize(hidden, Quantizer()), weight, routing), routing)
            routing = ops.route(y[:, :4], Router(2, True))
            y = ops.torch_kernels[aten.mul.Tensor](y, routing.weights[:, :1])
            literal = torch.tensor([1.0, 2.0])
            literal += y[0, :2]
            total = torch.zeros_like(y).index_add_(0, picks, y[picks] * literal.sum().tanh())
            spare = torch.empty(32, 5).t_().copy_(F.layer_norm(total, (32,)))
            y = torch.cat(spare.double().chunk(2, 1)[::-1], 1).float().reshape(32, 5).T.contiguous().view(5, 32)
            y = torch.where(y > 0, y, 1 - y) + torch.arange(32).cos() + torch.stack(y.split(16, 1)).amax()
        return y

    return step


@pytest.mark.parametrize("replayed_inside", [False, True])
@pytest.mark.parametrize("recorded_inside", [False, True])
def test_a_replay_gives_the_eager_bits_in_and_out_of_inference_mode(ops, recorded_inside, replayed_inside):
    x = torch.randn(5, 32)
    step = mixed_step(ops, x)
    with torch.inference_mode(recorded_inside):
        replay, other = ops.capture(step), ops.capture(mixed_step(ops, torch.randn(5, 32)))
    for _ in range(3):
        x.normal_()
        with torch.inference_mode(replayed_inside):
            expected = step()
            other()
            assert expected.isfinite().all() and torch.equal(replay(), expected)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "read",
    [
        lambda x: x * x[0].item(),
        lambda x: x if x[0] else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * float(x.numpy()[0]),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[: x.long()[0]],
        lambda x: x.repeat_interleave(x.long()),
        lambda x: x * torch.equal(x, x + 1),
    ],
)
def test_a_step_that_reads_a_value_on_the_host_is_refused(ops, read, inference):
    x = torch.ones(3)
    with torch.inference_mode(inference), pytest.raises(RuntimeError, match="on the host"):
        ops.capture(lambda: read(x))
    assert torch.equal(ops.capture(lambda: x + 1)(), x + 1)


def test_recordings_reuse_their_memory_and_leave_eager_results_alone(ops):
    x = torch.randn(64, 1024)

    def step():
        y = x
        for _ in range(20):
            y = ops.activate(y.sin(), "silu", False, None).values
        return y

    replays = [ops.capture(step) for _ in range(2)]
    assert ops._recorded_pool.nbytes <= 4 * x.nbytes
    eager = [step() for _ in range(4)]
    expected = eager[0].clone()
    x.normal_()
    assert all(torch.equal(replay(), step()) for replay in replays)
    assert all(torch.equal(result, expected) for result in eager)


def test_neighbouring_calls_are_joined_across_views(ops, monkeypatch):
    x, runs, run = torch.randn(4, 8), [], ops.library.run
    monkeypatch.setattr(ops.library, "run", lambda calls: (runs.append(calls), run(calls)))
    add = ops.torch_kernels[aten.add.Tensor]
    replay = ops.capture(lambda: add(ops.activate(x, "relu", False, None).values.view(8, 4).T, x)[1:])
    runs.clear()
    x.normal_()
    assert torch.equal(replay(), (x.relu().view(8, 4).T + x)[1:]) and len(runs) == 1


def test_a_replay_waits_for_its_collectives():
    store, inputs = dist.HashStore(), torch.randn(2, 4, 50_000)

    def rank(index):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        group, kind = dist.ProcessGroup(store, index, 2), dist.ProcessGroup.BackendType.GLOO
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, index, 2, options))
        x = torch.zeros(4, 50_000)

        def step():
            total = x * 2
            group.allreduce([total]).wait()
            return total + 1

        replay = CpuBackend().capture(step)
        x.copy_(inputs[index])
        return replay()

    with ThreadPoolExecutor(2) as ranks:
        assert all(torch.equal(result, inputs.sum(0) * 2 + 1) for result in ranks.map(rank, range(2)))


def test_a_replay_holds_its_operands_and_frees_them_with_itself(ops):
    x = torch.randn(4, 8)
    storage, held = weakref.ref(x.untyped_storage()), [x]
    replay = ops.capture(lambda: ops.activate(held.pop(), "relu", False, None).values)
    del x
    gc.collect()
    assert storage() is not None
    del replay
    gc.collect()
    assert storage() is None
