"""The start-up check on a GPU: real forward passes in which each kernel is compared with its reference."""

import torch

from fp8_format.errors import Fp8KitError, first_line
from fp8_kernels.operands import PAGE, SAMPLING_BLOCK, ceil_div, round_up
from fp8_kernels.reference import Backend

from .batches import make_batch
from .decoder import Decoder
from .sequence import Chunk


def check_kernels(decoder: Decoder, fp8_cache: bool, length: int) -> list[str]:
    """Returns the ops that fell back to the reference. It also compiles the kernels before the first request."""
    from fp8_kernels.gpu.tiles import TABLE
    from fp8_kernels.gpu.verify import verifying

    ops, a = decoder.ops, decoder.architecture
    # Just past each threshold of the tile table, so the rows are ragged; for experts too.
    counts = {2, *(most + 3 for most, _ in TABLE[:-1])}
    counts |= {ceil_div(count * max(a.experts), a.top_k) for count in counts if a.top_k}
    run = min(length, max(counts), 512)  # the reference holds a whole matrix of scores
    pages = ceil_div(run, PAGE)
    # One cache serves every layer: a step's keys are still written before they are read.
    cache = ops.new_cache(pages * ceil_div(max(counts), run), decoder.blocks[0].attention, fp8_cache)
    for half in cache:
        half.view(torch.uint8).zero_()
    generator = torch.Generator().manual_seed(0)

    def chunk(sequence: int, start: int, count: int, logits: int = 1) -> Chunk:
        tokens = torch.randint(a.vocab, (count,), generator=generator).tolist()
        return Chunk(tokens, start, list(range(sequence * pages, (sequence + 1) * pages)), logits)

    steps = [
        [chunk(done // run, 0, min(run, count - done)) for done in range(0, count, run)] for count in sorted(counts)
    ]
    steps += [[chunk(0, 0, min(run, most + 3), min(run, most + 3))] for most, _ in TABLE[:-1]]  # the head's tiles
    decode = chunk(0, run - 1, 1)  # alone its context is split, and in a crowd it is not; copies write the same values
    steps += [[decode], [decode] * (TABLE[-2][0] + 1)]
    try:
        with verifying(ops) as retired:
            for chunks in steps:
                batch, wanted = make_batch(chunks, 0, ops.device)
                decoder.forward(batch, [cache] * len(decoder.blocks), wanted)
            _check_sampling(ops, a.vocab, generator)
    except torch.OutOfMemoryError:
        raise Fp8KitError("the weights leave this GPU no memory to work in: raise --tensor-parallel-size") from None
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from error
    return retired


def _check_sampling(ops: Backend, vocabulary: int, generator: torch.Generator) -> None:
    logits = 3 * torch.randn(2, round_up(vocabulary, SAMPLING_BLOCK), generator=generator).to(ops.device)
    counts = torch.randint(6, (2, vocabulary), generator=generator, dtype=torch.int32).to(ops.device)
    rows = torch.tensor([1, 0], dtype=torch.int32, device=ops.device)
    ops.penalise(logits[:, :vocabulary].contiguous(), counts, rows, logits.new_tensor([[1.5, 1, 0.5], [1, 0, 0]]))
    ops.cutoff(logits.softmax(dim=1), logits.new_tensor([[0, 0.5, 0], [20, 0.9, 0.01]]))
