"""The main job runs with only a GPU host's packages, and a feature that needs another names it."""

import json
import re
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from conftest import ROOT, assert_one_line_error
from fp8_format.errors import Fp8KitError, printable, require
from gpu_host import NOT_ON_THE_HOST, ON_THE_HOST, GpuHost, allowed_distributions
from models import DEVICE, config_of
from serve import LLM, SamplingParams
from test_structure import imported, sources  # noqa: F401

# Where a package that the host lacks may be imported. Each is behind a call of `require`.
FEATURES = {"serve.api.", "serve.engine.grammar", "quantize.inputs.data.rows"}


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return GpuHost(tmp_path_factory.mktemp("host"))


def passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_declared_package_is_known_to_be_there_or_not():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + project["optional-dependencies"]["dev"]
    assert {canonicalize_name(Requirement(line).name) for line in lines} <= ON_THE_HOST | NOT_ON_THE_HOST


def test_only_a_feature_imports_what_the_host_lacks(sources):  # noqa: F811
    providers = metadata.packages_distributions()
    ours = {module.partition(".")[0] for module in sources}
    lacking = set()
    for module, text in sources.items():
        for top in {name.partition(".")[0] for name in imported(module, text) if name} - ours - sys.stdlib_module_names:
            if ON_THE_HOST.isdisjoint(map(canonicalize_name, providers.get(top, [top]))):
                lacking.add(next((feature for feature in FEATURES if module.startswith(feature)), f"{module}: {top}"))
    assert lacking == FEATURES


def test_a_folder_is_not_taken_for_a_package(tmp_path, monkeypatch):
    (tmp_path / "some_data").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Fp8KitError, match="reading needs some_data, which is not installed: run pip install some_data"):
        require("reading", "json", "some_data")


def test_the_host_hides_the_rest_from_a_child_process_too(host):
    probe = """
import importlib.metadata, importlib.util, json, shutil, sys
try:
    sys.audit("socket.getaddrinfo", "hub.invalid", 443, 0, 0, 0)  # the event alone: nothing is looked up
    network = True
except OSError:
    network = False
modules = [name for name in ("torch", "datasets", "fastapi", "pydantic") if importlib.util.find_spec(name)]
names = [found.name for found in importlib.metadata.distributions()]
print(json.dumps([modules, names, shutil.which("make"), network]))
"""
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {probe!r}], check=True)"
    modules, names, make, network = json.loads(passed(host.python("-c", parent)))
    assert modules == ["torch"] and make is None and not network
    assert set(map(canonicalize_name, names)) == allowed_distributions().keys()


def test_the_server_names_its_packages_before_it_looks_for_the_model(host):
    result = host.python("-m", "serve", "./no-such-model")
    assert_one_line_error(result, "the HTTP server", "pip install fastapi pydantic uvicorn")


@pytest.mark.slow
def test_a_model_is_quantized_with_static_and_answers(host, tiny, tmp_path):
    out = tmp_path / "out"
    passed(
        host.python("-m", "quantize", tiny(), "--config", "static", "--samples", 8, "--max-length", 64, "--out", out)
    )
    (group,) = config_of(out)["quantization_config"]["config_groups"].values()
    assert group["input_activations"]["dynamic"] is False
    answer = passed(host.python("-m", "serve", out, "--prompt", "Why?", "--max-tokens", 8))
    llm = LLM(out, backend="reference" if DEVICE.type == "cpu" else "auto")  # the host has not built the C core
    (expected,) = llm.chat([{"role": "user", "content": "Why?"}], SamplingParams(temperature=0, max_tokens=8))
    assert (
        answer.strip()
        and answer == re.sub(r"[^\n\t]", lambda found: printable(found[0]), expected.outputs[0].text) + "\n"
    )


@pytest.mark.slow
def test_the_other_commands_run(host, tiny, quantized, tmp_path):
    out, rows = quantized(tiny()), tmp_path / "rows.json"
    rows.write_text(json.dumps({"data": [{"text": "Some words to score."}]}))
    passed(host.python("-m", "fp8kit", "check", out))
    passed(host.python("-m", "fp8kit", "convert", out, "--out", tmp_path / "converted"))
    assert (tmp_path / "converted/config.json").is_file()
    options = ("--reference", tiny(), "--text", rows, "--windows", 1, "--window-length", 64, "--json")
    scores = passed(host.python("-m", "fp8kit", "evaluate", out, *options))
    assert 0 < json.loads(scores)["kl"] < 0.1
    assert passed(host.python("-m", "fp8kit", "chat", out, typed="Why?\n")).strip()
    if DEVICE.type == "cpu":
        assert_one_line_error(host.python("-m", "fp8kit", "tune", out), "no GPU")


@pytest.mark.slow
def test_a_dataset_and_structured_output_name_their_packages(host, tiny, tmp_path):
    options = ("--config", "static", "--calibration", "some/dataset", "--out", tmp_path / "out")
    assert_one_line_error(host.python("-m", "quantize", tiny(), *options), "some/dataset", "pip install datasets")
    params = "SamplingParams(structured_outputs={'choice': ['a']})"
    result = host.python("-c", f"from serve import *; LLM({str(tiny())!r}).generate('a', {params})")
    assert re.search(r"Fp8KitError: structured output .* pip install llguidance$", result.stderr), result.stderr


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU: run the check itself")
def test_the_simulated_check_passes(host):
    from benchmarks.gpu_check.parts import PARTS

    output = passed(host.python("-m", "benchmarks.gpu_check", "--simulate", "sm_90", timeout=3600))
    assert all(f"{part}: passed" in output for part in PARTS), output
