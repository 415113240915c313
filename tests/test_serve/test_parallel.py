"""Tensor parallelism with real processes over gloo."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch

from benchmarks.harness import server, wait_for_port
from conftest import ROOT, assert_one_line_error, command, run
from foreign import BLOCKS, dialect, foreign
from fp8_format.checkpoint.reader import read_linear, read_matrix
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.backends import create_backend
from fp8_kernels.operands import Activations
from live import Live, eventually
from models import (
    FP8,
    TOKENS,
    assert_tight,
    distance,
    rewrite,
    runner_for,
    served_logits,
    tensors_of,
    transformers_logits,
)
from serve import LLM, SamplingParams
from serve.model.calls import Calls
from serve.model.model import ModelPlan
from serve.model.proof import trial_batch, trial_caches
from serve.model.split import Split
from serve.runtime.sequence import Chunk

# Blocks straddle the ranks: 96 or 48 attention columns each, and an MLP that does not divide.
SHAPE = {"hidden_size": 192, "intermediate_size": 173, "vocab_size": 515}
KINDS = ["tensor", "channel", "block", "autofp8"]
CASES = [(family, kind, size) for family in ("llama", "mixtral", "gpt_bigcode") for kind in KINDS for size in (2, 4)]
CASES += [("gpt2", "channel", 2), ("phi3", "block", 2), ("granitemoe", "channel", 4)]


def workers():
    """This process's children, but for those of the fork server that runs other tests' commands."""
    return [child for child in psutil.Process().children() if "multiprocessing" not in " ".join(child.cmdline())]


def shaped(tiny, family):
    return tiny(
        family,
        **{
            key.replace("intermediate_size", "n_inner") if "gpt" in family else key: value
            for key, value in SHAPE.items()
        },
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind", "size"), CASES)
def test_a_split_model_matches_the_whole(tiny, quantized, family, kind, size, tmp_path):
    source = shaped(tiny, family)
    recipes = {"tensor": "static", "channel": "dynamic", "block": "block"}
    out = quantized(source, recipes[kind]) if kind in recipes else dialect(source, tmp_path, "autofp8 static")[0]
    split = {"tensor_parallel_size": size, "backend": "cpu"}
    exact, original = served_logits(out, weight_only=True), transformers_logits(source)
    assert_tight(served_logits(out, weight_only=True, **split), exact)
    logits = served_logits(out, **split)
    assert distance(logits, exact) > 0.005 and distance(logits, original) < 1.3 * distance(served_logits(out), original)
    assert not workers()


@pytest.mark.slow
def test_generation_with_batches_chunks_and_an_fp8_cache(tiny, quantized, tmp_path, monkeypatch):
    (tmp_path / "serve.py").write_text("raise SystemExit('a script of the user, which no worker may import')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    out, params = quantized(tiny(), kv_cache=True), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    answers = []
    for size in (1, 2):
        llm = LLM(out, tensor_parallel_size=size, weight_only=True, max_num_batched_tokens=16, backend="cpu")
        answers.append([result.outputs[0].token_ids for result in llm.generate([TOKENS, TOKENS[:3]], params)])
        llm.close()
    assert answers[0] == answers[1] and not workers() and "GLOO_SOCKET_IFNAME" not in os.environ
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


@pytest.mark.slow
def test_on_a_cpu_no_request_changes_anothers_logits_and_a_stalled_worker_cannot_block_closing(tiny, quantized):
    runner = runner_for(quantized(shaped(tiny, "llama")), tensor_parallel_size=4, backend="cpu")
    chunks = [Chunk(TOKENS[start : start + 9], 0, [start], 9) for start in range(4)]
    alone = runner.run(chunks[2:3]).clone()
    assert torch.equal(runner.run(chunks)[18:27], alone)
    workers()[0].suspend()
    runner.close()
    assert not workers()


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_slices_narrower_than_a_block_take_that_blocks_scale(tiny, tmp_path, backend):
    source, name = tiny(hidden_size=256, intermediate_size=256), "model.layers.0.mlp.down_proj.weight"
    tensors = tensors_of(source)
    tensors[name][:, 128:] *= 100
    fp8, _ = foreign(rewrite(source, tmp_path / "source", tensors), tmp_path, BLOCKS, "block", "weight_scale_inv")
    checkpoint, ops = open_checkpoint(fp8), create_backend(backend, torch.device("cpu"))
    stack, x, total = checkpoint.inventory.layers[0].gemms[-1].groups, torch.randn(3, 256), 0
    for rank in range(4):
        columns = Split(rank, 4).aligned_share(256)
        part = read_linear(checkpoint, stack, columns=columns)
        assert part.weight.shape == (1, 256, 64) and part.weight.dtype == FP8
        assert torch.equal(part.scale[0, ::128, 0], tensors_of(fp8)[f"{name}_scale_inv"][:, rank // 2])
        total += ops.scaled_mm(
            Activations(x[:, columns.start : columns.stop]), ops.pack(part.weight, part.scale, None, part.group)
        )
    assert_tight(total, x @ read_matrix(checkpoint, stack[0].members[0]).T)


@pytest.mark.parametrize(
    ("kind", "size", "sums", "share"),
    [
        ("llama", 2, 2, 0.5),
        ("llama", 4, 2, 0.28),  # each KV head is on two ranks
        ("gpt2", 4, 2, 0.25),
        ("phi3", 2, 2, 0.5),
        ("gemma3_text", 2, 2, 0.5),
        ("gpt_oss", 2, 2, 0.57),  # its experts are 48 wide, and are cut at a multiple of 16
        ("olmo2", 2, 3, 0.5),  # a norm reads all heads, so they are gathered
        ("qwen3_5_text", 2, 2, 0.5),
        ("qwen3_next", 2, 2, 0.59),  # here and below, experts are cut as GPT-OSS's are
        ("deepseek_v3", 2, 3, 0.55),  # the latents are gathered
        ("llama4_text", 2, 2.5, 0.55),  # one layer sums its routed and its shared experts apart
        ("minimax_m2", 2, 3, 0.57),
    ],
)
def test_a_rank_holds_its_share_and_a_layer_talks_as_seldom_as_it_can(census, kind, size, sums, share):
    talks = []
    split = Split(size - 1, size, lambda part: talks.append(part.shape) or part)
    ops = create_backend("reference", torch.device("cpu"))
    checkpoint = open_checkpoint(census(kind))
    with torch.no_grad():
        plan = ModelPlan(checkpoint, Calls(ops, split), 32, weight_only=True, swaps=True)
        for linear in plan.linears:
            linear.load(split)
        talks.clear()
        spec = plan.compiled.caches
        plan.compiled(trial_batch(((0, 3),), [0], len(spec.groups), ops.device), trial_caches(spec, ops), None)
    tables = 2 if kind == "gpt2" else 1
    assert len(talks) == sums * len(checkpoint.inventory.layers) + tables + 1  # and the head
    held = sum(linear.weight.rows * linear.weight.columns for linear in plan.linears)
    assert held / sum(linear.rows * linear.columns for linear in plan.linears) == pytest.approx(share, abs=0.015)


def test_a_size_that_cannot_work_is_refused_with_those_that_can(tiny):
    assert_one_line_error(
        run("serve", "--model", tiny(), "--port", 0, "--tensor-parallel-size", 3), "3 ways", "can be 1, 2, 4"
    )


@pytest.mark.slow
def test_a_fault_in_a_workers_slice_is_named(tiny, tmp_path):
    tensors = tensors_of(tiny())
    tensors["model.layers.1.mlp.up_proj.weight"][-1, 0] = torch.nan
    result = run("serve", "--model", rewrite(tiny(), tmp_path, tensors), "--port", 0, "--tensor-parallel-size", 2)
    assert_one_line_error(result, "rank 1", "up_proj.weight holds NaN")


def gone(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def interrupted_stream(live, fault):
    """The error that ends a stream when `fault` happens in the middle of it."""
    request = {"model": "tiny", "prompt": "a", "max_tokens": 30000, "extra_body": {"ignore_eos": True}}
    stream = live.openai.completions.create(stream=True, **request)
    next(stream)
    fault()
    with pytest.raises(Exception, match="the engine has died") as caught:
        list(stream)
    assert live.http.get("/health").status_code == 503
    return str(caught.value)


FLAGS = ["--served-model-name", "tiny", "--backend", "cpu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGKILL, "rank 1 exited"), (signal.SIGSTOP, "rank 1 was silent")]
)
def test_a_worker_that_dies_or_stalls_in_mid_stream(tiny, monkeypatch, number, reason):
    monkeypatch.setenv("FP8KIT_STALL_SECONDS", "5")
    with server(tiny(max_position_embeddings=32768), "--tensor-parallel-size", 2, *FLAGS) as (process, port):
        leader = psutil.Process(process.pid)
        (worker,) = leader.children()
        addresses = {each.laddr.ip for rank in (leader, worker) for each in rank.net_connections()}
        assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        assert reason in interrupted_stream(Live(port), lambda: worker.send_signal(number))
        assert process.wait(30) == 1 and gone([worker])


@pytest.mark.slow
@pytest.mark.parametrize("stalled", [True, False])
def test_no_worker_outlives_a_killed_leader(tiny, stalled):
    with server(tiny(), "--tensor-parallel-size", 2, *FLAGS) as (process, _):
        (worker,) = psutil.Process(process.pid).children()
        if stalled:
            worker.suspend()
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
        process.kill()
        eventually(lambda: gone([worker]))


@pytest.mark.slow
def test_sigterm_to_every_process_drains(tiny):
    with server(tiny(max_position_embeddings=1024), "--tensor-parallel-size", 2, *FLAGS) as (process, port):
        (worker,) = psutil.Process(process.pid).children()
        request = {"model": "tiny", "prompt": "a", "max_tokens": 300, "extra_body": {"ignore_eos": True}}
        stream = Live(port).openai.completions.create(stream=True, **request)
        next(stream)
        worker.terminate()
        process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(30) == 0 and gone([worker])


@contextlib.contextmanager
def two_nodes(*flags_by_node):
    """torchrun agents. The first one's log can be read."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        rendezvous = f"--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FP8KIT_STALL_SECONDS": "5"}
    nodes = [
        subprocess.Popen(
            command("torch.distributed.run", *rendezvous.split(), "--node-rank", node, "-m", "serve", *flags, *FLAGS),
            cwd=ROOT,
            env=env,
            stderr=subprocess.DEVNULL if node else subprocess.PIPE,
            text=True,
        )
        for node, flags in enumerate(flags_by_node)
    ]
    try:
        yield nodes
    finally:
        for node in nodes:
            node.terminate()
            node.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["different checkpoints", "cannot listen"])
def test_a_fault_at_start_up_ends_both_nodes(tiny, tmp_path, fault):
    tensors = tensors_of(tiny())
    tensors["model.layers.1.mlp.down_proj.weight"] *= 2
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1] if fault == "cannot listen" else 0
        models = tiny(), tiny() if port else rewrite(tiny(), tmp_path, tensors)
        with two_nodes(*(["--model", model, "--port", port] for model in models)) as nodes:
            assert fault in nodes[0].communicate(timeout=120)[1]
            assert nodes[0].returncode and nodes[1].wait(60)


@pytest.mark.slow
def test_two_torchrun_nodes_serve_one_model_until_a_worker_is_killed(tiny):
    folder = tiny(max_position_embeddings=32768)
    with two_nodes(*[["--model", folder, "--port", 0]] * 2) as nodes:
        live = Live(wait_for_port(nodes[0]))
        ranks = [psutil.Process(node.pid).children()[0] for node in nodes]
        (expected,) = (
            LLM(folder, backend="cpu").generate("Hello", SamplingParams(temperature=0, max_tokens=16))[0].outputs
        )
        assert (
            live.openai.completions.create(model="tiny", prompt="Hello", temperature=0).choices[0].text == expected.text
        )
        assert "gloo" not in interrupted_stream(live, ranks[1].kill)
        assert [node.wait(60) != 0 for node in nodes] == [True, True] and gone(ranks)
