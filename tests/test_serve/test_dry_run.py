"""`serve --dry-run`, against what loading really allocates, and at the size of real models."""

import gc
import json
import os
import shutil
import socket

import pytest
import torch
from transformers import AutoConfig

from census_images import save_image_model
from conftest import assert_one_line_error, download, run
from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_kernels.backends import create_backend
from models import SMOLLM2, config_of, rewrite, runner_for, tensors_of
from serve.model import model as models
from serve.model.forwards.states import nbytes
from serve.model.split import Split
from serve.runtime.sequence import Chunk
from serve.settings import Settings
from serve.tools import weighing
from serve.tools.dry_run import dry_run
from serve.tools.weighing import held_tensors

GIB = 1 << 30
slow = pytest.mark.slow
# Latent, recurrent by two rules, windowed with sinks, with tables for each layer, with stacked experts, per-sequence.
KINDS = ["deepseek_v3", "qwen3_5_moe", "nemotron_h", "gpt_oss", "gemma4", "llama4", "bloom"]


def report_of(folder, memory=GIB, **settings):
    return dry_run(Settings(model=str(folder), **settings), memory)


def weights(folder, **settings):
    return report_of(folder, **settings).fit.weight_bytes_per_rank


def config_only(source, folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(source / "config.json", folder)
    return folder


def saved_config(folder, model_type, quantization=None, **fields):
    config = AutoConfig.for_model(model_type, **fields).to_dict()
    if quantization:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def spanned_bytes(tensors):
    """By address, since the CPU backend lays many weights in one storage."""
    spans = []
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize))
    total, reached = 0, 0
    for start, stop in sorted(spans):
        total += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return total


@pytest.fixture
def plans(monkeypatch):
    """Of the models that are really loaded."""
    seen = []
    describe = models.describe
    monkeypatch.setattr(models, "describe", lambda plan, *others: seen.append(plan) or describe(plan, *others))
    return seen


def assert_exact(folder, plans, tmp_path, **settings):
    settings = {"backend": "cpu", "dtype": "float32", "language_model_only": True} | settings
    runner = runner_for(folder, **settings)
    runner.close()
    loaded = spanned_bytes(held_tensors(plans[-1]))
    for given, basis in ((folder, "tensors' headers"), (config_only(folder, tmp_path), "config.json")):
        report = report_of(given, **settings)
        assert (report.fit.weight_bytes_per_rank, report.counted_from) == (loaded, basis)
        assert report.runs_as == runner.model.spec.description


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("qwen3", "dynamic"),
        pytest.param("llama", None, marks=slow),
        pytest.param("gpt2", "dynamic", marks=slow),
        pytest.param("granitemoe", "static", marks=slow),
        pytest.param("mixtral", "block", marks=slow),
    ],
)
def test_the_weights_are_those_that_loading_allocates(tiny, quantized, plans, tmp_path, family, recipe):
    assert_exact(quantized(tiny(family), recipe) if recipe else tiny(family), plans, tmp_path)


def test_a_tower_and_its_working_memory_are_counted(quantized, tmp_path):
    out = quantized(save_image_model(tmp_path / "source", "idefics3"))
    settings = {"backend": "cpu", "dtype": "float32"}
    loaded = spanned_bytes(held_tensors(runner_for(out, **settings).model.encoder._tower.model))
    text_only = report_of(out, 8 << 20, language_model_only=True, **settings)
    for given in (out, config_only(out, tmp_path / "config")):
        report = report_of(given, 8 << 20, **settings)
        assert report.tower_bytes == loaded == report.fit.weight_bytes_per_rank - text_only.fit.weight_bytes_per_rank
        assert report.tower_working_bytes and report.fit.sequences_that_fit < text_only.fit.sequences_that_fit
    assert not text_only.tower_bytes and "--language-model-only" in str(report)


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_on_one_and_two_ranks(census, quantized, plans, tmp_path, monkeypatch, kind, ranks):
    """Of real ranks, this process is the first."""
    monkeypatch.setattr("serve.tools.dry_run.Split", lambda _rank, size: Split(0, size))
    assert_exact(quantized(census(kind)), plans, tmp_path, tensor_parallel_size=ranks)


@slow
def test_the_fullest_rank_is_reported(tiny, monkeypatch):
    uneven = tiny("mixtral", intermediate_size=48, vocab_size=515)
    reported = weights(uneven, tensor_parallel_size=2)
    monkeypatch.setattr("serve.tools.dry_run.Split", lambda _rank, size: Split(0, size))
    assert weights(uneven, tensor_parallel_size=2) < reported


@slow
@pytest.mark.parametrize("width", [128, 96])
def test_a_gpus_layout_keeps_one_scale_for_a_whole_block(tiny, quantized, plans, tmp_path, width):
    """With experts of 96 rows, the up projection starts inside a block of the gate's, so each row has scales."""
    pytest.importorskip("triton")
    folder = quantized(tiny("mixtral", hidden_size=256, intermediate_size=width), "block")
    ops = create_backend("triton", torch.device("cpu"), torch.bfloat16)
    models.Model(open_checkpoint(folder), ops, Split(), 256, weight_only=False, swaps=True)
    assert {linear.weight.scale_rows for linear in plans[-1].linears[2:3]} == {128 if width == 128 else 1}
    assert weights(config_only(folder, tmp_path)) == spanned_bytes(held_tensors(plans[-1]))


@slow
def test_no_tensor_that_loading_keeps_is_overlooked(tiny, quantized, plans):
    """By every tensor in the process. The order of each GEMM's rows on disk stays on the host, and is not counted."""

    def alive():
        gc.collect()
        tensors = (found for found in gc.get_objects() if issubclass(type(found), torch.Tensor))
        return {tensor.untyped_storage() for tensor in tensors if not tensor.is_meta}

    folder = quantized(tiny("mixtral"))
    expected = weights(folder, backend="reference", dtype="float32")
    checkpoint, ops = open_checkpoint(folder), create_backend("reference", torch.device("cpu"))
    before = alive()
    models.Model(checkpoint, ops, Split(), 256, weight_only=False, swaps=True)
    orders = sum(linear.rows for linear in plans[-1].linears) * torch.int64.itemsize
    assert sum(storage.nbytes() for storage in alive() - before) == expected + orders


@slow
def test_large_stand_ins_count_as_the_small_ones_do(tiny, monkeypatch):
    dense = weights(tiny("mixtral"), backend="cpu")
    monkeypatch.setattr(weighing, "_MOST_REAL_VALUES", 64)
    assert weights(tiny("mixtral"), backend="cpu") == dense


@slow
def test_a_16_bit_model_is_also_counted_as_the_default_recipe_writes_it(tiny, quantized):
    report, after = report_of(tiny("mixtral")), report_of(quantized(tiny("mixtral")))
    assert report.quantized == after.fit
    assert after.fit.weight_bytes_per_rank < 0.7 * report.fit.weight_bytes_per_rank
    assert after.quantized is None


@slow
def test_the_ignore_list_and_the_headers_are_heeded(tiny, quantized, plans, tmp_path):
    source = tiny()
    assert_exact(quantized(source, ignore=["down_proj"]), plans, tmp_path)
    wide = {name: tensor.float() for name, tensor in tensors_of(source).items()}
    mislabelled = rewrite(source, tmp_path / "wide", wide, config_of(source))
    assert weights(mislabelled) > 1.8 * weights(source)


@slow
def test_weights_that_are_not_there_yet_leave_the_config(tiny, tmp_path, caplog):
    (config_only(tiny(), tmp_path) / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert report_of(tmp_path).fit == report_of(tiny()).fit
    assert "config.json alone is used" in caplog.text


@slow
@pytest.mark.parametrize("cache", ["fp8", "bfloat16"])
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5_moe", "deepseek_v3"])
def test_a_sequence_needs_the_cache_that_is_reported(census, kind, cache):
    """States get half of a cache at most, so a hybrid's is compared with what the server allocates."""
    settings = {"backend": "cpu", "kv_cache_dtype": cache, "max_model_len": 200, "max_num_batched_tokens": 32}
    needed = report_of(census(kind), **settings).cache_bytes_per_sequence
    settings |= {"max_num_seqs": 1, "enable_prefix_caching": False}
    if kind == "qwen3_5_moe":
        runner = runner_for(census(kind), **settings)
        block = runner.ops.block_bytes(runner.model.spec.caches.attentions, runner.cache_dtype)
        assert needed == 13 * block + runner.caches.rows.nbytes
        return
    runner = runner_for(census(kind), kv_cache_memory_bytes=needed, **settings)
    assert runner.caches.paged[0].keys.untyped_storage().nbytes() == needed
    with pytest.raises(Fp8KitError, match="200 tokens needs"):
        runner_for(census(kind), kv_cache_memory_bytes=needed - 1, **settings)


@slow
def test_a_per_sequence_models_cache_is_an_estimate_from_above(census):
    report = report_of(census("bloom"), backend="cpu", max_model_len=192)
    assert report.cache_is_estimate and "an estimate" in str(report)
    runner = runner_for(census("bloom"), backend="cpu")
    runner.run([Chunk([7] * 192, 0, list(range(12)), 0)])
    held = sum(map(nbytes, runner.model.states.caches.values()))
    assert held <= report.cache_bytes_per_sequence <= 1.15 * held


def test_how_many_fit(tiny):
    settings = {"backend": "reference", "max_model_len": 256, "gpu_memory_utilization": 0.5, "max_num_seqs": 4}
    first = report_of(tiny(), **settings)
    assert (first.device, first.dtype, first.max_num_batched_tokens) == ("gpu", "bfloat16", 4096)
    assert first.cache_bytes_per_sequence == 256 * 2 * 2 * 2 * 16 * 2  # tokens, layers, halves, heads, width, bytes
    held = first.fit.weight_bytes_per_rank
    fit = report_of(tiny(), 2 * (held + 7 * first.cache_bytes_per_sequence) - 2, **settings).fit
    assert (fit.sequences_that_fit, fit.sequences_at_once, fit.longest_sequence, fit.refusal) == (6, 4, 256, None)


@slow
def test_what_does_not_fit_is_told_as_the_server_would(tiny, caplog):
    first = report_of(tiny(), backend="reference", gpu_memory_utilization=1)
    held, half = first.fit.weight_bytes_per_rank, first.cache_bytes_per_sequence // 2
    settings = {"backend": "reference", "gpu_memory_utilization": 1}
    assert "context cut to 128 tokens" in str(report_of(tiny(), held + half, **settings))
    assert "lower --max-model-len" in report_of(tiny(), held + half, max_model_len=256, **settings).fit.refusal
    crowded = report_of(tiny(), held, **settings)
    assert (crowded.fit.sequences_that_fit, crowded.fit.refusal) == (0, "the weights leave no room for a cache")
    assert crowded.quantized.sequences_that_fit > 0
    assert not caplog.records


@slow
def test_with_no_size_a_gpus_free_memory_is_taken(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (3 * GIB, 4 * GIB))
    report = report_of(tiny(), None, backend="reference", gpu_memory_utilization=0.75)
    assert (report.device, report.dtype, report.usable_bytes_per_rank) == ("gpu", "bfloat16", 2 * GIB)


@slow
def test_a_real_sized_model_takes_no_memory(tmp_path):
    """Llama 3.1 405B's tables alone are 8 GB, and those of its million positions half of one."""
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_attention_heads": 128, "num_key_value_heads": 8}
    saved_config(tmp_path, "llama", **shape, num_hidden_layers=2, vocab_size=128256, max_position_embeddings=1 << 20)
    with torch.profiler.profile(profile_memory=True) as profile:
        report = report_of(tmp_path, 80 * GIB, backend="reference")
    assert max(event.cpu_memory_usage for event in profile.events()) < 64 << 20
    parameters = 2 * 16384 * (128256 + 2 * 16384 + 2 * 1024 + 3 * 53248)
    assert report.fit.weight_bytes_per_rank == pytest.approx(2 * parameters + (1 << 20) * 128 * 4, rel=1e-3)


@slow
def test_deepseek_v3_keeps_latents_and_is_shared_by_eight_ranks(tmp_path):
    """At its real widths, with three dense layers and two of experts."""
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    saved_config(tmp_path, "deepseek_v3", blocks, num_hidden_layers=5, max_position_embeddings=32768)
    one, eight = (report_of(tmp_path, 80 * GIB, tensor_parallel_size=ranks) for ranks in (1, 8))
    assert one.cache_bytes_per_sequence == eight.cache_bytes_per_sequence == 32768 * 5 * (512 + 64) * 2
    tables, attention, mlp, expert = 2 * 129280 * 7168, 187e6, 3 * 7168 * 18432, 3 * 7168 * 2048
    expected = 2 * tables + 5 * attention + 3 * mlp + 2 * 257 * expert
    assert one.fit.weight_bytes_per_rank == pytest.approx(expected, rel=0.04)  # scales, and absorbed matrices
    assert 1 <= 8 * eight.fit.weight_bytes_per_rank / one.fit.weight_bytes_per_rank < 1.05


@slow
def test_the_command(tiny, tmp_path):
    folder = config_only(tiny(), tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as busy:  # it opens no port, so this is not in its way
        flags = ["--device-memory", "80G", "-tp", 2, "--port", busy.getsockname()[1]]
        result = run("serve", folder, "--dry-run", "--json", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    fields = json.loads(result.stdout)
    assert (fields["device"], fields["memory_bytes_per_rank"], fields["tensor_parallel_size"]) == ("gpu", 80 * GIB, 2)
    assert fields["weight_bytes_per_rank"] == weights(folder, tensor_parallel_size=2)
    assert fields["cache_bytes_per_sequence"] == 256 * 2 * 2 * 16 * 2
    text = run("fp8kit", "serve", folder, "--dry-run", "--backend", "cpu").stdout
    assert "CPU, in float32" in text and "In FP8" in text and "working memory" in text


@slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dry-run", "-tp", "3"], ["3 ways", "can be 1, 2, 4"]),
        (["--dry-run", "--max-model-len", "1k"], ["beyond the model's context"]),
        (["--dry-run", "--device-memory", "80"], ["80G"]),
        (["--dry-run", "--prompt", "a"], ["--prompt"]),
        (["--json"], ["--dry-run"]),
    ],
)
def test_refusals(tiny, tmp_path, flags, words):
    assert_one_line_error(run("serve", config_only(tiny(), tmp_path), *flags), *words)


@slow
def test_a_hub_models_weights_stay_on_the_hub(tmp_path):
    cached = download(SMOLLM2)
    result = run("serve", SMOLLM2, "--dry-run", "--json", env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    if "could not be fetched" in result.stderr and not os.environ.get("CI"):
        pytest.skip("the hub cannot be reached")
    assert json.loads(result.stdout)["weight_bytes_per_rank"] == weights(cached, memory=None)
    assert [*tmp_path.rglob("config.json")] and not [*tmp_path.rglob("*.safetensors")]
