"""Every row of the tile table compiles to the intended instruction, without spills, within the card's shared memory."""

import json
import re
import subprocess
import sys

import pytest

from conftest import ROOT
from fp8_kernels.gpu.gemm.tiles import TABLE

# The FP8 matrix instruction, and the KiB of shared memory that one program may use.
TARGETS = {
    "sm_90": (r"wgmma.*e4m3\.e4m3", 227),
    "sm_80": (None, 163),
    "sm_86": (None, 99),
    "sm_89": (r"mma\.sync.*e4m3\.e4m3", 99),
    "sm_100": (r"tcgen05\.mma.*f8f6f4", 227),
    "sm_120": (r"mma\.sync.*e4m3\.e4m3", 99),
    "gfx942": (r"v_mfma.*fp8_fp8", 64),
    "gfx950": (r"v_mfma.*f8f6f4", 160),
}


def compiled(target, *parts, script="compile_kernels.py"):
    command = [sys.executable, ROOT / "tests/support" / script, target, *parts]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return list(map(json.loads, result.stdout.splitlines()))


def gemms_of(kernels):
    return [kernel for kernel in kernels if kernel["kernel"] == "scaled_mm_kernel"]


def assert_as_intended(kernels, target):
    fp8_instruction, shared_kib = TARGETS[target]
    assert kernels
    assert [kernel for kernel in kernels if kernel["spills"] or kernel["shared"] > shared_kib * 1024] == []
    for kernel in kernels:
        case = kernel["case"]
        if kernel["kernel"] == "scaled_mm_kernel" and not case.startswith("float32"):
            wanted = fp8_instruction if case.startswith("fp8") else "f16" if "float16" in case else "bf16|kind::f16"
            assert kernel["instructions"] and all(re.search(wanted, each) for each in kernel["instructions"]), kernel
            # Groups of 8 start at no multiple of 16 bytes, which an asynchronous copy needs.
            assert kernel["async"] or not target.startswith("sm") or case.endswith("groups of 8"), kernel


@pytest.fixture(scope="module")
def hopper():
    return compiled("sm_90", "llama", "tight", "step")


@pytest.fixture(scope="module")
def llama(hopper):
    """Llama-3-8B's GEMMs, by scheme, projection and rows."""
    found = {tuple(gemm["case"].split("/")): gemm for gemm in gemms_of(hopper) if "/" in gemm["case"]}
    assert len(found) == 2 * 4 * (len(TABLE) + 1)
    return {(scheme, projection, int(rows)): gemm for (scheme, projection, rows), gemm in found.items()}


def test_sm_90_compiles_as_intended(hopper):
    assert len({kernel["kernel"] for kernel in hopper}) == 7
    assert_as_intended(hopper, "sm_90")


def test_few_rows_fill_the_card(llama):
    assert min(gemm["programs"] for (_, _, rows), gemm in llama.items() if rows <= 64) >= 128


def test_projections_share_their_kernels(llama):
    assert len({gemm["variant"] for gemm in llama.values()}) == 2 * len(TABLE)


def test_many_rows_load_through_tma(llama):
    assert all(gemm["tma"] for (_, _, rows), gemm in llama.items() if rows > 64)


def test_no_scale_is_loaded_between_a_wait_and_its_scaling(hopper):
    loops = [gemm["loop"] for gemm in gemms_of(hopper) if "block" in gemm["case"]]
    assert loops and all("L" in loop for loop in loops)
    assert [loop for loop in loops if re.search("W.*L.*A", loop)] == []


def test_a_block_has_one_scale(llama):
    """For each dot a thread loads the scales of its two rows of x, and one of the weight."""
    loops = [gemm["loop"] for (scheme, _, rows), gemm in llama.items() if scheme == "fp8 blocks" and rows >= 64]
    assert {loop.count("L") / (loop.count("M") // 4) for loop in loops} == {3}


def test_the_largest_tile_promotes_while_a_dot_is_in_flight(llama):
    """A thread holds 64 sums of each of a turn's two dots. ptxas starts a few of the second 64 early."""
    for loop in (gemm["loop"] for (_, _, rows), gemm in llama.items() if rows > 256):
        assert loop.count("A") == 128, loop  # both dots are promoted to float32
        assert loop.count("W") == 1, loop
        assert re.search("WA*M(M*A){48}", loop), loop  # with no wait since the dot began


@pytest.mark.slow
@pytest.mark.parametrize("part", ["common", "rare", "candidates", "rows"])
def test_every_case_compiles_as_intended_for_sm_90(part):
    assert_as_intended(compiled("sm_90", part), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("target", [name for name in TARGETS if name != "sm_90"])
def test_other_targets_compile_as_intended(target):
    kernels = compiled(target, "common", "step")
    assert len({kernel["kernel"] for kernel in kernels}) == 7
    assert len(gemms_of(kernels)) == len(TABLE) * (8 if TARGETS[target][0] else 4)
    assert_as_intended(kernels, target)
