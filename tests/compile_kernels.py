"""Compiles, through the real dispatch code and with no GPU, what one target would run. Prints JSON lines."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from fp8_kernels.gpu import tiles
from fp8_kernels.gpu.backend import TritonBackend
from fp8_kernels.gpu.target import Target
from fp8_kernels.operands import FP8, Attention, Norm, Quantizer
from serve.batches import make_batch
from serve.sequence import Chunk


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
        if self.target.capability:
            with tempfile.NamedTemporaryFile() as file:
                file.write(compiled.asm["cubin"])
                file.flush()
                usage = subprocess.check_output(
                    [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
                )
            text, spills = compiled.asm["ptx"], re.search(r"STACK:(\d+)", usage)
        else:
            text = compiled.asm["amdgcn"]
            spills = re.search(r"\.vgpr_spill_count:\s*(\d+)", text)
        instructions = sorted(set(re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma|v_mfma)\S*", text)))
        facts = {
            "instructions": instructions,
            "async": "cp.async" in text,
            "spills": int(spills[1]),
            "shared": compiled.metadata.shared,
        }
        print(
            json.dumps({"case": self.case, "kernel": kernel.__name__, "tile": options.get("BLOCK_M")} | facts),
            flush=True,
        )


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def compile_gemms(ops):
    cases = {"weight-only": (FP8, None, 1), "16-bit": (torch.bfloat16, None, 1), "weight-only experts": (FP8, None, 8)}
    if ops.fp8_arithmetic:
        cases |= {
            "fp8": (FP8, Quantizer(), 1),
            "fp8 blocks": (FP8, Quantizer(128), 1),
            "fp8 experts": (FP8, Quantizer(), 8),
        }
        del cases["weight-only experts"]
    for ops.case, (dtype, quantizer, experts) in cases.items():
        group = quantizer.group if quantizer else 0
        # 4,100 columns: unpadded, such a width gets byte loads and spills.
        weight = ops.pack(
            torch.zeros(experts, 256, 4100).to(dtype),
            torch.ones(experts, 256, 33 if group else 1),
            torch.ones(256),
            group,
        )
        for rows in (min(most, 300) for most, _ in tiles.TABLE):
            routing = ops.route(empty(rows * 4, 8), 2, True) if experts > 1 else None
            ops.scaled_mm(ops.quantize(empty(rows * 4 if routing else rows, 4100), quantizer), weight, routing)


def compile_the_rest(ops):
    ops.case, quantizer = "step", Quantizer() if ops.fp8_arithmetic else None
    ops.embed(torch.zeros(4, dtype=torch.int32), ops.pack(empty(1, 16, 4096), torch.ones(1, 16, 1)))
    ops.add_norm(empty(4, 16384), empty(4, 16384), Norm(torch.ones(16384), None, 1e-5), quantizer)
    ops.add_norm(empty(4, 768), None, Norm(torch.ones(768), torch.ones(768), 1e-5), quantizer and Quantizer(128))
    ops.activate(empty(4, 2 * 53248), "silu", True, quantizer)
    ops.activate(empty(4, 3072), "gelu", False, quantizer and Quantizer(scale=torch.ones(1)))
    ops.combine(empty(32, 2048), ops.route(empty(4, 128), 8, False))
    logits, rows = torch.empty(4, 128256), torch.zeros(4, dtype=torch.int32)
    ops.cutoff(ops.penalise(logits, logits.int(), rows, torch.ones(4, 3)), torch.ones(4, 3))
    norm = Norm(torch.ones(128), None, 1e-6)
    for fp8, spec in (
        (False, Attention(32, 8, 128, 0.1, 0, torch.ones(64, 128))),
        (True, Attention(32, 4, 128, 0.1, 4096, torch.ones(64, 128), norm, norm)),
    ):
        for run in (40, 1):
            batch, _ = make_batch([Chunk([0] * run, 0, [0, 1, 2], 1)], 0, ops.device)
            operands = empty(run, (spec.heads + 2 * spec.kv_heads) * 128), spec, ops.new_cache(3, spec, fp8), batch
            ops.rope_and_cache(*operands)
            ops.attention(*operands)


if __name__ == "__main__":
    compiler = Compiler(torch.device("cpu"), torch.bfloat16, Target(sys.argv[1]))
    triton.runtime.driver.set_active(Driver(compiler.target))
    compile_gemms(compiler)
    compile_the_rest(compiler)
