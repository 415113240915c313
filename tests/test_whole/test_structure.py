"""Who may import whom, and how much a folder may hold. Each rule is also shown a planted fault."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name
from itertools import pairwise

import pytest

from conftest import ROOT

ALLOWED = {
    "fp8kit": {"quantize", "serve", "fp8_format"},
    "quantize": {"fp8_format"},
    "serve": {"fp8_format", "fp8_kernels"},
    "fp8_format": set(),
    "fp8_kernels": set(),
}
MEASURES = {"quantize.quality.verdict", "quantize.quality.evaluate"}  # the modules that may also import serve
# Within a package, a folder or a module imports only from those that follow it here.
ORDER = {
    "quantize": [
        *("__main__", "__init__", "check", "convert", "cli", "api"),
        *("pipeline", "layers", "progress", "budget", "report", "job"),
        *("quality", "compat", "output", "calibration", "algorithms", "streaming", "inputs", "ignore", "recipe"),
    ],
    "serve": ["api", "chat", "engine", "runtime", "model"],
}
# `load` finds our packages behind a user's files, and the launcher is handed a module that its caller has imported.
MAY_COMPUTE_NAMES = {"fp8_format.process.packages", "serve.parallel.launch"}
MOST_MODULES = 13  # in a folder, not counting __init__.py and __main__.py
# Calls that import the module which their first argument names.
IMPORTERS = {"import_module", "__import__", "run_module", "run_path", "spec_from_file_location"}
SPAWNERS = {"run", "Popen", "call", "check_call", "check_output", "system", "popen"}


@pytest.fixture(scope="module")
def sources():
    """Each module's text, by a dotted name that keeps `__init__`."""
    return {
        ".".join(path.relative_to(folder).with_suffix("").parts): path.read_text()
        for folder in (ROOT, ROOT / "kernels")
        for package in ALLOWED
        for path in (folder / package).rglob("*.py")
    }


def literal(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def called(node):
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def imported(module, text):
    """Whatever is imported, in a function or under TYPE_CHECKING too. None stands for a name that is computed."""
    package = module.rpartition(".")[0]
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif called(node) in IMPORTERS and (arguments := [*node.args, *(given.value for given in node.keywords)]):
            name = literal(arguments[0])
            yield name and resolve_name(name, package)


def started(text):
    """Whatever is run with `-m`, from a list of arguments or a shell line. None as above."""
    for node in ast.walk(ast.parse(text)):
        words = getattr(node, "elts", node.args if isinstance(node, ast.Call) else [])
        yield from (literal(after) for word, after in pairwise(words) if literal(word) == "-m")
        if called(node) in SPAWNERS:
            yield from re.findall(r" -m ([\w.]+)", ast.unparse(node))


def wrong_way(sources):
    faults = set()
    for module, text in sources.items():
        package = module.partition(".")[0]
        for name in (*imported(module, text), *started(text)):
            if name is None and module not in MAY_COMPUTE_NAMES:
                faults.add(f"{module} -> a computed name")
            elif module in MEASURES and name.startswith("serve."):
                continue
            elif name and name.partition(".")[0] in ALLOWED.keys() - ALLOWED[package] - {package}:
                faults.add(f"{module} -> {name.partition('.')[0]}")
    return faults


def cycle(sources):
    """The modules of one cycle, if there is any."""

    def holder(name):
        while name and name not in sources and f"{name}.__init__" not in sources:
            name = name.rpartition(".")[0]
        return name if name in sources else f"{name}.__init__"

    graph = {}
    for module, text in sources.items():
        spawned = started(text) if "sys.executable" in text else ()  # otherwise the line is only shown to the user
        graph[module] = {holder(name) for name in (*imported(module, text), *spawned) if name} - {module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def upward(sources, package):
    """Imports against the package's order. serve's `llm` and `LLM` stand above its folders."""
    places = {part: place for place, part in enumerate(ORDER[package])} | {"llm": -1, "LLM": -1}
    faults = set()
    for module, text in sources.items():
        for name in filter(None, imported(module, text)):
            if module.startswith(f"{package}.") and name.startswith(f"{package}."):
                own, other = module.split(".")[1], name.split(".")[1]
                if own in places and other in places and places[other] < places[own]:
                    faults.add(f"{module} -> {name}")
    return faults


def crowded(sources):
    counts = Counter(module.rpartition(".")[0] for module in sources if not module.endswith("__"))
    return {folder: count for folder, count in counts.items() if count > MOST_MODULES}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True)


def test_imports_point_one_way(sources):
    assert {module.partition(".")[0] for module in sources} == ALLOWED.keys()
    assert wrong_way(sources) == set()


@pytest.mark.parametrize(
    ("package", "text", "target"),
    [
        ("fp8_format", "import serve.cli", "serve"),
        ("fp8_kernels", "def late():\n from fp8_format.errors import some", "fp8_format"),
        ("quantize", "if TYPE_CHECKING:\n from fp8_kernels import PackedWeight", "fp8_kernels"),
        ("serve", "from fp8kit import LLM", "fp8kit"),
        ("fp8kit", "import fp8_kernels", "fp8_kernels"),
        ("serve", "importlib.import_module('quantize.cli')", "quantize"),
        ("serve", "__import__(name='quantize')", "quantize"),
        ("fp8_format", "runpy.run_module('quantize')", "quantize"),
        ("fp8_format", "import_module(f'{package}.cli')", "a computed name"),
        ("fp8_format", "os.execv(python, [python, '-m', package])", "a computed name"),
        ("quantize", "command = [sys.executable, '-m', 'serve']", "serve"),
        ("quantize", "os.system(f'{python} -m serve.cli')", "serve"),
    ],
)
def test_a_planted_import_is_found(package, text, target):
    assert wrong_way({f"{package}.planted": text}) == {f"{package}.planted -> {target}"}


@pytest.mark.parametrize("package", ORDER)
def test_folders_depend_one_way(sources, package):
    parts = {module.split(".")[1] for module in sources if module.startswith(f"{package}.")}
    assert parts >= set(ORDER[package])
    if package == "quantize":
        assert parts == set(ORDER[package])
    assert upward(sources, package) == set()


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("serve.engine.planted", "from .. import chat"),
        ("serve.engine.planted", "from .. import LLM"),
        ("serve.engine.planted", "if TYPE_CHECKING:\n from ..chat.events import Text"),
        ("serve.chat.planted", "import serve.api.errors"),
        ("serve.model.tracing.planted", "def late():\n from ...runtime import runner"),
        ("quantize.algorithms.planted", "from ..calibration.calibrator import Observed"),
        ("quantize.quality.planted", "from ..job import Job"),
    ],
)
def test_a_planted_import_of_a_higher_folder_is_found(module, text):
    assert len(upward({module: text}, module.partition(".")[0])) == 1


def test_there_are_no_cycles(sources):
    assert cycle(sources) == []


@pytest.mark.parametrize(
    "text",
    [
        "import serve.llm",
        "from . import llm",
        "from . import LLM",
        "def late():\n from .llm import LLM",
        "if TYPE_CHECKING:\n from .llm import LLM",
        "import_module('.llm', __package__)",
        "Popen([sys.executable, '-m', 'serve.llm'])",
    ],
)
def test_a_planted_cycle_is_found(text):
    serve = {"serve.__init__": "from .llm import LLM", "serve.llm": "from .params import Params", "serve.params": ""}
    assert cycle(serve) == []
    assert {"serve.llm", "serve.params"} <= set(cycle(serve | {"serve.params": text}))


def test_a_folder_holds_about_a_dozen_modules(sources):
    assert crowded(sources) == {}


def test_a_planted_crowd_is_found():
    assert crowded({f"serve.crowd.module{index}": "" for index in range(14)}) == {"serve.crowd": 14}


def test_kernels_is_not_a_package():
    """It would shadow the package of that name that transformers imports."""
    assert not (ROOT / "kernels/__init__.py").exists()


def test_the_scheduler_and_the_header_checks_need_no_torch():
    code = "import sys, serve.engine.scheduler, quantize.job; print({'torch', 'transformers'} & set(sys.modules))"
    assert python(code).stdout.strip() == "set()"


@pytest.mark.slow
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
