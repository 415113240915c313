"""The tuner, with a made-up clock: what it adopts, what it refuses, and what the next start finds."""

import json
from dataclasses import astuple

import pytest
import torch
import triton

from fp8_kernels.gpu import tuning
from fp8_kernels.gpu.attention import tiles as attention_tiles
from fp8_kernels.gpu.attention.tiles import AttentionTile
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.gemm import tiles
from fp8_kernels.operands import Activations, Attention
from fp8_kernels.reference import Reference
from models import DEVICE, TOKENS, runner_for, served_logits
from serve.runtime.sequence import Chunk
from serve.settings import Settings
from serve.tools.tune import tune_model
from test_attention import random_step

USUAL, OTHER = AttentionTile(16, 32, 4, 2), AttentionTile(16, 16, 4, 2)


@pytest.fixture(autouse=True)
def _own_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def two_tiles(monkeypatch):
    """A backend, and a decode step for which it can choose between USUAL and OTHER."""
    monkeypatch.setattr(attention_tiles, "candidates", lambda *_: [USUAL, OTHER])
    ops = TritonBackend(DEVICE, torch.bfloat16)
    qkv, spec, cache, batch = random_step(ops, Attention(2, 1, 16, 0.3), [(1, 20)])
    return ops, spec, [(qkv, cache, batch)]


def trying(ops):
    (tile,) = ops.tuned.values()
    return tile


def test_the_fastest_tiles_serve_the_next_start(tiny, quantized, monkeypatch):
    stages, launch = [], TritonBackend.launch

    def recording(self, kernel, grid, *args, **options):
        if kernel.__name__ in ("scaled_mm_kernel", "attention_kernel"):
            stages.append(options["num_stages"])
        launch(self, kernel, grid, *args, **options)

    def served_stages():
        stages.clear()
        served_logits(out, TOKENS[:3], **settings)
        return stages[-6:-1]  # of the one layer: the head is not tuned

    monkeypatch.setattr(TritonBackend, "launch", recording)
    out = quantized(tiny(num_hidden_layers=1))
    settings = {"backend": "triton", "dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    before = served_stages()
    tune_model(Settings(model=str(out), **settings), lambda run: 1 / stages[-1], most_rows=2)
    assert len(before) == 5 and all(new > old for new, old in zip(served_stages(), before, strict=True))
    assert {key.split()[1] for key in tuning.load(DEVICE) if key.startswith("attention")} == {"decode", "mixed"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_any_packed_model_is_tuned_at_the_shapes_that_it_serves(census, quantized, monkeypatch, kind):
    monkeypatch.setattr(TritonBackend, "launch", lambda *_, **__: None)  # only the shapes matter here
    monkeypatch.setattr(TritonBackend, "route", Reference.route)
    monkeypatch.setattr(TritonBackend, "sort_pairs", Reference.sort_pairs)
    out = quantized(census(kind))
    tune_model(Settings(model=str(out), backend="triton", dtype="bfloat16"), lambda run: 1.0, most_rows=2)
    tuned, asked = set(tuning.load(DEVICE)), set()

    class Noting(dict):
        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

    served = runner_for(out, backend="triton", dtype="bfloat16")
    served.ops.tuned = Noting(served.ops.tuned)
    served.run([Chunk([1], 0, [0], 0)])
    assert any(key.startswith("attention") for key in asked) and len(asked) > 3
    assert asked <= tuned
    assert {" latent " in key for key in tuned if key.startswith("attention")} == {kind == "deepseek_v3"}


@pytest.mark.parametrize(("time", "adopted"), [(0.99, USUAL), (0.9, OTHER)])
def test_a_tile_must_win_by_more_than_noise(two_tiles, time, adopted):
    ops = two_tiles[0]
    outcome = tuning.tune_attention(*two_tiles, lambda run: time if trying(ops) == OTHER else 1.0)
    assert outcome.tile == trying(ops) == adopted
    assert outcome.after / outcome.before == pytest.approx(time if adopted == OTHER else 1)


@pytest.mark.parametrize("fault", [None, triton.OutOfResources(2, 1, "shared memory"), RuntimeError("a pass failed")])
def test_a_fast_tile_that_is_wrong_or_does_not_compile_is_refused(two_tiles, fault):
    ops = two_tiles[0]

    def faulty(*step):
        if trying(ops) == OTHER and fault:
            raise fault
        return TritonBackend.attention(ops, *step) * (1.1 if trying(ops) == OTHER else 1)

    ops.attention = faulty
    assert tuning.tune_attention(*two_tiles, lambda run: 0.1 if trying(ops) == OTHER else 1.0).tile == USUAL


def test_a_timed_weight_is_not_read_again_before_it_has_left_the_l2_cache():
    ops, read = TritonBackend(DEVICE, torch.bfloat16), []
    weight = ops.pack(torch.zeros(1, 1024, 4096, dtype=torch.bfloat16), torch.ones(1, 1024, 1))
    ops.scaled_mm = lambda x, weight, routing: read.append(weight.data.data_ptr()) or ops.empty(1, 1024).zero_()

    def timer(run):
        read.clear()
        run()
        assert len(set(read)) == len(read) and len(read) * weight.data.nbytes > 200e6
        return 3.0 * len(read)

    assert tuning.tune_gemm(ops, Activations(ops.empty(1, 4096).zero_()), weight, None, timer).before == 3.0


def test_an_older_file_loads_and_a_damaged_one_is_named(caplog):
    path = tuning.save(TritonBackend(DEVICE))
    path.write_text(json.dumps({"0 1x64x64 group 0 bytes 1 1": [16, 128, 256, 4, 3], "attention x": astuple(OTHER)}))
    assert list(TritonBackend(DEVICE).tuned.values()) == [tiles.Tile(16, 128, 256, 4, 3), OTHER]
    path.write_text("{")
    assert TritonBackend(DEVICE).tuned == {}
    assert str(path) in caplog.text
