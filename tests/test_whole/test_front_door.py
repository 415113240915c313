"""The `fp8kit` command and `import fp8kit`."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module

import pytest

import fp8_format
import fp8kit
import quantize
import serve
from conftest import ROOT, assert_one_line_error, run
from fp8_format.process.command import Parser
from fp8kit.cli import COMMANDS, dispatch

MODULES = {"quantize": "quantize", "check": "quantize.check", "convert": "quantize.convert"}
MODULES |= {"serve": "serve"}


@pytest.fixture
def typed(monkeypatch, capsys):
    """typed(main, *argv) is the exit status and the output of a command that stops at its flags."""

    def call(main, *argv):
        monkeypatch.setattr("sys.argv", list(argv))
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return call


def python(*arguments, cwd):
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}"}
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd, env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_help_and_errors_name_the_command_as_typed(typed, name):
    commands = {
        f"fp8kit {name}": [dispatch, "/bin/fp8kit", name],
        f"python -m fp8kit {name}": [dispatch, "fp8kit/__main__.py", name],
    }
    if name in MODULES:
        module = import_module(f"{MODULES[name]}.__main__")
        commands[f"python -m {MODULES[name]}"] = [module.main, module.__file__]
    for spelling, command in commands.items():
        status, text = typed(*command, "--help")
        assert status == 0 and text.startswith(f"usage: {spelling} [-h]")
        status, text = typed(*command)
        assert status == 2 and re.fullmatch(rf"error: .* required.* \(see {spelling} --help\)\n", text)


def test_the_version_and_the_list_of_commands(typed):
    assert typed(dispatch, "fp8kit", "--version") == (0, f"fp8kit {fp8kit.__version__}\n")
    for arguments, expected in ((["--help"], 0), ([], 2), (["quantise", "a/b"], 2)):
        status, text = typed(dispatch, "fp8kit", *arguments)
        assert status == expected and all(name in text for name in COMMANDS)


@pytest.mark.parametrize(("name", "options"), [("model", {}), ("--model", {"required": True})])
def test_the_model_is_bare_or_follows_its_flag(typed, name, options):
    parser = Parser("a", None)
    parser.add_argument(name, **options)
    parser.add_argument("--out")
    for line in ("m --out o", "--out o m", "--model m --out o", "--out o --model=m"):
        assert vars(parser.parse_args(line.split())) == {"model": "m", "out": "o"}
    status, text = typed(parser.parse_args, "a", "m", "--model", "n")
    assert status == 2 and "not allowed with" in text


def test_a_mistake_is_one_line_and_a_status():
    assert_one_line_error(run("fp8kit", "check", "./nowhere"), "no folder ./nowhere")


def test_the_public_names_are_the_packages_own():
    assert (fp8kit.quantize, fp8kit.Fp8KitError) == (quantize.quantize, fp8_format.Fp8KitError)
    assert (fp8kit.LLM, fp8kit.SamplingParams) == (serve.LLM, serve.SamplingParams)
    assert "LLM" in dir(fp8kit) and not hasattr(fp8kit, "llm")


def test_importing_is_lazy():
    code = "import sys, fp8kit.cli; print({'quantize', 'serve', 'torch', 'numpy'} & set(sys.modules))"
    assert python("-c", code, cwd=ROOT) == "set()\n"


@pytest.mark.slow
def test_beside_a_users_own_quantize_and_serve(tiny, tmp_path):
    (tmp_path / "serve.py").write_text("from fp8kit import LLM, SamplingParams\nMINE = 'mine'")
    (tmp_path / "quantize.py").write_text(f"""
import fp8kit
llm = fp8kit.LLM(fp8kit.quantize({str(tiny())!r}, "out", verify=True, max_length=32), tensor_parallel_size=2)
import serve
(answer,) = llm.generate("Hi", fp8kit.SamplingParams(max_tokens=3, ignore_eos=True))
print(len(answer.outputs[0].token_ids), serve.MINE)
""")
    assert python("quantize.py", cwd=tmp_path) == "3 mine\n"
    assert "compressed-tensors" in python("-m", "fp8kit", "check", "out", cwd=tmp_path)
    assert "| Measured | KL" in (tmp_path / "out/README.md").read_text()
    flags = "--reference", tiny(), "--text", ROOT / "tests/support/held_out.txt", "--windows", 1, "--window-length", 16
    assert "KL 0.0" in python("-m", "fp8kit", "evaluate", "out", *flags, cwd=tmp_path)


@pytest.mark.parametrize("module", ["fp8kit", "quantize", "serve"])
def test_a_checkout_finds_its_venv(tmp_path, module):
    for package in ("fp8_format", module):
        shutil.copytree(ROOT / package, tmp_path / package)
    bare = [sys.executable, "-S", "-m", module, "a b"]  # -S hides the libraries
    assert_one_line_error(subprocess.run(bare, capture_output=True, text=True, cwd=tmp_path), "make setup")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").write_text('#!/bin/sh\nprintf "%s," "$@"')
    (tmp_path / ".venv/bin/python").chmod(0o755)
    assert python(*bare[1:], cwd=tmp_path) == f"-S,-m,{module},a b,"


def test_the_oldest_versions_tested_are_the_lower_bounds():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pins = re.findall(r"^(\w+)==([\d.]+)\.\*$", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE)
    lower = {re.split("[;,]", requirement)[0] for requirement in declared}
    assert len(pins) == 3 and {f"{name}>={version}" for name, version in pins} <= lower
