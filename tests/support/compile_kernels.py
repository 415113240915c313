"""Compiles, through the real dispatch code and with no GPU, what one target would run. Prints JSON lines."""

import json
import math
import re
import subprocess
import sys
import tempfile
from functools import cache
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.gemm import tiles
from fp8_kernels.gpu.target import Target
from fp8_kernels.operands import FP8, Norm, Quantizer, Router, ceil_div


class Driver:
    def __init__(self, target):
        self.target = (
            GPUTarget("cuda", target.capability, 32) if target.capability else GPUTarget("hip", target.name, 64)
        )

    def get_current_target(self):
        return self.target

    get_current_device = get_current_target

    def get_current_stream(self, _device):
        return 0


class Compiler(TritonBackend):
    case = ""

    def launch(self, kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options, enable_fp_fusion=True)
        launch = {"case": self.case, "kernel": kernel.__name__, "tile": options.get("BLOCK_M")}
        print(json.dumps(launch | {"programs": math.prod(grid)} | facts_of(compiled)), flush=True)


@cache
def facts_of(compiled):
    if "cubin" in compiled.asm:
        text, spills = compiled.asm["ptx"], re.search(r"STACK:(\d+)", cuobjdump(compiled, "-res-usage"))
    else:
        text = compiled.asm["amdgcn"]
        spills = re.search(r"\.vgpr_spill_count:\s*(\d+)", text)
    facts = {
        "variant": compiled.hash,
        "instructions": sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma)\S*", text))),
        "async": "cp.async" in text,
        "tma": "cp.async.bulk.tensor" in text,
        "spills": int(spills[1]),
        "shared": compiled.metadata.shared,
    }
    if compiled.name == "scaled_mm_kernel" and "wgmma" in text:
        facts["loop"] = main_loop(cuobjdump(compiled, "-sass"))
    return facts


def cuobjdump(compiled, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def main_loop(sass):
    """The loop around the dots, a letter an instruction: Multiply, Wait for all dots, Add in float32, Load.

    It is read from the machine code, because ptxas reorders instructions and adds waits of its own.
    """
    code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]*);", sass)]
    dot = next(address for address, text in code if "GMMA" in text)
    jumps = [(address, re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) for address, text in code if address > dot]
    start, end = next((int(jump[1], 16), address) for address, jump in jumps if jump and int(jump[1], 16) <= dot)
    kinds = {"M": r"GMMA", "W": r"WARPGROUP\.DEPBAR.*0x0", "A": r"\b(FADD|FFMA)\b", "L": r"\bLDG\b"}
    loop = [text for address, text in code if start <= address <= end]
    return "".join(letter for text in loop for letter, pattern in kinds.items() if re.search(pattern, text))


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


class Gemm(NamedTuple):
    quantizer: Quantizer | None = None
    group: int = 0  # columns per weight scale
    aligned: bool = True  # False where a fused member or a rank's slice starts inside a block
    experts: int = 1
    dtype: torch.dtype = torch.bfloat16
    fp8_weight: bool = True

    def weight(self, ops, rows=256, columns=4100, bias=True):
        """4,100 columns: unpadded, such a width gets byte loads and spills."""
        data = torch.zeros(self.experts, rows, columns, dtype=FP8 if self.fp8_weight else self.dtype)
        scale = (torch.ones if self.aligned else torch.rand)(
            self.experts, rows, ceil_div(columns, self.group or columns)
        )
        return ops.pack(data, scale, torch.ones(rows) if bias and self.experts == 1 else None, self.group)

    def operands(self, ops, weight, rows):
        ops.dtype = self.dtype
        routing = (
            ops.route(empty(rows * self.experts // 2, self.experts), Router(2, True)) if self.experts > 1 else None
        )
        x = torch.empty(len(routing.weights) if routing else rows, weight.columns, dtype=self.dtype)
        return ops.quantize(x, self.quantizer), weight, routing


LLAMA_3_8B = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
ROWS = [min(most, 300) for most, _ in tiles.TABLE]
COMMON = {
    "fp8": Gemm(Quantizer()),
    "fp8 blocks": Gemm(Quantizer(128), 128),
    "fp8 experts": Gemm(Quantizer(), experts=8),
    "fp8 block experts": Gemm(Quantizer(128), 128, experts=8),
    "weight-only": Gemm(),
    "weight-only blocks": Gemm(group=128),
    "16-bit": Gemm(fp8_weight=False),
    "float32": Gemm(dtype=torch.float32),
}
RARE = {
    "weight-only experts": Gemm(experts=8),
    "weight-only block experts": Gemm(group=128, experts=128),
    "weight-only unaligned blocks": Gemm(group=128, aligned=False),
    "weight-only unaligned block experts": Gemm(group=128, aligned=False, experts=8),
    "weight-only groups of 16": Gemm(group=16, aligned=False),
    "float16 weight-only blocks": Gemm(group=128, dtype=torch.float16),
    "float16": Gemm(dtype=torch.float16, fp8_weight=False),
    "float32 block experts": Gemm(group=128, aligned=False, experts=8, dtype=torch.float32),
    "float32 weights": Gemm(dtype=torch.float32, fp8_weight=False),
    "fp8 static, to float16": Gemm(Quantizer(scale=torch.ones(1)), dtype=torch.float16),
    "fp8 blocks, to float32": Gemm(Quantizer(128), 128, dtype=torch.float32),
    "fp8 static blocks": Gemm(Quantizer(scale=torch.ones(1)), 128),
    "fp8 groups, channel weights": Gemm(Quantizer(128)),
    "fp8 unaligned blocks": Gemm(Quantizer(128), 128, aligned=False),
    "fp8 unaligned block experts": Gemm(Quantizer(128), 128, aligned=False, experts=8),
    "fp8 groups of 64": Gemm(Quantizer(64), 64),
    "fp8 groups of 32, experts": Gemm(Quantizer(32), 32, experts=8),
    "fp8 groups of 16": Gemm(Quantizer(16), 16, aligned=False),
    "fp8 groups of 8": Gemm(Quantizer(8), 8),
}


def compile_gemms(ops, cases, row_counts=ROWS):
    for ops.case, gemm in cases.items():
        if ops.fp8_arithmetic or not gemm.quantizer:
            weight = gemm.weight(ops)
            for rows in row_counts:
                ops.scaled_mm(*gemm.operands(ops, weight, rows))


def compile_llama(ops):
    for name in ("fp8", "fp8 blocks"):
        for projection, shape in LLAMA_3_8B.items():
            weight = COMMON[name].weight(ops, *shape, bias=False)
            for rows in (1, *ROWS):
                ops.case = f"{name}/{projection}/{rows}"
                ops.scaled_mm(*COMMON[name].operands(ops, weight, rows))


def compile_candidates(ops):
    for ops.case in ("fp8", "fp8 blocks"):
        weight = COMMON[ops.case].weight(ops)
        for rows in (ROWS[0], *ROWS[-2:]):
            operands = COMMON[ops.case].operands(ops, weight, rows)
            for tile in tiles.candidates(*operands, ops.target):
                ops.tuned[tiles.problem(*operands)[0]] = tile
                ops.scaled_mm(*operands)


def compile_rows(ops):
    """The widest and narrowest rows, in every type and with every kind of scale."""
    ops.case = "rows"
    for ops.dtype in (torch.bfloat16, torch.float16, torch.float32):
        for quantizer in (None, Quantizer(), Quantizer(128), Quantizer(16), Quantizer(scale=torch.ones(1))):
            for width in (580, 16384):
                x, ones = ops.empty(4, width), torch.ones(width)
                ops.add_norm(x, x, Norm(ones, None, 1e-5), quantizer)
                ops.activate(ops.empty(4, 2 * width), "gelu_tanh", True, quantizer)


def compile_the_rest(ops):
    ops.dtype = torch.bfloat16
    ops.case, quantizer = "step", Quantizer() if ops.fp8_arithmetic else None
    ops.embed(torch.zeros(4, dtype=torch.int32), ops.pack(empty(1, 16, 4096), torch.ones(1, 16, 1)))
    ops.add_norm(empty(4, 16384), empty(4, 16384), Norm(torch.ones(16384), None, 1e-5), quantizer)
    ops.add_norm(empty(4, 768), None, Norm(torch.ones(768), torch.ones(768), 1e-5), quantizer and Quantizer(128))
    ops.activate(empty(4, 2 * 53248), "silu", True, quantizer)
    ops.activate(empty(4, 3072), "gelu", False, quantizer and Quantizer(scale=torch.ones(1)))
    ops.combine(empty(32, 2048), ops.route(empty(4, 128), Router(8, False)))
    ops.route(torch.empty(4, 256), Router(8, True, "sigmoid", 2.5, torch.zeros(256), groups=8, top_groups=4))


PARTS = {
    "llama": compile_llama,
    # Of the common cases, those that come closest to spilling.
    "tight": lambda ops: compile_gemms(
        ops, {name: COMMON[name] for name in ("fp8 block experts", "weight-only blocks", "float32")}
    ),
    "common": lambda ops: compile_gemms(ops, COMMON),
    "rare": lambda ops: compile_gemms(ops, RARE, ROWS[1:]),
    "candidates": compile_candidates,
    "rows": compile_rows,
    "step": compile_the_rest,
}


def main(compiler_class, parts):
    """The command's arguments are a target and the names of parts."""
    compiler = compiler_class(torch.device("cpu"), torch.bfloat16, Target(sys.argv[1]))
    compiler.tuned = {}
    triton.runtime.driver.set_active(Driver(compiler.target))
    for part in sys.argv[2:]:
        parts[part](compiler)


if __name__ == "__main__":
    main(Compiler, PARTS)
