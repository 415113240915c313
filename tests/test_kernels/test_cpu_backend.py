"""What the native backend promises beyond right values: the same bits in any batch, and no stray access."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import setup
from conftest import ROOT, run
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.cpu.library import usable_isas
from fp8_kernels.operands import FP8, Activations, Quantizer, Router
from models import TOKENS, assert_tight, runner_for, weights_of
from serve.runtime.sequence import Chunk

RAGGED = {"hidden_size": 160, "intermediate_size": 173}


@pytest.fixture(params=usable_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("FP8KIT_CPU_ISA", request.param)
    return request.param


@pytest.mark.parametrize(
    ("family", "recipe", "options"),
    [
        ("llama", "dynamic", {}),
        ("mistral", "static", {"kv_cache": True}),
        ("mixtral", "block", {}),
        ("qwen3", "weight-only", {}),
    ],
)
def test_logits_are_bit_identical_alone_batched_chunked_and_on_any_thread_count(
    tiny, quantized, isa, family, recipe, options
):
    served, tokens = (
        runner_for(
            quantized(tiny(family, **RAGGED), recipe, **options),
            backend="cpu",
            dtype="auto",
            max_num_seqs=80,
            kv_cache_memory_bytes=4 << 20,
        ),
        TOKENS * 2,
    )
    assert served.ops.library.isa == isa
    blocks = [0, 1, 2, 3, 4]
    alone = served.run([Chunk(tokens, 0, blocks, 80)]).clone()
    for threads, size in (
        (1, 1),
        (3, 2),
        (2, 3),
        (5, 5),
        (1, 4),
        (2, 7),
        (2, 13),
        (3, 37),
    ):  # across every choice of tile
        torch.set_num_threads(threads)
        pieces = [(start, tokens[start : start + size]) for start in range(0, 80, size)]
        assert torch.equal(
            torch.cat([served.run([Chunk(piece, start, blocks, len(piece))]).clone() for start, piece in pieces]), alone
        )
    for batch in (2, 17, 65):
        others = [Chunk([token], 0, [5 + token], 1) for token in range(batch - 1)]
        assert torch.equal(served.run([*others, Chunk(tokens[-1:], 79, blocks, 1)])[-1], alone[-1])
        assert torch.equal(served.run([*others, Chunk(tokens, 0, blocks, 80)])[-80:], alone)


@pytest.mark.parametrize(("rows", "experts"), [(1, 1), (16, 1), (330, 1), (1, 8), (40, 8)])
def test_threads_that_claim_pieces_of_a_wide_gemm_leave_nothing_out(isa, rows, experts):
    ops = CpuBackend()
    weight = ops.pack(torch.randn(experts, 3000, 64).to(FP8), torch.rand(experts, 3000, 1))
    routing = ops.route(torch.randn(rows, experts), Router(2, True)) if experts > 1 else None
    x = ops.quantize(torch.randn(rows, 64), Quantizer())
    torch.set_num_threads(1)
    expected = ops.scaled_mm(x, weight, routing).clone()
    outs = torch.empty(3, *expected.shape)

    def step():
        return [ops.scaled_mm(x, weight, routing, out=out) for out in outs]

    replay = ops.capture(step) if ops.graphs else step  # a replay reuses the counters; the Arm emulator cannot replay
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        outs.fill_(torch.nan)
        assert all(torch.equal(out, expected) for out in replay())


def test_weights_stay_one_byte_and_the_files_are_not_kept_mapped(tiny, quantized):
    out = quantized(tiny(hidden_size=128))
    _qkv, _out, up, *_, head = weights_of(runner_for(out, backend="cpu"))
    assert up.data.nbytes == 256 * 128 and head.data.nbytes == 512 * 128 * 2
    if sys.platform == "linux":
        assert str(out) not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's sanitizer")
def test_ragged_shapes_under_address_sanitizer(tmp_path):
    sources = sorted((ROOT / setup.CORE).glob("*.c"))
    for name in usable_isas():
        flags = [*setup.FLAGS, "-O1", *setup.ISAS[name], "-fsanitize=address", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, *sources, "-lm", "-o", tmp_path / f"_core_{name}.so"], check=True)
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    env = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SANITIZED_CORE": str(tmp_path),
    }
    env["PYTHONPATH"] = os.pathsep.join(str(ROOT / each) for each in ("tests/support", "kernels"))
    native = " or ".join(usable_isas())
    names = ("ops", "scaled_mm", "elementwise", "recurrent", "screen", "sampling_ops")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    result = run("pytest", "-q", "-s", "-p", "sanitized", *files, "-k", native, env=env)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-2000:] + result.stderr[-2000:]

    planted = "import sanitized, torch; from fp8_kernels.cpu.backend import *; "
    planted += "CpuBackend()._row_op('quantize', 2, 64, Quantizer(), x=torch.zeros(1, 64))"
    assert (
        "heap-buffer-overflow"
        in subprocess.run([sys.executable, "-c", planted], env=env, capture_output=True, text=True).stderr
    )


@pytest.mark.slow
def test_the_arm_build_uses_neon_and_gives_the_right_values_under_qemu(tmp_path):
    compiler, emulator, program = "aarch64-linux-gnu-gcc", "qemu-aarch64", tmp_path / "core"
    if not (shutil.which(compiler) and shutil.which(emulator)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "it needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
        )
    sources = [*(ROOT / setup.CORE).glob("*.c"), ROOT / "tests/support/emulated_core.c"]
    flags = [*setup.FLAGS, "-fopenmp", "-rdynamic", f"-I{ROOT / setup.CORE}"]
    subprocess.run([compiler, *flags, *sources, "-lm", "-o", program], check=True)
    code = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
    assert re.search(r"fcvtl2\tv\d+\.4s", code) and len(re.findall(r"fmla\tv\d+\.4s", code)) > 1000

    env = os.environ | {"EMULATED_CORE": f"{emulator} -L /usr/aarch64-linux-gnu {program}"}
    env["PYTHONPATH"] = os.pathsep.join(str(ROOT / each) for each in ("tests/support", "kernels"))
    names = ("ops", "scaled_mm", "attention_features", "cpu_backend", "elementwise", "recurrent")
    names += ("screen", "sampling_ops")
    files = [Path(__file__).with_name(f"test_{name}.py") for name in names]
    chosen = "portable and not (bit_identical and not llama) and not beyond_32_bits"
    result = run("pytest", "-q", "-p", "emulated", *files, "-k", chosen, env=env)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-2000:] + result.stderr[-2000:]
    assert run(
        "pytest", "-qx", "-p", "emulated", files[0], "-k", chosen, env=env | {"EMULATED_CORE": "true"}
    ).returncode


@pytest.mark.parametrize(("rows", "group"), [(1, 0), (13, 0), (50, 32)])
def test_narrow_rows_are_rounded_to_the_nearest_bfloat16_where_the_processor_multiplies_that(isa, rows, group):
    narrow, exact = CpuBackend(narrow=True), CpuBackend()
    codes, scale = torch.randn(1, 70, 77).to(FP8), torch.rand(1, 70, 3 if group else 1)
    weight, x = narrow.pack(codes, scale, group=group), torch.randn(rows, 77)
    rounded = x.bfloat16().float() if isa in ("avx512", "amx") else x
    assert_tight(narrow.scaled_mm(Activations(x), weight), exact.scaled_mm(Activations(rounded), weight))
    head = narrow.pack(codes.bfloat16(), scale, group=group)
    assert torch.equal(narrow.scaled_mm(Activations(x), head), exact.scaled_mm(Activations(x), head))
