"""`make gpu-check` itself, on the simulated device."""

import subprocess
import sys

import pytest

from benchmarks import gpu_check
from conftest import ROOT
from fp8_kernels.gpu.backend import TritonBackend
from models import DEVICE

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="there is a real GPU: run `make gpu-check`")


def without_http_packages(*arguments):
    blocked = ["fastapi", "starlette", "uvicorn", "prometheus_client", "datasets"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked})); "
    code += "runpy.run_module('benchmarks.gpu_check', run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_part_passes(target):
    result = without_http_packages("--simulate", target)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"{part}: passed" in result.stdout for part in gpu_check.PARTS)
    assert "SKIPPED" not in result.stdout and "idle share of a step" in result.stdout
    assert ("this card is weight-only" in result.stdout) == (target == "sm_80")


def test_an_empty_selection_fails_and_the_next_part_still_runs():
    result = without_http_packages("--toy", "--only", "tests", "--only", "gemm", "-k", "no_such_test")
    assert result.returncode == 1, result.stdout + result.stderr
    outcomes = ("tests: FAILED: no test matches", "70 x 256 x 64", "gemm: passed", "decode: not asked for")
    assert all(each in result.stdout for each in outcomes), result.stdout


def test_a_wrong_gemm_is_not_timed(monkeypatch, capsys):
    scaled_mm = TritonBackend.scaled_mm
    monkeypatch.setattr(TritonBackend, "scaled_mm", lambda *args: scaled_mm(*args) * 1.05)
    with gpu_check.simulated("sm_90"):
        assert gpu_check.check(["gemm"], gpu_check.TOY) == 1
    assert "gemm: FAILED: scaled_mm is wrong at 1 x" in capsys.readouterr().out


def test_the_idle_share_counts_gaps_in_the_middle_half():
    spans = [(80, 100), (0, 5), (20, 40), (30, 35), (42, 70)]  # one inside another, and gaps of 15, 2 and 10
    assert gpu_check.idle_share(spans) == (2 + 5) / 50
    assert gpu_check.idle_share(spans, least_gap=2) == 5 / 50


def test_a_ratio_is_judged_against_both_marks():
    verdicts = [gpu_check.judged(ratio, gpu_check.DECODING) for ratio in (1.49, 1.5, 1.8)]
    assert verdicts == ["1.49x (MISSES 1.5x)", "1.50x (reaches 1.5x)", "1.80x (reaches the aim, 1.8x)"]
