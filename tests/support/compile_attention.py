"""Compiles attention, RoPE and sampling for one target with no GPU, as compile_kernels.py does. Prints JSON lines."""

import itertools
import json
import math
import re
from dataclasses import replace

import torch

from compile_kernels import Compiler, facts_of, main
from fp8_kernels.gpu.attention import tiles as attention_tiles
from fp8_kernels.operands import Attention, Batch, Norm


class AttentionCompiler(Compiler):
    def launch(self, kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options, enable_fp_fusion=True)
        # A pipelined load lands in a ring of [buffers, tokens, head size] in shared memory.
        rings = re.findall(r"local_alloc : \(\) -> !ttg\.memdesc<(\d+)x\d+x\d+x", compiled.asm["ttgir"])
        launch = {"case": self.case, "kernel": kernel.__name__, "programs": math.prod(grid)}
        print(json.dumps(launch | {"buffers": list(map(int, rings))} | facts_of(compiled)), flush=True)


def step(ops, spec, fp8, tokens, sequences, longest_run, pages=512):
    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    # Views at odd offsets, as an engine's packed upload may give.
    per_token, starts = ints(2 * tokens)[tokens:], ints(2 * sequences + 1)[sequences:]
    batch = Batch(*[per_token] * 4, starts, starts[1:], ints(sequences, pages), longest_run)
    return ops.empty(tokens, sum(spec.qkv_widths)), spec, ops.new_cache(1, spec, fp8), batch


def compile_llama(ops):
    spec = Attention(32, 8, 128, 0.1)
    for fp8, shape in itertools.product((False, True), [(1, 1, 1), (7, 7, 1, 33), (256, 256, 1), (4096, 256, 4096)]):
        ops.case = f"{'fp8' if fp8 else '16-bit'} cache, {shape[0]} tokens"
        ops.attention(*step(ops, spec, fp8, *shape))
    ops.case = "one KV head"
    ops.attention(*step(ops, Attention(4, 1, 128, 0.1), False, 1, 1, 1))


def compile_heads(ops, dtypes, shapes):
    for ops.dtype, (heads, kv_heads, size, window), fp8 in itertools.product(dtypes, shapes, (False, True)):
        ops.case = f"{ops.dtype} {heads}x{kv_heads}x{size} window {window} fp8 {fp8}"
        norm = Norm(torch.ones(size), None, 1e-6)
        spec = Attention(heads, kv_heads, size, 0.1, window, torch.ones(8, size), norm, norm)
        for interleaved in (False, True):
            ops.rope_and_cache(*step(ops, replace(spec, interleaved=interleaved), fp8, 16, 16, 1))
        for longest_run in (1, 16):
            ops.attention(*step(ops, spec, fp8, 16, 16, longest_run))


def compile_features(ops, dtypes, names):
    """As for a model that rotates its own queries and keys."""
    for ops.dtype, name, fp8 in itertools.product(dtypes, names, (False, True)):
        ops.case = f"{ops.dtype} {name} fp8 {fp8}"
        ops.rope_and_cache(*step(ops, FEATURES[name], fp8, 16, 16, 1))
        for longest_run in (1, 16):
            ops.attention(*step(ops, FEATURES[name], fp8, 16, 16, longest_run))


def compile_candidates(ops):
    ops.dtype = torch.bfloat16
    for fp8, longest_run in itertools.product((False, True), (1, 16)):
        operands = step(ops, Attention(32, 8, 128, 0.1), fp8, 16, 16, longest_run)
        problem = attention_tiles.problem(*operands)
        for tile in attention_tiles.candidates(problem, ops.target):
            ops.case, ops.tuned = f"{problem.key} {tile}", {problem.key: tile}
            ops.attention(*operands)
    ops.tuned = {}


def compile_sampling(ops):
    ops.case, logits = "sampling", torch.empty(4, 128256)
    penalised = ops.penalise(logits, logits.int(), torch.zeros(4, dtype=torch.int32), torch.ones(4, 3))
    ops.cutoff(penalised, torch.ones(4, 3))


USUAL = [(28, 4, 128, 4096), (16, 8, 256, 4096)]  # heads, KV heads, head size, window
ODD = [(71, 1, 64, 0), (32, 32, 80, 0), (32, 32, 96, 2047), (32, 32, 100, 0), (48, 1, 128, 0), (8, 1, 256, 0)]
FEATURES = {
    "cap": Attention(16, 8, 256, 0.1, 4096, softcap=50.0),
    "cap at 128": Attention(32, 16, 128, 0.1, 4096, softcap=50.0),
    "sinks": Attention(64, 8, 64, 0.1, 128, sinks=torch.ones(64)),
    "narrow values": Attention(16, 16, 192, 0.1, value_dim=128),
    "wide values": Attention(8, 2, 80, 0.1, value_dim=256),
    "512": Attention(32, 4, 512, 0.1),
    "all": Attention(4, 2, 24, 0.1, 8, softcap=50.0, sinks=torch.ones(4), value_dim=16),
}
PARTS = {
    "llama": compile_llama,
    "widest": lambda ops: compile_heads(ops, [torch.bfloat16], USUAL[1:]),
    "usual": lambda ops: compile_heads(ops, [torch.bfloat16, torch.float32], USUAL),
    "odd": lambda ops: compile_heads(ops, [torch.bfloat16, torch.float32], ODD),
    "float16": lambda ops: compile_heads(ops, [torch.float16], USUAL),
    "all features": lambda ops: compile_features(ops, [torch.bfloat16], ["all"]),
    "features": lambda ops: compile_features(ops, [torch.bfloat16, torch.float32], FEATURES),
    "candidates": compile_candidates,
    "sampling": compile_sampling,
}

if __name__ == "__main__":
    main(AttentionCompiler, PARTS)
