import gc
import importlib.util
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from warm import can_fork, run_forked

pytest.register_assert_rewrite("models", "census_proof", "census_serving", "census_sight")

ROOT = Path(__file__).resolve().parents[1]
LONGEST = ("test_real_models", "test_compilation", "test_attention_compilation", "test_gpu_check", "test_card")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Tests start processes beside this one. Threads that spin while they wait would starve them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Only the tests of the default verdict, which unset this, pay for it.
os.environ["FP8KIT_VERDICT_SECONDS"] = "0"
# A full collection walks the million objects of torch and transformers, and their imports alone set off a dozen.
gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True, scope="module")
def _frozen_heap():
    """What is alive between files stays alive. A server thaws the heap when it stops, so this is done for each."""
    gc.collect()
    gc.freeze()


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the fewest tests last
    if importlib.util.find_spec("triton") and not torch.cuda.is_available():
        import quick_interpreter
        from fp8_kernels.gpu import interpreter

        interpreter.launch = quick_interpreter.launch


def pytest_collection_modifyitems(items):
    """A worker takes a file at a time, so a long one that started last would leave the other idle."""
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports its frozen objects as leaks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _keep_threads():
    """Loading a model may lower torch's thread count for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) is a saved model. They are shared, so tests must not change them."""
    from models import save_tiny

    made = {}

    def make(family="llama", **overrides):
        key = repr((family, sorted(overrides.items())))
        if key not in made:
            made[key] = save_tiny(tmp_path_factory.mktemp(family), family, **overrides)
        return made[key]

    return make


@pytest.fixture(scope="session")
def census(tmp_path_factory):
    """census(model_type, **config) is a saved model of any type, shared in the same way."""
    from census import save_census_model

    return cache(lambda kind, **overrides: save_census_model(tmp_path_factory.mktemp(kind), kind, **overrides))


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """quantized(source, recipe, **options) is a checkpoint, shared in the same way."""
    from models import SMALL
    from quantize import quantize

    made = {}

    def make(source, config="dynamic", **options):
        key = repr((source, config, sorted(options.items())))
        if key not in made:
            data_free = config in ("dynamic", "block", "weight-only") and not options.get("kv_cache")
            small = {} if data_free or not isinstance(source, Path) else SMALL
            chosen = ({} if data_free else {"verify": False}) | small | options
            if config == "block" and "keep_activations" not in options:  # tiny models would get per-channel scales
                chosen.setdefault("format", "fp8")
            made[key] = quantize(source, tmp_path_factory.mktemp("fp8") / "out", config, **chosen)
        return made[key]

    return make


def download(model):
    """Its folder in the cache, as a string. Skips offline, but never in CI."""
    from fp8_format import Fp8KitError
    from fp8_format.files.source import open_source
    from models import REVISIONS

    try:
        source = open_source(model, REVISIONS.get(model))
        assert source.entries
    except Fp8KitError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{model} cannot be downloaded: {error}")
    return str(source.folder)


def command(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def run(module, *arguments, **options):
    """With any option of `subprocess.run`, or beside a GPU, which does not survive a fork, Python starts afresh."""
    if not options and can_fork() and not torch.cuda.is_available():
        return run_forked(module, [*map(str, arguments)], ROOT, timeout=900)
    return subprocess.run(command(module, *arguments), capture_output=True, text=True, cwd=ROOT, timeout=900, **options)


def assert_one_line_error(result, *words):
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Quantizing")]
    assert result.returncode != 0
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("error: ")
    assert all(word in lines[0] for word in words), lines[0]
