"""Every row of the tile table compiles to the intended instruction, without spills, within the card's shared memory."""

import json
import re
import subprocess
import sys

import pytest

from conftest import ROOT
from fp8_kernels.gpu.tiles import TABLE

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


@pytest.mark.parametrize(
    "target", [pytest.param(name, marks=[] if name == "sm_90" else [pytest.mark.slow]) for name in TARGETS]
)
def test_kernels_compile_as_intended(target):
    result = subprocess.run([sys.executable, ROOT / "tests/compile_kernels.py", target], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels, (fp8_instruction, shared_kib) = list(map(json.loads, result.stdout.splitlines())), TARGETS[target]
    assert len({kernel["kernel"] for kernel in kernels}) == 12
    gemms = [kernel for kernel in kernels if kernel["kernel"] == "scaled_mm_kernel"]
    assert len(gemms) == len(TABLE) * (5 if fp8_instruction else 3)
    for kernel in kernels:
        assert kernel["spills"] == 0 and kernel["shared"] <= shared_kib * 1024, kernel
        if kernel in gemms or kernel["kernel"] == "attention_kernel":
            wanted = fp8_instruction if kernel["case"].startswith("fp8") else r"bf16|kind::f16"
            assert kernel["instructions"] and all(re.search(wanted, each) for each in kernel["instructions"]), kernel
            assert kernel["async"] or not target.startswith("sm"), kernel
