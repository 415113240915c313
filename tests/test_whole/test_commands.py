"""The commands as real processes: a user's mistake gets one line and loses nothing."""

import http.server
import json
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import torch

from conftest import ROOT, assert_one_line_error, run
from models import config_of, rewrite, tensors_of


@pytest.fixture
def hub():
    """A stand-in for the hub, on loopback, where `gated/model` is gated and nothing else exists."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo" if "gated/" in self.path else "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"), [("gated/model", "is gated"), ("no/model", "neither a folder nor"), ("./nowhere", "no folder")]
)
def test_a_missing_or_gated_model(hub, tmp_path, model, words):
    assert_one_line_error(run("quantize", "--model", model, "--out", tmp_path / "out", env=hub), model, words)
    assert not list(tmp_path.iterdir())


def test_unknown_architecture_quantized_source_and_typos(tiny, quantized, tmp_path):
    unknown = rewrite(tiny(), tmp_path / "unknown", config={"model_type": "llama9"})
    for arguments, words in (
        (["--model", unknown], ["'llama9' is not in transformers", "upgrade"]),
        (["--model", quantized(tiny())], ["already quantized"]),
        (["--model", tiny(), "--config", "statik"], ["did you mean static"]),
        (["--model", tiny(), "--calibration", "a.txt"], ["would not be used"]),
        (["--model", tiny(), "--samples", "many"], ["--samples"]),
        (["--model", tiny(), "--device", "gpu"], ["device 'gpu'"]),
    ):
        assert_one_line_error(run("quantize", *arguments, "--out", tmp_path / "out"), *words)
    assert [path.name for path in tmp_path.iterdir()] == ["unknown"]


@pytest.mark.parametrize(
    ("name", "value"), [("model.layers.1.mlp.up_proj.weight", torch.nan), ("lm_head.weight", torch.inf)]
)
def test_a_nan_or_infinite_weight(tiny, tmp_path, name, value):
    tensors = tensors_of(tiny())
    tensors[name][3, 4] = value
    source = rewrite(tiny(), tmp_path / "source", tensors)
    assert_one_line_error(run("quantize", "--model", source, "--out", tmp_path / "out"), name, "NaN or infinite")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_a_truncated_shard(tiny, quantized, tmp_path):
    for module, folder, arguments in (
        ("quantize", tiny(), ["--out", tmp_path / "out"]),
        ("serve", quantized(tiny()), ["--port", 0]),
    ):
        (shard,) = shutil.copytree(folder, tmp_path / module).glob("*.safetensors")
        shard.write_bytes(shard.read_bytes()[:-100])
        assert_one_line_error(run(module, "--model", shard.parent, *arguments), shard.name, "truncated")


def test_a_busy_port(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_line_error(run("serve", "--model", tiny(), "--port", taken.getsockname()[1]), "in use", "--port")


def test_a_dry_run_shows_the_plan_and_writes_nothing(tiny, tmp_path):
    result = run("quantize", "--model", tiny(), "--out", tmp_path / "out", "--ignore", "0.mlp.up_proj", "--dry-run")
    assert "12 of 14 projections" in result.stdout and "widened" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_make_passes_patterns_verbatim_and_prints_a_line_that_serves(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("MAKEFLAGS", raising=False)  # or it inherits the ARGS of `make test`
    out = tmp_path / "my out"
    variables = [
        f"PYTHON={sys.executable}",
        f"MODEL={tiny()}",
        f"OUT={out}",
        "IGNORE=re:.*0.(mlp|x).down_proj$ *.1.*.o_proj",
    ]
    made = subprocess.run(
        ["make", "--no-print-directory", "quantize", *variables], cwd=ROOT, capture_output=True, text=True, check=True
    )
    ignored = ["lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.o_proj"]
    assert config_of(out)["quantization_config"]["ignore"] == ignored
    line = made.stdout.splitlines()[-1] + " --prompt Hi --max-tokens 9"
    assert subprocess.run(line, shell=True, cwd=ROOT, capture_output=True, check=True).stdout.endswith(b"\n")


def test_evaluate_prints_one_json_object(tiny, quantized):
    text = ["--text", ROOT / "pyproject.toml", "--windows", 2, "--window-length", 64]
    result = json.loads(
        run("fp8kit", "evaluate", "--model", quantized(tiny()), "--reference", tiny(), *text, "--json").stdout
    )
    assert result.keys() == {"perplexity", "reference_perplexity", "kl", "top1"}
    assert 1e-4 < result["kl"] < 0.02 and 0.6 < result["top1"] <= 1
    assert result["perplexity"] == pytest.approx(result["reference_perplexity"], rel=0.03)


@pytest.mark.slow
def test_a_prompts_process_ends_with_no_report_of_leaks(tiny):
    command = [sys.executable, "-m", "serve", "--model", tiny(), "--prompt", "a", "--max-tokens", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "leaked" not in result.stderr
