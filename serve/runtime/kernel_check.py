"""The start-up check on a GPU: real forward passes in which each kernel is compared with its reference."""

from dataclasses import replace

import torch

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.inventory import Inventory
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE, SAMPLING_BLOCK, ceil_div, round_up

from ..model.caches import Caches, CacheSpec, spread
from ..model.model import Model
from .batches import make_batch
from .sequence import SCORED_ROWS, Chunk

_LONGEST_RUN = 512  # tokens: the reference holds a whole matrix of scores


def check_kernels(
    model: Model, inventory: Inventory, dtype: torch.dtype, length: int, step_tokens: int, sequences: int
) -> list[str]:
    """Returns the ops that fell back to the reference.

    It compiles, before the first request, the kernels that a step within these limits can launch, and no others.
    """
    from fp8_kernels.gpu.verify import verifying

    ops, counts = model.ops, _token_counts(inventory, step_tokens)
    run = min(length, counts[-1], _LONGEST_RUN)
    pages = ceil_div(run, PAGE)
    groups = len(model.spec.caches.groups)
    runs = ceil_div(counts[-1], run) + 1
    caches = _small_caches(model.spec.caches, ops, runs * pages * groups, runs, dtype)
    generator = torch.Generator().manual_seed(0)

    def chunk(sequence: int, start: int, count: int, logits: int) -> Chunk:
        tokens = torch.randint(model.spec.vocabulary, (count,), generator=generator).tolist()
        blocks = spread(range(sequence * pages, (sequence + 1) * pages), groups)
        return Chunk(tokens, start, blocks, min(max(logits, 0), count))

    logits = sequences + SCORED_ROWS  # the most rows that the head is given
    steps = [
        [chunk(done // run, 0, min(run, count - done), logits - done) for done in range(0, count, run)]
        for count in counts
    ]
    # A context that is long enough to be split: beside another decoding sequence, and beside a prompt.
    steps += [[chunk(0, run - 1, 1, 1), chunk(1, 0, min(run, count), 1)] for count in (1, 2)]
    try:
        with verifying(ops) as retired:
            for chunks in steps:
                batch, wanted = make_batch(chunks, 0, ops.device, groups)
                model.forward(batch, caches, wanted)
            _check_sampling(ops, model.spec.vocabulary, generator)
    except torch.OutOfMemoryError:
        raise Fp8KitError("the weights leave this GPU no memory to work in: raise --tensor-parallel-size") from None
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from error
    return retired


def _small_caches(spec: CacheSpec, ops: Backend, blocks: int, rows: int, dtype: torch.dtype) -> Caches:
    """One serves every layer of its shape: a step's keys are still written before they are read."""
    shapes = [(layer.kv_heads, layer.head_dim, layer.value_width) for layer in spec.attentions]
    distinct = dict(zip(shapes, spec.attentions, strict=True))
    paged = {shape: ops.new_cache(blocks, layer, dtype) for shape, layer in distinct.items()}
    caches = replace(spec, attentions=()).allocate(ops, blocks, rows)
    for tensor in (caches.rows, *(half for cache in paged.values() for half in cache)):
        tensor.zero_()
    return replace(caches, paged=[paged[shape] for shape in shapes])


def _token_counts(inventory: Inventory, step_tokens: int) -> list[int]:
    """Just past each threshold of the tile table, so that the rows are ragged; for experts too."""
    from fp8_kernels.gpu.gemm.tiles import TABLE

    counts = {3, *(most + 3 for most, _ in TABLE[:-1])}
    counts |= {ceil_div(count * inventory.experts, inventory.top_k) for count in counts}
    return sorted({min(count, step_tokens) for count in counts})


def _check_sampling(ops: Backend, vocabulary: int, generator: torch.Generator) -> None:
    logits = 3 * torch.randn(2, round_up(vocabulary, SAMPLING_BLOCK), generator=generator).to(ops.device, torch.float32)
    counts = torch.randint(6, (2, vocabulary), generator=generator, dtype=torch.int32).to(ops.device)
    rows = torch.tensor([1, 0], dtype=torch.int32, device=ops.device)
    ops.penalise(logits[:, :vocabulary].contiguous(), counts, rows, logits.new_tensor([[1.5, 1, 0.5], [1, 0, 0]]))
    ops.cutoff(logits.softmax(dim=1), logits.new_tensor([[0, 0.5, 0], [20, 0.9, 0.01]]))
