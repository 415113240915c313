"""Owns one device's share of the model and its KV cache, and computes a step's logits."""

import contextlib
import gc
import logging
import os
import weakref
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.choice import read_limits
from fp8_format.process.heap import release_heap
from fp8_kernels.backends import create_backend
from fp8_kernels.interface import Backend
from fp8_kernels.operands import PAGE, Batch, ceil_div

from ..model.model import Model
from ..model.split import Split
from ..parallel.fingerprint import fingerprint
from ..parallel.ranks import Ranks
from ..parallel.step import Step
from ..settings import Settings
from .batches import SequenceTable
from .cache_size import (
    affordable_blocks,
    affordable_states,
    block_bytes,
    chosen_budget,
    cpu_budget,
    fitting_length,
    gpu_budget,
)
from .graphs import Graphs, bucket_for, plan_buckets
from .kernel_check import check_kernels
from .resources import usable_cpus
from .sequence import PENDING, Chunk
from .working_memory import plain_attention_bytes, working_bytes

_LONGEST_DEFAULT = 1 << 20

logger = logging.getLogger(__name__)


class RankRunner:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None) -> None:
        """Every rank must come to the same sizes. Closing it closes `ranks`."""
        length = asked_length(checkpoint, settings)
        self.ranks = ranks
        least: Callable[[int], int] = ranks.least if ranks else int
        closing = contextlib.ExitStack()
        self.close = weakref.finalize(self, closing.close)
        with _starting(ranks, closing):
            if ranks and not ranks.agree(fingerprint(checkpoint, settings)):
                raise Fp8KitError("the ranks have different checkpoints or engine flags: give each node the same")
            self.ops = ops = choose_backend(checkpoint, settings, ranks.local_size if ranks else 1)
            self.model = model = _load_model(checkpoint, settings, length, ops, ranks)
            spec = model.spec
            if settings.max_model_len:
                _check_length(length, spec.longest)
            length = min(length, spec.longest)
            vocabulary, on_cpu = spec.vocabulary, ops.device.type == "cpu"
            self.fp8_cache = fp8 = wants_fp8_cache(checkpoint, settings, len(spec.attentions))
            self.step_tokens = tokens = settings.max_num_batched_tokens or (512 if on_cpu else 4096)
            sequences = min(settings.max_num_seqs, tokens)
            compiles = ops.name == "triton" and not on_cpu
            retired = check_kernels(model, checkpoint.inventory, fp8, length, tokens, sequences) if compiles else []
            replayable = ops.graphs and spec.replayable and not (ranks and on_cpu)  # gloo cannot be recorded
            buckets = plan_buckets(ops.device, sequences, tokens) if replayable and not settings.enforce_eager else []

            # Whatever lasts comes before the cache, which gets the memory that is left.
            self.table = SequenceTable(ops.device, sequences, ceil_div(length, PAGE), spec.short_context or 0)
            self.token_counts = torch.empty(
                sequences, vocabulary, dtype=torch.int32, device=ops.device
            )  # for penalties
            rows = max((bucket.shape.logits for bucket in buckets), default=0)
            logits = torch.empty(rows, vocabulary, dtype=torch.float32, device=ops.device)
            bytes_per_block = block_bytes(model, fp8)
            if on_cpu:
                free, budget = cpu_budget(ceil_div(length, PAGE) * bytes_per_block, ranks.local_size if ranks else 1)
            else:
                working = working_bytes(model, self.table, fp8, sequences, tokens, len(buckets))
                if spec.token_bytes or not compiles or least("attention" not in retired) == 0:
                    at_once, per_token = plain_attention_bytes(model, fp8, length)
                    working += at_once
                    bytes_per_block += PAGE * per_token  # so the longest context that fits has room for it
                free, budget = gpu_budget(ops.device, settings, working)
            budget = chosen_budget(free, budget, settings)
            self.max_sequences = least(affordable_states(budget, spec.state_bytes, sequences))
            budget -= self.max_sequences * spec.state_bytes
            self.blocks = least(affordable_blocks(budget, bytes_per_block, length, settings))
            self.max_length = fitting_length(self.blocks, bytes_per_block, length, settings)
            self.caches = caches = [ops.new_cache(self.blocks, layer, fp8) for layer in spec.attentions]

            def forward(batch: Batch, wanted: Tensor | None, out: Tensor) -> Tensor:
                return model.forward(batch, caches, wanted, out)

            self.graphs = Graphs(ops, forward, self.table, buckets, logits, least, reproducible=ranks is None)
            if not least(not retired) and buckets:
                self.graphs.turn_off("a reference op stands in for a kernel, and cannot be captured")
            if not on_cpu:
                self.graphs.record_all()
        closing.callback(self.graphs.release)  # first: NCCL will not shut down while a graph holds its collectives

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around work that needs every rank."""
        return self.ranks.together() if self.ranks else contextlib.nullcontext()

    def run(self, chunks: list[Chunk]) -> Tensor:
        """[rows, vocabulary]: the logits that the chunks ask for, in order. They last until the next call."""
        return self.compute(self.table.describe(chunks))

    def compute(self, step: Step) -> Tensor:
        if self.ranks is None:
            return self._compute(step)
        with self.ranks.together():
            states = self.model.states
            if self.ranks.rank == 0:
                self.ranks.announce(step._replace(held=np.array([*states.caches], np.int32)) if states else step)
            elif states:
                states.retain(step.held.tolist())
            return self._compute(step)

    def _compute(self, step: Step) -> Tensor:
        shape = step.shape
        as_decode = self.ops.replays_runs and shape.logits == shape.tokens  # as when guesses are checked
        bucket = bucket_for(self.graphs.buckets, shape._replace(sequences=shape.tokens) if as_decode else shape)
        batch, wanted = self.table.advance(step, *bucket or (shape, shape.tokens == shape.sequences))
        if self.ranks and PENDING in step.tokens:
            self.ranks.share(batch.tokens)  # only the leader's device knows what it drew
        if bucket:
            return self.graphs.run(bucket, batch, wanted, shape.logits)
        return self.model.forward(batch, self.caches, None if shape.logits == shape.tokens else wanted)


@contextlib.contextmanager
def _starting(ranks: Ranks | None, closing: contextlib.ExitStack) -> Iterator[None]:
    """A failure on one rank ends them all."""
    if ranks:
        closing.callback(ranks.close)
    try:
        with ranks.together(timed=False) if ranks else contextlib.nullcontext():
            try:
                yield
            except torch.OutOfMemoryError:
                remedy = "lower --max-num-batched-tokens or --max-num-seqs, or raise --tensor-parallel-size"
                raise Fp8KitError(f"the weights leave this GPU too little memory for a step: {remedy}") from None
    except BaseException:
        closing.close()
        raise


def asked_length(checkpoint: Checkpoint, settings: Settings) -> int:
    """The most tokens in a sequence, by the config alone. Refuses what can be refused before any weight is read."""
    if settings.quantization and not checkpoint.quant:
        raise Fp8KitError(
            f"--quantization {settings.quantization} needs an FP8 checkpoint: make one with fp8kit quantize"
        )
    limits = read_limits(checkpoint.source.config)
    length = settings.max_model_len or min(limits.context, _LONGEST_DEFAULT)
    _check_length(length, limits.longest)
    return length


def _check_length(length: int, longest: int) -> None:
    if length > longest:
        raise Fp8KitError(f"--max-model-len {length} is beyond the model's context of {longest} tokens")


def _load_model(checkpoint: Checkpoint, settings: Settings, length: int, ops: Backend, ranks: Ranks | None) -> Model:
    weight_only = settings.weight_only or not ops.fp8_arithmetic
    if weight_only and checkpoint.quant:
        cause = "as asked" if settings.weight_only else "since this GPU has no FP8 arithmetic"
        logger.warning("weight-only, %s: weights stay in FP8, and activations are not quantized", cause)
    _collect_earlier_models(ops)
    split = Split(ranks.rank, ranks.size, ranks.sum, ranks.least) if ranks else Split()
    try:
        model = Model(checkpoint, ops, split, length, weight_only, swaps=settings.model_impl != "transformers")
    except torch.OutOfMemoryError:
        raise Fp8KitError("the weights do not fit in this GPU: raise --tensor-parallel-size") from None
    if settings.model_impl == "native" and not (model.spec.traced and model.spec.replayable):
        raise Fp8KitError(f"this model runs as {model.spec.description}: drop --model-impl native")
    if ranks:
        ranks.least(0)  # every rank has loaded, so free memory means something
    release_heap()
    return model


def _collect_earlier_models(ops: Backend) -> None:
    """One that was dropped is a cycle. It holds the card's memory, and a graph that dies during a capture breaks it."""
    if ops.device.type != "cpu":
        gc.collect()  # closes its runner,
        gc.collect()  # which lets go of the model


def choose_backend(checkpoint: Checkpoint, settings: Settings, sharers: int = 1) -> Backend:
    on_gpu = settings.backend != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    config = checkpoint.inventory.config
    stated = config.get("dtype") or config.get("torch_dtype")
    own = stated if stated in ("float16", "float32") else "bfloat16"
    dtype = getattr(torch, settings.dtype if settings.dtype != "auto" else own if on_gpu else "float32")
    if not on_gpu and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cpus() // sharers, 1)))
    try:
        ops = create_backend(settings.backend, device, dtype)
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from None
    if ops.dtype != dtype:
        logger.warning("--dtype %s is not used: the CPU kernels keep activations in float32", settings.dtype)
    if ops.name == "triton" and not on_gpu:
        logger.warning("there is no GPU, so the Triton kernels run in its interpreter: right, but very slow")
    return ops


def wants_fp8_cache(checkpoint: Checkpoint, settings: Settings, paged_caches: int) -> bool:
    asked = bool(checkpoint.quant and checkpoint.quant.kv_cache)
    fp8 = settings.kv_cache_dtype == "fp8" or (asked and settings.kv_cache_dtype == "auto")
    if fp8 and not paged_caches:
        logger.warning("the KV cache is not FP8, since this model does not use our paged attention")
        return False
    if fp8 and len(checkpoint.kv_scales) < paged_caches:
        logger.warning(
            "the FP8 KV cache has no calibrated scales, so it uses 1.0 and clips values beyond 448: "
            "quantize with --kv-cache"
        )
    return fp8
