"""On a card, kernels go through Triton's own launcher, and nothing needs its interpreter."""

import importlib
import json
import pkgutil
import subprocess
import sys

import pytest
import torch
from triton.runtime.jit import JITFunction

from conftest import ROOT
from fp8_kernels import gpu
from models import DEVICE, TOKENS, served_logits

MODULES = [
    module.name
    for module in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")
    if module.name != "fp8_kernels.gpu.interpreter"
]


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_the_backend_imports_without_tritons_interpreter():
    python("-c", f"import sys; sys.modules['triton.runtime.interpreter'] = None; import {', '.join(MODULES)}")


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cpu", reason="nothing is interpreted on a card")
def test_the_tests_shortcuts_in_the_interpreter_change_no_bit(tiny, quantized, monkeypatch):
    """Users interpret without them."""
    import quick_interpreter

    out, logits = quantized(tiny("mixtral", num_hidden_layers=1)), []
    for launch in (quick_interpreter.launch, quick_interpreter.plain_launch):
        monkeypatch.setattr("fp8_kernels.gpu.interpreter.launch", launch)
        logits.append(served_logits(out, TOKENS[:2], backend="triton", dtype="bfloat16"))
    assert torch.equal(*logits)


def defined_kernels():
    """The Triton functions that no other one calls."""
    members = (member for name in MODULES for member in vars(importlib.import_module(name)).values())
    functions = [member.fn for member in members if isinstance(member, JITFunction)]
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """Of a process in which no interpreter can be imported."""
    if DEVICE.type != "cpu":
        pytest.skip("the real libcuda is loaded in place of the mock")
    lines = python(ROOT / "tests/support/launch_kernels.py", tmp_path_factory.mktemp("libcuda")).splitlines()
    return list(map(json.loads, lines))


@pytest.mark.slow
def test_every_kernel_reaches_the_driver(events):
    assert {event["launched"] for event in events if "launched" in event} == defined_kernels()


@pytest.mark.slow
def test_so_do_splits_tensor_maps_and_large_shared_memory(events):
    gemms = [event for event in events if event.get("launched") == "scaled_mm_kernel"]
    assert [gemm["splits"] > 1 for gemm in gemms] == [True, False, False]
    assert min(gemm["shared"] for gemm in gemms) > 48 * 1024  # which a kernel must first ask for
    assert [event["mapped"] for event in events if "mapped" in event] == [1, 1, 2, 2]  # bytes of an element


@pytest.mark.slow
def test_the_mock_refuses_planted_faults(events):
    errors = {event["refused"]: event["error"] for event in events if "refused" in event}
    assert "gridDimY < 65536" in errors["plant_a_tall_grid"]
    assert "strides[0] >= sizes[0]" in errors["plant_overlapping_rows"]
