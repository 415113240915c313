"""The parts of the check, each as the jobs that it has, and the card that they run on."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import triton

from fp8_kernels.backends import create_backend
from fp8_kernels.gpu.target import Target

from .decode import time_decoding
from .gemm import time_gemms
from .isolation import Failure
from .mixers import time_mixers
from .sizes import FULL, Sizes

TESTS = Path(__file__).parents[2] / "tests"
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
TESTED = ("tests", "models", "quality", "tune")  # the parts that are tests; the others are timings
PARTS = (*TESTED, "gemm", "mixers", *FULL.models)

Job = Callable[[], None]


def plan(sizes: Sizes, keywords: str = "") -> dict[str, dict[str, Job]]:
    """Each part's jobs, by name."""
    kinds, tools = partial(run_tests, "test_card_kinds.py"), partial(run_tests, "test_card_tools.py")
    parts: dict[str, dict[str, Job]] = {
        "tests": {"kernels and native models": partial(run_tests, "test_card.py", keywords)},
        "models": {
            "Gemma 3": partial(kinds, "gemma3"),
            "DeepSeek-V3": partial(kinds, "deepseek_v3"),
            "Qwen3.5": partial(kinds, "qwen3_5"),
        },
        "quality": {
            "a verdict": partial(tools, "verdict"),
            "--max-kl from bfloat16": partial(tools, "budget and bfloat16"),
            "--max-kl from float16": partial(tools, "budget and not bfloat16"),
        },
        "tune": {"a tiny Llama": partial(tools, "tuning")},
        "gemm": {name: partial(time_gemms, name, sizes) for name in sizes.gemms},
        "mixers": {"convolve and recur": partial(time_mixers, sizes)},
    }
    for part, model in sizes.models.items():
        parts[part] = {model.name: partial(time_decoding, model, sizes.step_tokens)}
    return parts


def run_tests(file: str, keywords: str) -> None:
    try:
        import hypothesis  # noqa: F401
        import pytest
    except ImportError as error:
        raise Failure(f"{error.name} is missing: pip install pytest hypothesis") from None
    options = ["-v", "--tb=short", "--no-header", "-p", "no:cacheprovider", "-W", "ignore::pytest.PytestWarning"]
    if code := pytest.main([str(TESTS / "test_whole" / file), "-k", keywords, *options]):
        raise Failure(f"no test matches {keywords!r}" if code == pytest.ExitCode.NO_TESTS_COLLECTED else "see above")


def describe_card() -> None:
    try:
        ops = create_backend("triton", torch.device("cuda", torch.cuda.current_device()), torch.bfloat16)
    except ValueError as error:
        raise Failure(str(error)) from None
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (torch, triton, transformers))
    print(f"{torch.cuda.get_device_name()}, {Target.of(ops.device).name}; {versions}. The marks are an H100's.")


def simulated(target: str) -> contextlib.AbstractContextManager[Any]:
    sys.path.append(str(TESTS / "support"))
    from simulated_cuda import simulated_cuda

    return simulated_cuda(divmod(Target(target).capability, 10))


def on_simulated(target: str, job: Job) -> None:
    with simulated(target):
        job()
