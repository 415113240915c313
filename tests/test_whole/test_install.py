"""An installed copy, used outside the checkout, in a folder that has a quantize.py and a serve.py of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

import fp8kit
from conftest import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import fp8kit
out = fp8kit.quantize({model!r}, "from-python")
(answer,) = fp8kit.LLM(out).generate("Hi", fp8kit.SamplingParams(max_tokens=3, ignore_eos=True))
print(len(answer.outputs[0].token_ids))
"""


def call(*arguments, cwd, **variables):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, cwd=cwd, env=env)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def clone(tmp_path):
    folder = tmp_path / "clone"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def scripts(tmp_path):
    """The bin/ of a new environment. It borrows this one's libraries, but not the .pth file that finds the checkout."""
    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "venv/bin"


@pytest.fixture
def home(tiny, tmp_path):
    folder = tmp_path / "home"
    folder.mkdir()
    (folder / "quantize.py").write_text(SCRIPT.format(model=str(tiny())))
    (folder / "serve.py").write_text("raise SystemExit('the wrong serve')")
    return folder


def install(scripts, target, **variables):
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    call(scripts / "python", "-m", "pip", "install", *flags, target, cwd=scripts, **variables)


def main_job(scripts, home, model, *flags):
    """Quantizes, and runs the line that is printed for serving. Returns the server's log."""
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    line = call("fp8kit", "quantize", model, *flags, cwd=home, PATH=path).stdout.splitlines()[-1].strip()
    assert line == "fp8kit serve out/"
    return call(*line.split(), "--prompt", "Hi", "--max-tokens", 4, cwd=home, PATH=path).stderr


def test_a_wheel(tiny, clone, scripts, home, tmp_path):
    sources = {"fp8kit": "fp8kit", "fp8_format": "fp8_format", "quantize": "quantize", "serve": "serve"}
    sources |= {"kernels/fp8_kernels": "fp8_kernels", "configs": "quantize/configs"}
    expected = {
        f"{package}/{path.relative_to(clone / folder)}"
        for folder, package in sources.items()
        for path in (clone / folder).rglob("*.*")
        if path.suffix != ".c"
    }
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", clone, cwd=tmp_path)
    shutil.rmtree(clone)
    (wheel,) = tmp_path.glob(f"fp8kit-{fp8kit.__version__}-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if "dist-info" not in name and not name.endswith(".so")} == expected
    assert any(name.endswith("dist-info/licenses/LICENSE") for name in names)

    install(scripts, wheel)
    assert "reference backend" not in main_job(scripts, home, tiny(), "--config", "static", "--samples", 2)
    assert call(scripts / "python", "quantize.py", cwd=home).stdout == "3\n"


def test_a_git_url_without_a_compiler(tiny, clone, scripts, home):
    for arguments in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m copy"):
        call("git", *arguments.split(), cwd=clone)
    install(scripts, f"git+file://{clone}", CC="/nonexistent")
    shutil.rmtree(clone)
    assert "reference backend" in main_job(scripts, home, tiny())


def test_a_compiler_without_openmp(tiny, clone, scripts, home, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    install(scripts, clone, CC=str(compiler))
    cores = list(scripts.parent.rglob("_core_*.so"))
    assert cores and not any(b"GOMP_parallel" in core.read_bytes() for core in cores)
    assert "reference backend" not in main_job(scripts, home, tiny())
