"""Owns one device's share of the model and its KV cache, and computes a step's logits."""

import logging
import os

import torch
from torch import Tensor

from fp8_format.checkpoint import Checkpoint
from fp8_format.errors import Fp8KitError, first_line
from fp8_kernels.backends import create_backend
from fp8_kernels.operands import PAGE, ceil_div
from fp8_kernels.reference import Backend

from .batches import make_batch
from .cache_size import affordable_blocks, block_bytes, fitting_length
from .graphs import DecodeGraphs, bucket_sizes
from .kernel_check import check_kernels
from .loader import Loader
from .partition import Partition
from .resources import release_heap, usable_cpus
from .rope import long_context_start
from .sequence import Chunk
from .settings import Settings

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        a = checkpoint.architecture
        length = settings.max_model_len or a.context
        if length > a.context and not (
            a.rope and length <= a.rope["factor"] * a.rope["original_max_position_embeddings"]
        ):
            raise Fp8KitError(f"--max-model-len {length} is beyond the model's context of {a.context} tokens")
        self.ops = ops = choose_backend(checkpoint, settings)
        weight_only = settings.weight_only or not ops.fp8_arithmetic
        if weight_only and checkpoint.quant:
            cause = "as asked" if settings.weight_only else "since this GPU has no FP8 arithmetic"
            logger.warning("weight-only, %s: weights stay in FP8, and activations are not quantized", cause)
        try:
            self.decoder = Loader(checkpoint, ops, Partition(a), weight_only, length).load()
        except torch.OutOfMemoryError:
            raise Fp8KitError("the weights do not fit in this GPU: raise --tensor-parallel-size") from None
        release_heap()

        self.fp8_cache = _wants_fp8_cache(checkpoint, settings)
        self._long_offset = long_context_start(a.rope) or 0
        on_triton_gpu = ops.name == "triton" and ops.device.type != "cpu"
        retired = check_kernels(self.decoder, self.fp8_cache, length) if on_triton_gpu else []
        self.step_tokens = settings.max_num_batched_tokens or (512 if ops.device.type == "cpu" else 4096)
        self.blocks = affordable_blocks(self.decoder, settings, self.fp8_cache, length, self.step_tokens, 1)
        self.max_length = fitting_length(self.blocks, block_bytes(self.decoder, self.fp8_cache), length, settings)
        caches = self.caches = [
            ops.new_cache(self.blocks, block.attention, self.fp8_cache) for block in self.decoder.blocks
        ]

        sizes = bucket_sizes(ops.device, settings.max_num_seqs) if ops.graphs and not settings.enforce_eager else []
        decoder, width = self.decoder, ceil_div(self.max_length, PAGE)
        self.graphs = DecodeGraphs(ops, lambda batch: decoder.forward(batch, caches), sizes, width, self._long_offset)
        if retired and sizes:
            self.graphs.turn_off(f"the reference stands in for {', '.join(retired)}, and cannot be captured")
        if on_triton_gpu:
            self.graphs.record_all()

    def run(self, chunks: list[Chunk]) -> Tensor:
        """[rows, vocabulary]: the logits that the chunks ask for, in order. They last until the next call."""
        logits = self.graphs.run(chunks)
        if logits is None:
            batch, wanted = make_batch(chunks, self._long_offset, self.ops.device)
            logits = self.decoder.forward(batch, self.caches, wanted)
        return logits


def choose_backend(checkpoint: Checkpoint, settings: Settings) -> Backend:
    on_gpu = settings.backend != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    own = checkpoint.architecture.dtype if checkpoint.architecture.dtype in ("float16", "float32") else "bfloat16"
    dtype = getattr(torch, settings.dtype if settings.dtype != "auto" else own if on_gpu else "float32")
    if not on_gpu and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cpus()))
    try:
        ops = create_backend(settings.backend, device, dtype)
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from None
    if ops.dtype != dtype:
        logger.warning("--dtype %s is not used: the CPU kernels keep activations in float32", settings.dtype)
    if ops.name == "triton" and not on_gpu:
        logger.warning("there is no GPU, so the Triton kernels run in its interpreter: right, but very slow")
    return ops


def _wants_fp8_cache(checkpoint: Checkpoint, settings: Settings) -> bool:
    fp8 = settings.kv_cache_dtype == "fp8" or bool(checkpoint.quant and checkpoint.quant.kv_cache)
    if fp8 and len(checkpoint.kv_scales) < len(checkpoint.layout.layers):
        logger.warning(
            "the FP8 KV cache has no calibrated scales, so it uses 1.0 and clips values beyond 448: "
            "quantize with --kv-cache"
        )
    return fp8
