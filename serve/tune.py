"""Time GEMM tiles at a model's shapes on this GPU, and keep the best for the server to use."""

from collections.abc import Callable

import torch

from fp8_format.checkpoint import open_checkpoint
from fp8_format.command import Parser, run_command
from fp8_format.errors import Fp8KitError

from .decoder import Block
from .loader import Loader
from .parallel.partition import Partition
from .runner import choose_backend
from .settings import CHOICES, Settings


def tune_model(settings: Settings, timer: Callable[[Callable[[], object]], float], most_rows: int = 2048) -> None:
    from fp8_kernels.gpu import tiles, tuning
    from fp8_kernels.gpu.backend import TritonBackend

    checkpoint = open_checkpoint(settings.model, settings.revision)
    a, ops = checkpoint.architecture, choose_backend(checkpoint, settings)
    assert isinstance(ops, TritonBackend)
    partition = Partition(a, 0, settings.tensor_parallel_size)
    loader = Loader(checkpoint, ops, partition, settings.weight_only or not ops.fp8_arithmetic, 1)
    # One layer of each kind: dense or experts, and quantized or not.
    kinds = {
        tuple(
            (len(stack), checkpoint.stored[stack[0].members[0].name].scheme) for stack in layer.stacks.values()
        ): index
        for index, layer in enumerate(checkpoint.layout.layers)
    }
    blocks: list[Block] = [loader.block(index) for index in kinds.values()]
    done = set()
    for linear in (each for block in blocks for each in (block.qkv, block.out, block.up, block.down)):
        weight = linear.weight
        for rows in (min(most, most_rows) for most, _ in tiles.TABLE):
            tokens, routing = rows, None
            if weight.experts > 1:
                tokens = max(rows * weight.experts // a.top_k, 1)
                routing = ops.route(torch.randn(tokens, weight.experts, device=ops.device), a.top_k, True)
            x = ops.quantize(torch.randn(tokens, weight.columns, device=ops.device, dtype=ops.dtype), linear.quantizer)
            key, _ = tiles.problem(x, weight, routing)
            if key not in done:
                done.add(key)
                before, after = tuning.tune(ops, x, weight, routing, timer)
                print(f"{rows} x {weight.rows} x {weight.columns}: {before:.4f} -> {after:.4f} ms, {ops.tuned[key]}")
    print(f"Saved in {tuning.save(ops)}")


def main() -> None:
    parser = Parser("serve.tune", __doc__)
    parser.add_argument("--model", required=True, metavar="ID_OR_DIR")
    parser.add_argument("--revision")
    parser.add_argument("--tensor-parallel-size", type=int, default=1, metavar="N", help="as it will be served")
    parser.add_argument("--dtype", choices=CHOICES["dtype"], default="auto")
    parser.add_argument("--weight-only", action="store_true")
    settings = Settings(**vars(parser.parse_args()), backend="triton")
    if not torch.cuda.is_available():
        raise Fp8KitError("there is no GPU to tune for")
    from triton.testing import do_bench

    tune_model(settings, lambda run: do_bench(run, warmup=5, rep=25, return_mode="median"))


if __name__ == "__main__":
    run_command(main)
