"""Who may import whom, and what an installed copy holds."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from conftest import ROOT

PACKAGES = {"fp8_format": "fp8_format", "quantize": "quantize", "serve": "serve", "fp8_kernels": "kernels/fp8_kernels"}
ALLOWED = {
    "fp8_format": set(),
    "fp8_kernels": set(),
    "quantize": {"fp8_format"},
    "serve": {"fp8_format", "fp8_kernels"},
}


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True, **options)


@pytest.mark.parametrize("package", PACKAGES)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / PACKAGES[package]).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert imported & set(PACKAGES) == ALLOWED[package]


def test_kernels_is_not_a_package():
    """It would shadow the package of that name that transformers imports."""
    assert not (ROOT / "kernels/__init__.py").exists()


def test_the_scheduler_and_the_header_checks_need_no_torch():
    code = "import sys, serve.engine.scheduler, quantize.job; print({'torch', 'transformers'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


def test_the_engine_runs_without_http_packages_datasets_or_the_c_core(tiny):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["fastapi", "starlette", "uvicorn", "prometheus_client", "datasets"]))
from fp8_kernels.cpu import library
library._open = lambda isa: None
from serve import LLM, SamplingParams
print(len(LLM({str(tiny())!r}).generate("a", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs[0].token_ids))
"""
    result = python(code)
    assert result.stdout.strip() == "2" and "slow reference backend" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git", "no compiler"])
def test_an_installed_copy_works_from_another_folder(tiny, tmp_path, route):
    def call(*arguments, **options):
        return subprocess.run(
            list(map(str, arguments)), check=True, capture_output=True, text=True, **{"cwd": tmp_path} | options
        )

    clone, site = tmp_path / "clone", tmp_path / "site"
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    pip = [sys.executable, "-m", "pip"]
    if route == "git":
        for arguments in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "copy"],
        ):
            call("git", *arguments, cwd=clone)
        target = f"git+file://{clone}"
    else:
        call(
            *pip,
            "wheel",
            "--no-deps",
            clone,
            env=os.environ | ({"CC": "/nonexistent"} if route == "no compiler" else {}),
        )
        (target,) = tmp_path.glob("*.whl")
        assert {name.split("/")[0] for name in zipfile.ZipFile(target).namelist() if "dist-info" not in name} == set(
            PACKAGES
        )
    call(*pip, "install", "--no-deps", "--target", site, target)
    shutil.rmtree(clone)
    # -S leaves out the .pth files, and with them the editable install of this checkout.
    env = os.environ | {"PYTHONPATH": f"{site}:{sysconfig.get_path('purelib')}"}
    call(sys.executable, "-S", "-m", "quantize", "--model", tiny(), "--config", "static", "--samples", 2, env=env)
    served = call(sys.executable, "-S", "-m", "serve", "--model", "out/", "--prompt", "Hi", "--max-tokens", 4, env=env)
    assert ("reference backend" in served.stderr) == (route == "no compiler")
