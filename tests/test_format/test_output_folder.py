"""The output is complete, appears whole or not at all, and never costs the user a file."""

import errno
import shutil
from collections import namedtuple

import pytest
import torch

from fp8_format import Fp8KitError
from fp8_format.checkpoint import shards
from models import config_of, served_logits, tensors_of
from quantize import quantize
from quantize.output import staging
from serve import LLM, SamplingParams


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_holds_every_companion_file_and_serves_with_the_source_gone(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    extras = {"preprocessor_config.json": b'{"a":  1}', "NOTICE": b"\xff not even JSON", "LICENSE": b"terms"}
    for name, content in (extras | {"stale.bin": b"weights in another format"}).items():
        (source / name).write_bytes(content)
    extras["chat_template.jinja"] = (source / "chat_template.jinja").read_bytes()
    out = quantize(source, tmp_path / "out")
    shutil.rmtree(source)
    assert {name: (out / name).read_bytes() for name in extras} == extras
    assert not (out / "stale.bin").exists()
    (answer,) = LLM(out).chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(answer.outputs[0].token_ids) == 3


def test_shards_in_and_out_change_nothing(tiny, quantized, tmp_path, monkeypatch):
    whole = quantized(tiny())
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    out = quantize(tiny(shard="60KB"), tmp_path / "out")
    assert len(list(out.glob("*.safetensors"))) > 2 and len(list(tiny(shard="60KB").glob("*.safetensors"))) > 2
    assert torch.equal(served_logits(out), served_logits(whole))


@pytest.mark.parametrize("exchange", [True, False])
def test_the_same_model_is_replaced_and_another_only_on_request(tiny, tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    out = quantize(tiny(), tmp_path / "out")
    quantize(tiny(), out, "weight-only")
    assert config_of(out)["quantization_config"]["config_groups"]["group_0"]["input_activations"] is None
    with pytest.raises(Fp8KitError, match=r"another model.*--overwrite"):
        quantize(tiny("mistral"), out)
    quantize(tiny("mistral"), out, overwrite=True)
    assert config_of(out)["model_type"] == "mistral"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_source_and_other_files_are_never_replaced(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "models/source")
    added_to = quantize(source, tmp_path / "out")
    (added_to / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "file").write_text("mine")
    other = shutil.copytree(tiny("mistral"), tmp_path / "other")
    before = snapshot(tmp_path)
    for out in (source, source.parent, tmp_path / "link", added_to, tmp_path / "file", other):
        with pytest.raises(Fp8KitError, match="choose another output folder"):
            quantize(source, out, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("failure", "seen"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), Fp8KitError),
        (KeyboardInterrupt(), KeyboardInterrupt),
        (RuntimeError(), RuntimeError),
    ],
)
def test_a_failure_leaves_the_old_output_or_nothing(tiny, tmp_path, monkeypatch, failure, seen):
    old = quantize(tiny(), tmp_path / "old")
    before, write = snapshot(old), shards.Shards.write

    def failing(self, name, *arguments):
        if "layers.1." in name:
            raise failure
        write(self, name, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(shards.Shards, "write", failing)
        for out in (old, tmp_path / "new"):
            with pytest.raises(seen):
                quantize(tiny(), out, "block")
    assert snapshot(old) == before and not (tmp_path / "new").exists()
    for out in (old, tmp_path / "new"):
        assert tensors_of(quantize(tiny(), out)).keys() == tensors_of(old).keys()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "old"]  # the next run cleans up


@pytest.mark.parametrize("options", [{}, {"keep_worst": 1}])
def test_disk_space_is_checked_first(tiny, tmp_path, monkeypatch, options):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    monkeypatch.setattr("quantize.pipeline._calibrator", lambda *_: pytest.fail("calibration began"))
    with pytest.raises(Fp8KitError, match="GB free"):
        quantize(tiny(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_two_runs_cannot_write_one_folder(tiny, tmp_path):
    with staging.staged(tmp_path / "out", "0123456789abcdef", 0) as partial:
        with pytest.raises(Fp8KitError, match="another run"):
            quantize(tiny(), tmp_path / "out")
        assert partial.exists()
