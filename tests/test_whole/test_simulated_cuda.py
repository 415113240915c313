"""The simulated device catches planted faults, and the quantizer and the server's GPU branch are right on it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from models import DEVICE, SMALL, TOKENS, assert_tight, config_of, tensors_of
from quantize import quantize
from serve import LLM, SamplingParams
from simulated_cuda import DeviceError, simulated_cuda

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU")


@pytest.fixture
def gpu():
    with simulated_cuda(memory=1 << 20) as gpu:
        yield gpu


@triton.jit
def double_kernel(source, target):
    at = tl.arange(0, 4)
    tl.store(target + at, 2 * tl.load(source + at))


@triton.jit
def described_kernel(source, target):
    tl.store(target + tl.arange(0, 4), source.load([0]))


def ramp(device="cuda"):
    return torch.arange(4.0, device=device)


def test_results_stay_on_the_device_in_every_thread(gpu):
    x = ramp()
    there = [x[1:], x * torch.tensor(2.0), x.half(), x.new_zeros(2), torch.ones(1).to(x), x.sort().indices]
    assert all(each.is_cuda and each.device == torch.device("cuda:0") for each in there)
    assert not any(each.is_cuda for each in (x.cpu(), torch.ones(1), torch.zeros_like(x, device="cpu")))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (x + 1).is_cuda).result()
    assert torch.empty(4, device="cuda").isnan().all()


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + ramp("cpu"),
        lambda x: torch.cat([x, ramp("cpu")]),
        lambda x: ramp("cpu")[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: x.numpy(),
        lambda x: double_kernel[(1,)](ramp("cpu"), x),
        lambda x: described_kernel[(1,)](TensorDescriptor.from_tensor(ramp("cpu"), [4]), x),
    ],
)
def test_mixing_fails(gpu, fault):
    with pytest.raises((DeviceError, TypeError), match=r"same device|to numpy|host tensor"):
        fault(ramp())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("action", "uploads", "synchronisations"),
    [
        (lambda x: x[0].item(), 0, 1),
        (lambda x: x.tolist(), 0, 1),
        (lambda x: bool(x[0]), 0, 1),
        (lambda x: x.cpu(), 0, 1),
        (lambda x: x.nonzero(), 0, 1),
        (lambda x: x[x > 1], 0, 1),
        (lambda x: torch.equal(x, x), 0, 1),
        (lambda x: torch.cuda.synchronize(), 0, 1),
        (lambda x: torch.cuda.Event().synchronize(), 0, 1),
        (lambda x: x[[0, 1]], 1, 1),
        (lambda x: x[torch.tensor([0])], 1, 1),
        (lambda x: x.new_tensor([1]), 1, 1),
        (lambda x: torch.tensor([1], device="cuda"), 1, 1),
        (lambda x: x.__setitem__(slice(4), ramp("cpu")), 1, 1),
        (lambda x: ramp("cpu").to("cuda", non_blocking=True), 1, 0),
        (lambda x: x.to("cpu", non_blocking=True), 0, 0),
    ],
)
def test_traffic_is_counted_and_cannot_be_captured(gpu, action, uploads, synchronisations, inference):
    with torch.inference_mode(inference):
        x = ramp()
        action(x)
        assert (gpu.uploads, gpu.synchronisations) == (uploads, synchronisations)
        with pytest.raises(DeviceError, match="while a graph is captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            action(x)


def test_an_asynchronous_copy_ends_only_when_awaited(gpu):
    first, event = ramp().to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    second = ramp().to("cpu", non_blocking=True)
    assert first.isnan().all()
    event.synchronize()
    assert first.tolist() == [0, 1, 2, 3] and second.isnan().all()
    staging = torch.zeros(4, pin_memory=True)
    staging.to("cuda", non_blocking=True)
    staging.numpy()[0] = 1
    with pytest.raises(DeviceError, match="rewritten while its upload"):
        torch.cuda.synchronize()


def test_a_capture_computes_nothing_and_a_replay_uses_its_addresses(gpu):
    x, total, graph = ramp(), torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled, copied = torch.empty_like(x), torch.empty_like(x)
        double_kernel[(1,)](x + torch.ones(4, device="cuda"), doubled)
        described_kernel[(1,)](TensorDescriptor.from_tensor(doubled, [4]), copied)
        total += copied
    assert doubled.isnan().all() and not total.any()
    gpu.reset()
    graph.replay()
    x.zero_()
    graph.replay()
    assert total.tolist() == [4, 6, 8, 10] and (gpu.launches, gpu.replays) == (0, 2)
    gpu.compute = False
    graph.replay()
    assert not doubled.any()
    del x
    with pytest.raises(DeviceError, match="was freed"):
        graph.replay()


def test_memory_follows_live_tensors_and_graph_pools(gpu):
    x, pool = torch.zeros(1000, device="cuda"), torch.cuda.graph_pool_handle()
    graphs, results = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph, pool=pool):
            results.append((x + 1).sum())
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4008, 8008)
    assert torch.cuda.mem_get_info() == (2**20 - 8008, 2**20)
    for graph in reversed(graphs):
        graph.replay()
    assert results[0] == 1000 and results[1].isnan()  # it may lie in the first graph's scratch memory
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**18, device="cuda")


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("llama", "dynamic", {}),
        ("llama", "static", SMALL | {"kv_cache": True}),
        ("llama", "accurate", SMALL),
        ("mixtral", "accurate-static", SMALL),
    ],
)
def test_the_quantizer_writes_the_same_checkpoint_on_the_device(tiny, quantized, tmp_path, family, recipe, options):
    source = tiny(family, dtype=torch.float32)  # a GPU calibrates in the stored type, and a CPU in float32
    expected = quantized(source, recipe, **{key: options[key] for key in options.keys() - SMALL})
    with simulated_cuda() as gpu:
        actual = quantize(
            source, tmp_path / "out", recipe, device="cuda", **options | ({"verify": False} if options else {})
        )
    assert gpu.uploads or recipe == "dynamic"
    assert config_of(actual) == config_of(expected)
    actual, expected = tensors_of(actual), tensors_of(expected)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name].float(), expected[name].float())] == []


def test_the_gpu_branch_generates_what_the_cpu_does(tiny, quantized, caplog):
    def generate():
        limits = {"max_num_seqs": 2, "max_model_len": 32, "max_num_batched_tokens": 16}
        llm = LLM(folder, weight_only=True, dtype="float32", **limits)
        params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0, repetition_penalty=1.3)
        outputs = [result.outputs[0] for result in llm.generate([TOKENS[:15], [5]], params)]
        logprobs = torch.tensor([[each.logprob for each in output.logprobs] for output in outputs])
        return llm._engine.runner, [output.token_ids for output in outputs], logprobs

    folder = quantized(tiny(num_hidden_layers=1))
    with simulated_cuda() as gpu:
        runner, tokens, logprobs = generate()
        assert runner.caches.paged[0].keys.is_cuda and not runner.ops.interpreted and runner.graphs.buckets
    assert gpu.launches and gpu.replays >= 2 and "FAILED" not in caplog.text
    _, expected_tokens, expected = generate()
    assert tokens == expected_tokens
    assert_tight(logprobs, expected)


@pytest.mark.slow
def test_the_verdict_is_the_same_on_the_device(tiny, tmp_path):
    def verdict(name, device):
        options = {"verify": True, "calibration": ["the quick brown fox " * 2 + str(index) for index in range(12)]}
        out = quantize(tiny(dtype=torch.float32), tmp_path / name, device=device, **options)
        return json.loads((out / "fp8kit-report.json").read_text())["verdict"]["kl"]

    with simulated_cuda() as gpu:
        actual = verdict("gpu", "cuda")
    assert gpu.uploads and not gpu.launches  # no kernel that might be wrong on this card has a say
    assert actual == pytest.approx(verdict("cpu", "cpu"), rel=0.2)
