"""Time GEMM and attention tiles at a model's shapes on this GPU, and keep the best for the server to use."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fp8_format.checkpoint.validation import open_checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.process.command import Parser
from fp8_kernels.operands import PAGE, Attention, Batch, KVCache, Router, ceil_div

from ..flags import add_flag, read_settings
from ..model.calls import Calls
from ..model.layers import Linear
from ..model.model import ModelPlan
from ..model.split import Split
from ..runtime.batches import make_batch
from ..runtime.loading import asked_length, cache_dtype, choose_backend, is_weight_only
from ..runtime.sequence import Chunk
from ..settings import Settings

if TYPE_CHECKING:  # these need Triton
    from fp8_kernels.gpu.backend import TritonBackend
    from fp8_kernels.gpu.tuning import Outcome, Timer

# The steps that attention is timed on, as (sequences, new tokens, context) for each group of runs.
_STEPS = {
    "decode": ([(1, 1, 8192)], [(12, 1, 4096)], [(96, 1, 1024)]),
    "mixed": ([(1, 2048, 2048)], [(24, 1, 2048), (1, 256, 4096)]),
}


def tune_model(settings: Settings, timer: "Timer", most_rows: int = 2048) -> None:
    """No GEMM or run is timed with more than `most_rows` rows, nor any context with more than four times as many."""
    from fp8_kernels.gpu import tuning
    from fp8_kernels.gpu.backend import TritonBackend

    checkpoint = open_checkpoint(settings.model, settings.revision)
    ops = choose_backend(checkpoint, settings)
    assert isinstance(ops, TritonBackend)
    split = Split(0, settings.tensor_parallel_size)  # the first rank's shapes, with no others beside it
    with torch.no_grad(), ops.as_reference():
        plan = ModelPlan(
            checkpoint, Calls(ops, split), asked_length(checkpoint, settings), is_weight_only(settings, ops), swaps=True
        )
    for name, outcome in _tune_gemms(ops, _in_turn(plan.linears, split), checkpoint.inventory.top_k, timer, most_rows):
        _report(name, outcome)
    dtype = cache_dtype(checkpoint, settings, ops, len(plan.packed.caches.attentions) if plan.packed else 0)
    distinct = {
        (spec.qkv_widths, spec.window, bool(spec.softcap), latent): (replace(spec, group=0), latent)
        for spec, latent in (plan.packed.attentions if plan.packed else ())
    }
    for spec, latent in distinct.values():
        for kind, shapes in _STEPS.items():
            steps = [_random_step(ops, spec, dtype, runs, most_rows) for runs in shapes]
            name = f"{kind} latent attention" if latent else f"{kind} attention"
            if spec.window:
                name += f", window {spec.window}"
            _report(name, tuning.tune_attention(ops, spec, steps, timer, latent))
    print(f"Saved in {tuning.save(ops)}")


def _in_turn(linears: list[Linear], split: Split) -> Iterator[Linear]:
    """One is loaded at a time, since layers of one shape may still be quantized differently.

    A `derived` matrix is read off its layer's expansion. That is unloaded by then, and gives stand-in values of the
    right shape, which is all that a timing needs.
    """
    for linear in linears:
        linear.load(split)
        yield linear
        linear.weight = None


def graph_timer(run: Callable[[], object]) -> float:
    """Milliseconds on the card, replayed as a CUDA graph: a launch from Python takes longer than a small kernel."""
    from triton.testing import do_bench_cudagraph

    return float(do_bench_cudagraph(run, rep=10, return_mode="median"))


def _tune_gemms(
    ops: "TritonBackend", linears: Iterator[Linear], top_k: int, timer: "Timer", most_rows: int
) -> Iterator[tuple[str, "Outcome"]]:
    from fp8_kernels.gpu import tuning
    from fp8_kernels.gpu.gemm import tiles

    done = set()
    for linear in linears:
        weight = linear.weight
        assert weight is not None
        for rows in (min(most, most_rows) for most, _ in tiles.TABLE):
            tokens, routing = rows, None
            if linear.derived and weight.experts > 1:  # a row for each head of each token
                heads = torch.arange(weight.experts, dtype=torch.int32, device=ops.device).repeat(rows, 1)
                tokens, routing = heads.numel(), ops.sort_pairs(heads, heads.float(), weight.experts)
            elif weight.experts > 1:
                tokens = max(rows * weight.experts // top_k, 1)
                routing = ops.route(torch.randn(tokens, weight.experts, device=ops.device), Router(top_k, True))
            x = ops.quantize(torch.randn(tokens, weight.columns, device=ops.device, dtype=ops.dtype), linear.quantizer)
            key, _ = tiles.problem(x, weight, routing)
            if key not in done:
                done.add(key)
                yield f"{rows} x {weight.rows} x {weight.columns}", tuning.tune_gemm(ops, x, weight, routing, timer)


def _random_step(
    ops: "TritonBackend", spec: Attention, dtype: torch.dtype, runs: list[tuple[int, int, int]], most_rows: int
) -> tuple[Tensor, KVCache, Batch]:
    sizes = [
        (min(tokens, most_rows), min(context, 4 * most_rows))
        for sequences, tokens, context in runs
        for _ in range(min(sequences, most_rows))
    ]
    pages = [ceil_div(context, PAGE) for _, context in sizes]
    chunks = [
        Chunk([0] * tokens, context - tokens, blocks.tolist(), 0)
        for (tokens, context), blocks in zip(sizes, torch.randperm(sum(pages)).split(pages), strict=True)
    ]
    batch, _ = make_batch(chunks, 0, ops.device)
    cache = ops.new_cache(sum(pages), spec, dtype)
    for half in cache:
        half.copy_(torch.randn(half.shape, device=ops.device))
    width = sum(spec.qkv_widths)
    return torch.randn(len(batch.tokens), width, device=ops.device, dtype=ops.dtype), cache, batch


def _report(name: str, outcome: "Outcome") -> None:
    print(f"{name}: {outcome.before:.4f} -> {outcome.after:.4f} ms, {outcome.tile}", flush=True)


def main() -> None:
    parser = Parser("serve.tune", __doc__)
    for name in ("model", "revision", "tensor_parallel_size", "dtype", "weight_only", "kv_cache_dtype"):
        add_flag(parser.add_argument, name)
    settings = read_settings(parser.parse_args(), backend="triton")
    if not torch.cuda.is_available():
        raise Fp8KitError("there is no GPU to tune for")
    tune_model(settings, graph_timer)
