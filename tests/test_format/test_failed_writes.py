"""Any write can fail, and any path or file can be odd: each gives one clear line, and loses or leaves nothing."""

import errno
import io
import itertools
import json
import os
import resource
import shutil
import stat
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from fp8_format import Fp8KitError
from fp8_format.checkpoint import shards
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.errors import FormatError
from quantize import progress, quantize
from quantize.convert.rewrite import convert, portable_plan
from quantize.convert.rewrite import main as convert_command
from quantize.output import staging
from serve import LLM

DEEP = "[" * 100_000 + "]" * 100_000
ODD_JSON = {"deep": DEEP, "too deep to copy": "[" * 600 + "]" * 600, "long": "9" * 5000, "beyond floats": "9" * 400}


def snapshot(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refusal(call, *arguments, **options):
    with pytest.raises(Fp8KitError) as caught:
        call(*arguments, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


def fail_write(patch, number, failure):
    """Makes one call that changes the disk fail. Returns a list that then holds its name."""
    calls, failed = itertools.count(), []

    def wrap(owner, name, writes=lambda *_, **__: True):
        real = getattr(owner, name)

        def call(*arguments, **options):
            if writes(*arguments, **options) and next(calls) == number:
                failed.append(name)
                raise failure()
            return real(*arguments, **options)

        patch.setattr(owner, name, call)

    wrap(io, "open", lambda _, mode="r", *rest, **options: "w" in mode)
    wrap(os, "open", lambda _, flags, *rest, **options: flags & os.O_CREAT)
    wrap(os, "mkdir", lambda path, *rest: not os.path.exists(path))
    wrap(shards.Shards, "write", lambda _, name, *rest: "q_proj" in name or "embed" in name)
    for owner, name in ((os, "fsync"), (os, "rename"), (os, "replace"), (shutil, "copyfile"), (progress, "save_file")):
        wrap(owner, name)
    return failed


@pytest.fixture
def instant(monkeypatch):
    """No wait for the disk, and a record after every layer."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: 0.0))


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_each_write_failing_in_turn_leaves_the_earlier_output(tiny, quantized, tmp_path, monkeypatch, instant, command):
    source, out = tiny(num_hidden_layers=1), tmp_path / "out"
    plan, _ = portable_plan(open_checkpoint(quantized(source)))
    write = (lambda: quantize(source, out, "block")) if command == "quantize" else lambda: convert(plan, out, True)
    quantize(source, out)
    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    before, seen = snapshot(tmp_path), set()
    for number in itertools.count():
        with monkeypatch.context() as patch:
            failed = fail_write(patch, number, lambda: OSError(errno.EDQUOT, "Disk quota exceeded"))
            try:
                write()
                break
            except Fp8KitError as error:
                assert str(error) == f"could not write {out}, which is unchanged: Disk quota exceeded"
        assert snapshot(tmp_path) == before, failed
        seen.update(failed)
    assert not failed and seen >= {"open", "mkdir", "write", "fsync", "rename", "copyfile"}


def test_ctrl_c_at_each_write_keeps_the_saved_layers_and_nothing_else(tiny, tmp_path, monkeypatch, instant, caplog):
    source, out = tiny(num_hidden_layers=1), tmp_path / "out"
    quantize(source, out)
    whole, resumed = snapshot(tmp_path), []
    caplog.set_level("INFO")
    for number in itertools.count(0, 2):
        caplog.clear()
        with monkeypatch.context() as patch:
            fail_write(patch, number, KeyboardInterrupt)
            try:
                quantize(source, out)
                break
            except KeyboardInterrupt:
                left = len(os.listdir(tmp_path)) > 1
        quantize(source, out)
        resumed.append("resuming after layer 1" in caplog.text)
        assert snapshot(tmp_path) == whole and left == resumed[-1]
    assert resumed == sorted(resumed) and resumed[-1] and not resumed[0]


def test_a_disk_that_fills_at_the_resume_record_gets_its_space_back(tiny, tmp_path, monkeypatch):
    def save_to_a_full_disk(*arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
        try:
            save_file(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    monkeypatch.setattr(progress, "save_file", save_to_a_full_disk)
    assert "File too large" in refusal(quantize, tiny(), tmp_path / "new/folders/out")
    assert not os.listdir(tmp_path)


def test_an_old_output_that_cannot_be_deleted_is_not_called_unchanged(tiny, tmp_path, monkeypatch, caplog):
    out, unlink = quantize(tiny(), tmp_path / "out"), os.unlink

    def failing(path, **options):
        if path == "config.json":
            raise OSError(errno.EIO, "Input/output error")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", failing)
    quantize(tiny(), out, "block")
    assert "could not delete" in caplog.text


@pytest.fixture
def interrupted(tiny, tmp_path, monkeypatch):
    """The partial folder of a run that was stopped in its second layer."""
    write = shards.Shards.write

    def stopping(self, name, *arguments):
        if "layers.1." in name:
            raise KeyboardInterrupt
        write(self, name, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards.Shards, "write", stopping)
        quantize(tiny(), tmp_path / "out")
    return next(tmp_path.iterdir())


@pytest.mark.parametrize("damage", ["shard gone", "shard cut", "stray file"])
def test_a_changed_partial_folder_still_gives_the_right_output(tiny, quantized, tmp_path, interrupted, damage):
    (shard,) = interrupted.glob("*.safetensors")
    if damage == "shard gone":
        shard.unlink()
    else:
        (shard if damage == "shard cut" else interrupted / "removed_from_the_source.jinja").write_text("x")
    assert snapshot(quantize(tiny(), tmp_path / "out")) == snapshot(quantized(tiny()))


@pytest.mark.parametrize(
    "state", [DEEP, '{"layers_done": 2, "unwritten": {}, "measurements": []}', None], ids=["deep", "changed", "cut"]
)
def test_a_damaged_resume_record_is_named_once(tiny, tmp_path, interrupted, state):
    (record,) = (path for path in interrupted.rglob("*") if path.is_file() and not path.suffix)
    save_file({}, record, {"state": state, "digest": "0"}) if state else record.write_bytes(b"cut")
    assert "damaged" in refusal(quantize, tiny(), tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("mode", [0o700, 0o2770, 0o555], ids=oct)
def test_an_output_folder_keeps_its_mode_and_group(tiny, tmp_path, monkeypatch, mode):
    out, group = tmp_path / "out", 12345 if os.getuid() == 0 else max(os.getgroups(), default=os.getgid())
    out.mkdir()
    os.chown(out, -1, group)
    out.chmod(mode)
    during = set()
    monkeypatch.setattr(staging, "sync", lambda folder: during.add(stat.S_IMODE(folder.stat().st_mode)))
    for _ in range(2):
        quantize(tiny(), out)
        assert (stat.S_IMODE(out.stat().st_mode), out.stat().st_gid) == (mode, group)
    assert during == {mode | 0o700} and os.listdir(tmp_path) == ["out"]
    if mode & stat.S_ISGID:
        assert {path.stat().st_gid for path in out.iterdir()} == {group}


def test_a_new_output_follows_the_umask_and_may_have_the_longest_name(tiny, tmp_path):
    umask = os.umask(0o027)
    try:
        out = quantize(tiny(), tmp_path / ("n" * 255))
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (out, *out.iterdir())} == {0o750, 0o640}


@pytest.mark.parametrize("name", ["loop", "loop/inside", "\x1b[2Jred", "nul\0", "bad\udcff", "n" * 300], ids=ascii)
@pytest.mark.parametrize("argument", ["model", "out", "config", "calibration"])
def test_an_odd_path_is_refused_in_one_line(tiny, tmp_path, argument, name):
    (tmp_path / "loop").symlink_to("loop")
    arguments = {"model": tiny(), "out": tmp_path / "out", "config": "static", argument: tmp_path / name}
    assert str(tmp_path) in refusal(quantize, **arguments)
    assert os.listdir(tmp_path) == ["loop"]


def test_control_codes_in_a_models_name_reach_no_message_or_report(tiny, tmp_path):
    assert "\x1b" not in str(FormatError("a\x1b[2J", ["one", "two"]))
    out = quantize(shutil.copytree(tiny(), tmp_path / "a\x1b[2J"), tmp_path / "out")
    assert not any(b"\x1b" in path.read_bytes() for path in out.glob("fp8kit*"))


@pytest.mark.parametrize("value", ODD_JSON)
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors.index.json", "fp8kit.json", "*.safetensors"]
)
def test_json_too_deep_or_too_large_is_refused_by_name(tiny, quantized, tmp_path, name, value):
    (path,) = shutil.copytree(quantized(tiny()), tmp_path / "model").glob(name)
    content, extra = path.read_bytes(), f'"extra": {ODD_JSON[value]}, '.encode()
    if path.suffix == ".json":
        path.write_bytes(content.replace(b"{", b"{" + extra, 1))
    else:
        length = struct.pack("<Q", struct.unpack("<Q", content[:8])[0] + len(extra))
        path.write_bytes(length + content[8:].replace(b'"dtype"', extra + b'"dtype"', 1))
    assert path.name in refusal(LLM, path.parent)


@pytest.mark.parametrize("files", [7, None, [["config.json"]]])
def test_a_damaged_manifest_does_not_make_the_files_ours(tiny, quantized, tmp_path, files):
    out = shutil.copytree(quantized(tiny()), tmp_path / "out")
    (out / "fp8kit.json").write_text(json.dumps({"files": files}))
    assert "did not write" in refusal(quantize, tiny(), out, overwrite=True)


def test_tuned_tiles_survive_a_full_disk_and_a_damaged_file_is_passed_over(tmp_path, monkeypatch):
    tuning = pytest.importorskip("fp8_kernels.gpu.tuning")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ops = SimpleNamespace(device=torch.device("cpu"), tuned={})
    path = tuning.save(ops)
    for text in (DEEP, '{"key": [1e999]}'):
        path.write_text(text)
        assert tuning.load(ops.device) == {}
    before = snapshot(tmp_path)

    def fill(self, text):
        self.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", fill)
    with pytest.raises(OSError, match=path.name):
        tuning.save(ops)
    assert snapshot(tmp_path) == before


def test_convert_and_serving_refuse_odd_paths_too(tiny, quantized, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.setattr("sys.argv", ["", str(quantized(tiny())), "--out", str(tmp_path / "loop")])
    assert "symbolic links" in refusal(convert_command)
    assert "too long" in refusal(LLM, tmp_path / ("n" * 300))
