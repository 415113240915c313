"""What a step costs the host and the card's memory, counted on the simulated device."""

import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fp8_format import Fp8KitError
from fp8_kernels import scaled_mm
from models import DEVICE, FP8, TOKENS
from serve import LLM, SamplingParams
from serve.parallel.ranks import RankError, Ranks
from serve.runtime import model_runner, working_memory
from simulated_cuda import simulated_cuda

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulated device needs a machine with no real one")
EVERYTHING = SamplingParams(
    top_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.5,
    frequency_penalty=0.5,
    logit_bias={3: 1},
    logprobs=5,
    ignore_eos=True,
    max_tokens=100,
    seed=1,
)


@pytest.fixture(autouse=True)
def _no_start_up_check(monkeypatch):
    monkeypatch.setattr(
        model_runner, "check_kernels", lambda *_: []
    )  # it would rightly refuse kernels that compute nothing


def start(llm, count, prompt, params):
    for index in range(count):
        llm._engine.add(*llm._frontend.generations([index, *prompt], params))


def counts(gpu, engine):
    gpu.reset()
    updates = engine.step()
    assert not any(update.error for update in updates)
    return len(updates), (gpu.synchronisations, gpu.uploads, gpu.replays, gpu.launches)


def test_a_steady_step_waits_once_and_uploads_three_times_at_any_size(tiny, quantized):
    out = quantized(tiny())
    with simulated_cuda() as gpu:
        gpu.compute = False
        llm = LLM(out, max_num_batched_tokens=512, kv_cache_memory_bytes=8 << 20)
        engine = llm._engine
        for running, more in ((1, 1), (256, 255)):
            start(llm, more, [1], EVERYTHING)
            for _ in range(3):  # the first replay of each graph is checked, which waits
                engine.step()
            # Through a block boundary. The launches are the penalties and the top-p cutoff.
            assert {counts(gpu, engine) for _ in range(17)} == {(running, (1, 3, 1, 2))}


def test_a_step_that_mixes_prefill_and_decode_replays_a_graph(tiny, quantized):
    out, greedy = quantized(tiny()), SamplingParams(temperature=0, repetition_penalty=1.1, ignore_eos=True)
    with simulated_cuda() as gpu:
        gpu.compute = False
        llm = LLM(out, max_num_seqs=4, max_num_batched_tokens=32)
        engine = llm._engine
        start(llm, 3, [1], greedy)
        start(llm, 1, TOKENS * 5, greedy)
        engine.step()
        assert {counts(gpu, engine) for _ in range(5)} == {(3, (1, 2, 1, 1))}  # the one launch is the penalty


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # rows of padding
def test_sampling_on_the_device_draws_the_cpus_tokens(tiny, quantized):
    out, params = quantized(tiny(num_hidden_layers=1)), replace(EVERYTHING, max_tokens=4, prompt_logprobs=1)
    requests = [TOKENS[:5], TOKENS[:2], [9]], [params, replace(params, temperature=0), replace(params, top_k=7)]
    settings = {"weight_only": True, "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 6}
    expected = LLM(out, **settings).generate(*requests)
    with simulated_cuda() as gpu:
        gpu.compute = False  # start-up computes only padding
        llm, gpu.compute = LLM(out, **settings), True
        actual = llm.generate(*requests)
    for ours, theirs in zip(actual, expected, strict=True):
        scored = (each.prompt_logprobs[1:] + each.outputs[0].logprobs for each in (ours, theirs))
        for entry, right in zip(*scored, strict=True):
            assert (entry.token_id, list(entry.top)) == (right.token_id, list(right.top))
            assert entry.logprob == pytest.approx(right.logprob, abs=1e-4)


@pytest.mark.parametrize("scales", [(1,), (256, 1), (2, 2)])
def test_the_public_gemm_never_waits_for_the_device(scales):
    with simulated_cuda() as gpu:
        x, weight, scale = torch.ones(2, 256).cuda(), torch.ones(256, 256).to(FP8).cuda(), torch.ones(scales).cuda()
        gpu.reset()
        product = scaled_mm(x, weight, None, scale)
        assert gpu.synchronisations == 0 and product.unique().tolist() == [256]


def test_what_other_ranks_are_sent_does_not_grow_with_the_context(tiny):
    sizes = []
    for context in (16, 224):
        llm = LLM(tiny(), max_num_batched_tokens=2048)
        engine = llm._engine
        start(llm, 8, [1] * (context - 1), EVERYTHING)
        engine.step()
        with mock.patch.object(engine.runner, "compute", wraps=engine.runner.compute) as compute:
            for _ in range(16):
                engine.step()
        sizes.append([sum(array.nbytes for array in call.args[0]) for call in compute.call_args_list])
    assert sizes[0] == sizes[1] == [8 * 24] + [8 * 16] * 15  # a new block each, then only tokens and rows


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [64, 256])  # logprobs need the most memory, or drawing does
def test_the_heaviest_step_stays_within_its_share_and_the_cache_takes_the_rest(tiny, monkeypatch, sequences):
    for estimate in ("_GRAPH_BYTES", "_SLACK_BYTES"):  # for a driver and an allocator, which are not simulated
        monkeypatch.setattr(working_memory, estimate, 0)
    folder, memory = tiny(vocab_size=4100, max_position_embeddings=8192), 128 << 20
    with simulated_cuda(memory=memory) as gpu:
        gpu.compute = False
        llm = LLM(folder, max_num_seqs=sequences, max_num_batched_tokens=512, gpu_memory_utilization=0.75)
        engine = llm._engine
        torch.cuda.reset_peak_memory_stats()
        start(llm, sequences - 2, [1], EVERYTHING)
        start(llm, 1, [1], replace(EVERYTHING, temperature=0))
        start(llm, 1, TOKENS * 20, replace(EVERYTHING, prompt_logprobs=5, max_tokens=2))
        for _ in range(7):
            counts(gpu, engine)
        assert 0.65 * memory < gpu.peak + gpu.reserved - gpu.allocated <= 0.75 * memory
    with simulated_cuda(memory=8 << 20) as gpu, pytest.raises(Fp8KitError, match="lower --max-num-batched-tokens"):
        gpu.compute = False
        LLM(folder)


def test_a_lost_rank_aborts_nccl_and_its_results_are_not_used(monkeypatch):
    world = mock.Mock()
    monkeypatch.setattr(dist, "group", mock.Mock(WORLD=world))
    with simulated_cuda(), mock.patch.multiple(dist, init_process_group=mock.DEFAULT, new_group=mock.DEFAULT):
        worker = mock.Mock(poll=lambda: -9)
        ranks = Ranks(dist.HashStore(), 0, 2, 2, 0, [worker])
        aborted, graphs_gone = threading.Event(), threading.Event()
        world.abort.side_effect = lambda: (aborted.set(), graphs_gone.wait())
        with pytest.raises(RankError, match="rank 1 exited with status -9"), ranks.together():
            assert aborted.wait(30)  # as a collective does, which then returns
        ranks.close()
        assert not any(thread.is_alive() for thread in ranks.watchdog._threads)
        graphs_gone.set()
