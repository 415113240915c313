"""The weights are those that transformers would load, from a folder or from the hub, or there is a refusal."""

import hashlib
import http.server
import json
import shutil
import socket
import struct
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from fp8_format import Fp8KitError
from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.files.source import open_source
from models import config_of, tensors_of
from quantize import quantize

NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def name_weights(folder, name):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | {"transformers_weights": name}))


def add_weights(folder, name):
    """Other values than those in model.safetensors."""
    tensors = tensors_of(folder) | {NORM: torch.full((64,), 7.0, dtype=torch.bfloat16)}
    (folder / name).parent.mkdir(exist_ok=True)
    if name.endswith(".json"):
        (folder / name).write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(tensors, "1.safetensors")}))
        name = "1.safetensors"
    (torch.save if name.endswith(".bin") else save_file)(tensors, folder / name)


def add_adapter(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"lora_A.weight": torch.ones(1)}, folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("tuned.safetensors", True),
        ("inner/tuned.safetensors", True),
        ("tuned.safetensors.index.json", True),
        ("model.safetensors.index.json", False),
        ("model.fp16.safetensors", False),
        ("pytorch_model.bin", False),
    ],
)
def test_of_several_weights_those_that_transformers_loads_are_quantized(folder, tmp_path, name, named):
    add_weights(folder, name)
    if named:
        name_weights(folder, name)
    out = quantize(folder, tmp_path / "out")
    assert torch.equal(tensors_of(out)[NORM], AutoModelForCausalLM.from_pretrained(folder).state_dict()[NORM])
    assert "transformers_weights" not in config_of(out)


@pytest.mark.parametrize("name", ["../model/model.safetensors", "gone.safetensors", "pytorch_model.bin", 3])
def test_named_weights_that_cannot_be_loaded_are_not_replaced_by_others(folder, name):
    name_weights(folder, name)
    with pytest.raises(Fp8KitError, match=str(name)):
        open_checkpoint(folder)


def test_a_variant_alone_is_refused_by_name(folder):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    with pytest.raises(Fp8KitError, match=r"model\.fp16\.safetensors"):
        open_checkpoint(folder)


def test_a_broken_link_is_not_a_missing_template(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.jinja").symlink_to("../../blobs/gone")
    with pytest.raises(Fp8KitError, match=r"broken link.*chat_template"):
        open_source(folder)


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_is_never_left_out_in_silence(folder, hub, tmp_path, alone, on_hub):
    add_adapter(folder)
    for name in ("config.json", "model.safetensors") if alone else ():
        (folder / name).unlink()
    for use in (open_checkpoint, lambda model: quantize(model, tmp_path / "out")):
        with pytest.raises(Fp8KitError, match="adapter"):
            use(MODEL if on_hub else folder)


def test_an_adapter_on_the_hub_is_merged_then_and_later_offline(tiny, folder, hub, tmp_path):
    for path in [*folder.iterdir()]:
        path.unlink()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(tiny())}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file({f"base_model.model.{NORM}": torch.full((64,), 7.0)}, folder / "adapter_model.safetensors")
    for name in ("online", "offline"):
        assert tensors_of(quantize(MODEL, tmp_path / name))[NORM].tolist() == [7.0] * 64
        go_offline()


def test_what_the_last_release_copied_does_not_lock_its_checkpoint(tiny, quantized, tmp_path):
    out = shutil.copytree(quantized(tiny()), tmp_path / "out")
    manifest = json.loads((out / "fp8kit.json").read_text())
    (out / "fp8kit.json").write_text(json.dumps(manifest | {"files": [*manifest["files"], "adapter_config.json"]}))
    (out / "adapter_config.json").write_text("{}")
    name_weights(out, "tuned.safetensors")
    assert "adapter_config.json" not in open_checkpoint(out).source.companion_files()
    add_adapter(out)
    with pytest.raises(Fp8KitError, match="adapter"):
        open_checkpoint(out)


MODEL = "some/model"


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The real client, against a loopback hub that holds `folder`. A path with a key of `faults` gets that status."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
            status = next((code for part, code in server.faults.items() if part in path), 200)
            server.requests += 1
            if status == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return self.connection.close()
            if status == "silence":
                return self.rfile.read(1)  # until the client gives up
            if "/resolve/" in path:
                body = files[path.partition("/resolve/")[2].partition("/")[2]]
            elif "/tree/" in path:
                tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": "0"} for name in files]
                body = json.dumps(tree).encode()
            else:
                info = {"id": MODEL, "sha": server.commit, "siblings": [{"rfilename": name} for name in files]}
                body = json.dumps(info).encode()
            self.send_response(status)
            self.send_header("X-Repo-Commit", server.commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest()[:40])
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults, server.commit, url = {}, "a" * 40, f"http://127.0.0.1:{server.server_port}"
        server.requests = 0
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "cache")}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # the fixture restores it


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("part", ["/api/", "/tree/", "chat_template", "generation_config", "model.safetensors"])
def test_a_hub_error_is_not_a_missing_file_then_or_later_offline(hub, part, status):
    hub.faults = {part: status}
    with pytest.raises(Fp8KitError, match="hub"):
        open_checkpoint(MODEL)
    go_offline()
    with pytest.raises(Fp8KitError, match="cache"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("fault", ["silence", "reset", 429, 500, 503])
def test_a_wholly_cached_model_starts_after_one_request_to_an_unwell_hub(hub, monkeypatch, caplog, fault):
    entries = open_source(MODEL).entries
    monkeypatch.setattr("fp8_format.files.hub._PATIENCE_SECONDS", 0.5)
    hub.faults, hub.requests = {"/": fault}, 0
    assert open_source(MODEL).entries == entries
    assert hub.requests == 1 and "from the cache, at commit aaaaaaaa" in caplog.text


@pytest.mark.parametrize("lost", ["model.safetensors", "chat_template.jinja"])
@pytest.mark.parametrize("fault", ["reset", 503])
def test_a_partly_cached_model_is_an_error_while_the_hub_is_unwell(hub, lost, fault):
    (open_checkpoint(MODEL).source.folder / lost).unlink()
    hub.faults = {"/": fault}
    with pytest.raises(Fp8KitError, match=f"the cache lacks {lost}"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("part", ["/tree/", "/resolve/"])
def test_a_new_commit_that_cannot_be_fetched_leaves_the_cached_one_usable(hub, caplog, part):
    entries = open_source(MODEL).entries
    hub.commit, hub.faults = "b" * 40, {part: 503}
    assert open_source(MODEL).entries == entries and "from the cache" in caplog.text
    hub.faults = {"/": 503}
    assert open_source(MODEL).entries == entries
    hub.faults = {}
    assert open_source(MODEL).revision == hub.commit


@pytest.mark.parametrize("status", [401, 403])
def test_the_cache_does_not_stand_in_for_a_hub_that_refuses(hub, status):
    open_checkpoint(MODEL)
    hub.faults = {"/": status}
    with pytest.raises(Fp8KitError, match="hf auth"):
        open_source(MODEL)


def test_a_hub_models_pooling_module_is_fetched_and_kept(folder, hub, tmp_path):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    out = quantize(MODEL, tmp_path / "out", verify=False)
    assert (out / "1_Pooling/config.json").read_text() == '{"pooling_mode_lasttoken": true}'


def test_a_cache_that_another_tool_half_filled_does_not_pass_for_whole(hub):
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        huggingface_hub.hf_hub_download(MODEL, name)
    go_offline()
    with pytest.raises(Fp8KitError, match="only part"):
        open_source(MODEL)


def test_the_hubs_listing_chooses_the_weights_and_not_the_cache(folder, hub):
    add_weights(folder, "pytorch_model.bin")
    huggingface_hub.hf_hub_download(MODEL, "pytorch_model.bin")
    assert open_source(MODEL).entries[NORM].path.name == "model.safetensors"


def test_named_weights_are_fetched_from_the_hub(folder, hub):
    add_weights(folder, "tuned.safetensors.index.json")
    name_weights(folder, "tuned.safetensors.index.json")
    assert open_source(MODEL).entries[NORM].path.name == "1.safetensors"
