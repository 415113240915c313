"""Writing a folder again loses nothing of the user's, however it ends."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

import quantize as package
from fp8_format import Fp8KitError
from models import config_of
from quantize.output import staging

TEMPLATE = "chat_template.jinja"


def quantize(*arguments, **options):
    return package.quantize(*arguments, verify=False, **options)


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def out(tiny, tmp_path):
    return quantize(tiny(), tmp_path / "out")


def test_an_edited_template_stays_through_every_rerun_until_it_is_deleted(tiny, out, caplog):
    original = (out / TEMPLATE).read_text()
    (out / TEMPLATE).write_text("Mine")
    for recipe in ("block", "dynamic"):
        caplog.clear()
        assert (quantize(tiny(), out, recipe) / TEMPLATE).read_text() == "Mine"
        assert f"kept your edited {out / TEMPLATE}" in caplog.text
    (out / TEMPLATE).unlink()
    assert (quantize(tiny(), out) / TEMPLATE).read_text() == original
    assert os.listdir(out.parent) == ["out"]


def test_an_edit_to_every_file_survives_and_the_new_weights_get_their_own_config(tiny, out, tmp_path, caplog):
    for path in out.iterdir():
        if path.name == "fp8kit.json":
            path.write_text(json.dumps(json.loads(path.read_text()) | {"note": "mine"}))
        else:
            path.write_bytes(path.read_bytes() + b" ")
    edited = snapshot(out)
    quantize(tiny(), out, "weight-only")
    aside = snapshot(tmp_path / "out.kept-1")
    assert {name: (snapshot(out) | aside)[name] for name in edited} == edited
    assert {"config.json", "model-00001-of-00001.safetensors"} <= aside.keys() and "out.kept-1" in caplog.text
    assert config_of(out)["quantization_config"]["config_groups"]["group_0"]["input_activations"] is None


def test_an_edit_is_set_aside_when_the_sources_file_changed_too(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    out = quantize(source, tmp_path / "out")
    for number in (1, 2):
        (out / TEMPLATE).write_text(f"Mine {number}")
        (source / TEMPLATE).write_text(f"Theirs {number}")
        assert (quantize(source, out) / TEMPLATE).read_text() == f"Theirs {number}"
    assert [snapshot(tmp_path / f"out.kept-{n}") for n in (1, 2)] == [{TEMPLATE: b"Mine 1"}, {TEMPLATE: b"Mine 2"}]


def test_a_link_in_place_of_a_file_stays_a_link(tiny, out):
    (out / TEMPLATE).unlink()
    (out / TEMPLATE).symlink_to("../not-there-yet.jinja")
    assert os.readlink(quantize(tiny(), out) / TEMPLATE) == "../not-there-yet.jinja"


def test_a_file_added_during_the_run_stops_the_swap(tiny, out, monkeypatch):
    before = snapshot(out)
    monkeypatch.setattr(staging, "sync", lambda _: (out / "notes.txt").write_text("Mine"))
    with pytest.raises(Fp8KitError, match=r"did not write, such as notes\.txt"):
        quantize(tiny(), out, "block", overwrite=True)
    assert snapshot(out) == before | {"notes.txt": b"Mine"}


def test_an_output_without_digests_loses_no_byte(tiny, tmp_path, caplog):
    out = shutil.copytree(Path(__file__).parents[1] / "released/180779b/dynamic", tmp_path / "out")
    (out / TEMPLATE).write_text("Mine")
    before = snapshot(out)
    quantize(tiny(), out, overwrite=True)
    after = snapshot(out) | snapshot(tmp_path / "out.kept-1")
    assert {name: after[name] for name in before} == before and "an earlier release" in caplog.text
    quantize(tiny(), out, "block")
    assert sorted(os.listdir(tmp_path)) == ["out", "out.kept-1"]


def test_when_the_swap_and_its_rollback_fail_the_old_output_is_named_and_never_deleted(tiny, out, monkeypatch):
    before, rename = snapshot(out), os.rename

    def failing(old, new):
        if Path(new) == out:
            raise OSError(errno.EIO, "Input/output error")
        rename(old, new)

    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    with monkeypatch.context() as patch, pytest.raises(Fp8KitError) as caught:
        patch.setattr(os, "rename", failing)
        quantize(tiny(), out, "block")
    old = out.with_name("out.previous-1")
    assert f"whole in {old}" in str(caught.value) and "unchanged" not in str(caught.value)
    for _ in range(2):
        quantize(tiny(), out)
    assert snapshot(old) == before and sorted(os.listdir(out.parent)) == ["out", old.name]
