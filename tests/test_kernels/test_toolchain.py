"""What Triton needs at run time is named once, with its package."""

import shutil
import sys
import sysconfig

import pytest
import torch
import triton

from fp8_format import Fp8KitError
from fp8_kernels.backends import create_backend
from fp8_kernels.gpu.toolchain import require_toolchain
from serve import LLM
from simulated_cuda import simulated_cuda

HEADERS = f"python3.{sys.version_info.minor}-dev"


@pytest.fixture
def include(tmp_path, monkeypatch):
    """Python's include folder, empty."""
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_, **__: paths)
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no C compiler")
def test_missing_headers_are_named_until_the_compiler_finds_them(include, monkeypatch):
    with pytest.raises(ValueError, match=rf"needs Python\.h .* install {HEADERS} "):
        require_toolchain()
    (include / "elsewhere").mkdir()
    (include / "elsewhere/Python.h").touch()
    monkeypatch.setenv("CPATH", str(include / "elsewhere"))
    require_toolchain()


@pytest.mark.parametrize(("name", "value"), [("PATH", ""), ("CC", "/nonexistent"), ("CC", "false")])
def test_a_missing_or_broken_compiler_is_named(include, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=rf"C compiler.* and Python\.h .* install build-essential {HEADERS} "):
        require_toolchain()
    (include / "Python.h").touch()
    with pytest.raises(ValueError, match=r"install build-essential \("):
        require_toolchain()
    create_backend("triton", torch.device("cpu"))  # the interpreter needs neither


def test_the_server_says_it_once(tiny, monkeypatch, caplog):
    folder = tiny()
    monkeypatch.setenv("CC", "/nonexistent")
    with simulated_cuda(), pytest.raises(Fp8KitError, match="install build-essential"):
        triton.knobs.build.impl = None
        LLM(folder)
    assert not caplog.text
