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


def step(ops, spec, cached, tokens, sequences, longest_run, pages=512):
    """`cached` is the cache's type; None is that of the activations."""

    def ints(*shape):
        return torch.zeros(shape, dtype=torch.int32)

    # Views at odd offsets, as an engine's packed upload may give.
    per_token, starts = ints(2 * tokens)[tokens:], ints(2 * sequences + 1)[sequences:]
    batch = Batch(*[per_token] * 3, per_token[None], starts, *[starts[1:]] * 2, ints(1, sequences, pages), longest_run)
    return ops.empty(tokens, sum(spec.qkv_widths)), spec, ops.new_cache(2, spec, cached), batch


def compile_llama(ops):
    spec = Attention(32, 8, 128, 0.1)
    for cached, shape in itertools.product(
        (None, ops.fp8), [(1, 1, 1), (7, 7, 1, 33), (256, 256, 1), (4096, 256, 4096)]
    ):
        ops.case = f"{'fp8' if cached else '16-bit'} cache, {shape[0]} tokens"
        ops.attention(*step(ops, spec, cached, *shape))
    ops.case = "one KV head"
    ops.attention(*step(ops, Attention(4, 1, 128, 0.1), None, 1, 1, 1))


def compile_heads(ops, dtypes, shapes):
    caches = (None, ops.fp8)
    for ops.dtype, (heads, kv_heads, size, window), cached in itertools.product(dtypes, shapes, caches):
        ops.case = f"{ops.dtype} {heads}x{kv_heads}x{size} window {window} cache {cached}"
        norm = Norm(torch.ones(size), None, 1e-6)
        spec = Attention(heads, kv_heads, size, 0.1, window, torch.ones(8, size), norm, norm)
        for interleaved in (False, True):
            ops.rope_and_cache(*step(ops, replace(spec, interleaved=interleaved), cached, 16, 16, 1))
        for longest_run in (1, 16):
            ops.attention(*step(ops, spec, cached, 16, 16, longest_run))


def compile_features(ops, dtypes, names, caches=None):
    """As for a model that rotates its own queries and keys."""
    caches = caches or (None, ops.fp8)
    for ops.dtype, name, cached in itertools.product(dtypes, names, caches):
        ops.case, spec = f"{ops.dtype} {name} cache {cached}", (FEATURES | LATENTS)[name]
        absorbed = ops.empty(16, spec.heads * spec.value_width) if name in LATENTS else None
        ops.rope_and_cache(*step(ops, spec, cached, 16, 16, 1))
        for longest_run in (1, 16):
            ops.attention(*step(ops, spec, cached, 16, 16, longest_run), absorbed)


def compile_cache_types(ops):
    for dtype, cached in itertools.permutations((torch.bfloat16, torch.float16, torch.float32), 2):
        compile_features(ops, [dtype], ["chunked", "cap", "512", "latent of 128 heads"], [cached])


def compile_candidates(ops):
    ops.dtype = torch.bfloat16
    for cached, longest_run in itertools.product((None, ops.fp8), (1, 16)):
        operands = step(ops, Attention(32, 8, 128, 0.1), cached, 16, 16, longest_run)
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
    "chunked": Attention(40, 8, 128, 0.1, 8192, chunked=True),
}
LATENTS = {
    "latent of 16 heads": Attention(16, 1, 64, 0.1, value_dim=512),
    "latent of 128 heads": Attention(128, 1, 64, 0.1, value_dim=512),
    "narrow latent": Attention(40, 1, 32, 0.1, value_dim=256),
}
PARTS = {
    "llama": compile_llama,
    "widest": lambda ops: compile_heads(ops, [torch.bfloat16], USUAL[1:]),
    "usual": lambda ops: compile_heads(ops, [torch.bfloat16, torch.float32], USUAL),
    "odd": lambda ops: compile_heads(ops, [torch.bfloat16, torch.float32], ODD),
    "float16": lambda ops: compile_heads(ops, [torch.float16], USUAL),
    "all features": lambda ops: compile_features(ops, [torch.bfloat16], ["all"]),
    "features": lambda ops: compile_features(ops, [torch.bfloat16, torch.float32], FEATURES),
    "deepseek": lambda ops: compile_features(ops, [torch.bfloat16], ["latent of 128 heads"], [None]),
    "latents": lambda ops: compile_features(ops, [torch.bfloat16, torch.float32], LATENTS),
    "cache types": compile_cache_types,
    "candidates": compile_candidates,
    "sampling": compile_sampling,
}

if __name__ == "__main__":
    main(AttentionCompiler, PARTS)
