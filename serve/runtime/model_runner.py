"""Owns one device's share of the model and its KV cache, and computes a step's logits."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_kernels.operands import PAGE, Batch, ceil_div

from ..model.caches import Caches
from ..model.images.encoded import ImageInput
from ..model.model import Model
from ..parallel.fingerprint import fingerprint
from ..parallel.ranks import Ranks
from ..parallel.step import StepInput
from ..settings import Settings
from .batches import SequenceTable
from .cache_size import Budget, Footprint, cpu_budget, gpu_budget, size_cache, step_tokens
from .graphs import Bucket, Forward, Graphs, bucket_for, plan_buckets
from .kernel_check import check_kernels
from .loading import asked_length, cache_dtype, choose_backend, load_model
from .resources import available_memory
from .sequence import PENDING, Chunk
from .working_memory import cpu_attention_bytes, image_bytes, plain_attention_bytes, working_bytes

# In rows of the head's copy. Each row of a step reads about two panels of the head itself for each logit that it wants.
_COST_OF_A_LEADER = 128


class ModelRunner:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None) -> None:
        """Every rank must come to the same sizes. Closing it closes `ranks`."""
        length = asked_length(checkpoint, settings)
        self.ranks = ranks
        self._least = ranks.least if ranks else int
        self._sharers = ranks.local_size if ranks else 1  # of this machine
        self._unannounced: list[tuple[int, int]] = []  # copies that the other ranks have yet to make
        closing = contextlib.ExitStack()
        self.close = weakref.finalize(self, closing.close)
        with _starting(ranks, closing):
            if ranks and not ranks.agree(fingerprint(checkpoint, settings)):
                raise Fp8KitError("the ranks have different checkpoints or engine flags: give each node the same")

            # The model.
            self.ops = choose_backend(checkpoint, settings, self._sharers)
            self.costs = self.ops.costs
            self.model = load_model(checkpoint, settings, length, self.ops, ranks)
            spec, device = self.model.spec, self.ops.device
            paged = len(spec.caches.attentions)
            self.cache_dtype = cache_dtype(checkpoint, settings, self.ops, paged, spec.fits_float16)

            # The limits of a step, and the kernels that it can launch.
            length = min(length, spec.longest)
            self.step_tokens = step_tokens(self.ops, settings)
            sequences = min(settings.max_num_seqs, self.step_tokens)
            buckets = [] if settings.enforce_eager else self._plan_buckets(sequences)
            retired = []
            if self._compiles:
                limits = length, self.step_tokens, sequences
                retired = check_kernels(self.model, checkpoint.inventory, self.cache_dtype, *limits)

            # Buffers that last. They come before the cache, which gets the memory that is left.
            self.groups = len(spec.caches.groups)
            pages, shifted = ceil_div(length, PAGE), bool(spec.images and spec.images.axes > 1)
            self.table = SequenceTable(device, sequences, self.groups, pages, spec.short_context or 0, shifted)
            self.token_counts = torch.empty(sequences, spec.vocabulary, dtype=torch.int32, device=device)
            rows = max((bucket.shape.logits for bucket in buckets), default=0)
            logits = torch.empty(rows, spec.vocabulary, dtype=torch.float32, device=device)

            # The cache.
            for_images = image_bytes(self.model, checkpoint.inventory.config, length, self.step_tokens)
            footprint, budget = self._budget(settings, length, sequences, len(buckets), retired, for_images)
            size = size_cache(footprint, budget, length, settings, self._least)
            self.snapshots = size.snapshots  # their rows follow the sequences'
            self.max_sequences = size.sequences
            self.blocks = size.blocks
            self.max_length = size.length
            self.caches = spec.caches.allocate(self.ops, self.blocks, size.sequences + size.snapshots, self.cache_dtype)

            # Recorded steps.
            self.graphs = self._make_graphs(buckets, logits, retired)
        closing.callback(self.graphs.release)  # first: NCCL will not shut down while a graph holds its collectives

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around work that needs every rank."""
        return self.ranks.together() if self.ranks else contextlib.nullcontext()

    def retain_states(self, rows: Iterable[int]) -> None:
        """Frees what any other sequence keeps outside our caches."""
        if self.model.states:
            self.model.states.retain(rows)

    def copy_states(self, copies: list[tuple[int, int]]) -> None:
        """Rows, as (from, to) and in order. The other ranks do the same before their next step."""
        rows = self.caches.rows
        for source, target in copies:
            with torch.inference_mode():
                rows[target].copy_(rows[source])
        if self.ranks and self.ranks.rank == 0:
            self._unannounced += copies

    def run(self, chunks: list[Chunk]) -> Tensor:
        """[rows, vocabulary]: the logits that the chunks ask for, in order. They last until the next call."""
        self.model.leading[0] = _leading_logits(chunks, self.model.spec.vocabulary)
        return self.compute(self.table.describe(chunks))

    def compute(self, step: StepInput) -> Tensor:
        if self.ranks is None:
            return self._compute(step)
        with self.ranks.together():
            if self.ranks.rank == 0:
                if self.model.states:
                    step = step._replace(held=np.array([*self.model.states.caches], np.int32))
                if self._unannounced:
                    step = step._replace(copies=np.array(self._unannounced, np.int32).ravel())
                    self._unannounced = []
                self.ranks.announce(step)
            else:
                self.retain_states(step.held.tolist())
                self.copy_states(step.copies.reshape(-1, 2).tolist())
            return self._compute(step)

    def _compute(self, step: StepInput) -> Tensor:
        shape = step.shape
        all_logits = shape.logits == shape.tokens
        has_images = len(step.image_tokens) or len(step.image_places)
        if has_images:
            bucket = None
        elif all_logits and self.costs.replays_runs:  # as when guesses are checked
            bucket = bucket_for(self.graphs.buckets, shape._replace(sequences=shape.tokens))
        else:
            bucket = bucket_for(self.graphs.buckets, shape)
        padded = bucket or Bucket(shape, decode=shape.tokens == shape.sequences)
        batch, wanted = self.table.advance(step, padded.shape, padded.decode)
        if self.ranks and PENDING in step.tokens:
            self.ranks.share(batch.tokens)  # only the leader's device knows what it drew
        if has_images:
            images = ImageInput(step.image_tokens, step.image_rows, step.image_places, step.image_horizons)
            batch = self.model.with_images(batch, images)
        if bucket:
            return self.graphs.run(bucket, batch, wanted, shape.logits)
        return self.model.forward(batch, self.caches, None if all_logits else wanted)

    @property
    def _on_card(self) -> bool:
        return self.ops.device.type != "cpu"

    @property
    def _compiles(self) -> bool:
        return self._on_card and self.ops.name == "triton"

    def _plan_buckets(self, sequences: int) -> list[Bucket]:
        if not (self.ops.graphs and self.model.spec.replayable):
            return []
        if self.ranks and not self._on_card:  # gloo cannot be recorded
            return []
        return plan_buckets(self.costs, sequences, self.step_tokens)

    def _budget(
        self, settings: Settings, length: int, sequences: int, graphs: int, retired: list[str], for_images: int
    ) -> tuple[Footprint, Budget]:
        model, dtype = self.model, self.cache_dtype
        footprint = Footprint.of(model.spec, self.ops, settings, dtype)
        if model.states and not model.spec.token_bytes:  # no attention, so a piece costs the same at any context
            model.states.narrowing = 0
        if not self._on_card:
            return self._cpu_budget(footprint, settings, length, for_images)
        working = for_images + working_bytes(model, self.table, dtype, sequences, self.step_tokens, graphs)
        if model.spec.token_bytes or not self._compiles or not self._least("attention" not in retired):
            at_once, per_token = plain_attention_bytes(model, dtype, length)
            working += at_once
            footprint = _with_working_memory(footprint, per_token)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.ops.device)
        return footprint, gpu_budget(free, total, working, settings)

    def _cpu_budget(
        self, footprint: Footprint, settings: Settings, length: int, for_images: int
    ) -> tuple[Footprint, Budget]:
        free = max(available_memory() // self._sharers - for_images, 0)
        states = self.model.states
        if states and self.model.spec.token_bytes:
            room = settings.kv_cache_memory_bytes or cpu_budget(footprint, length, free).default
            at_once, per_token, narrowing = cpu_attention_bytes(states, self._least(room))
            states.narrowing = narrowing
            free = max(free - at_once, 0)
            footprint = _with_working_memory(footprint, per_token)
        return footprint, cpu_budget(footprint, length, free)

    def _make_graphs(self, buckets: list[Bucket], logits: Tensor, retired: list[str]) -> Graphs:
        forward = _bound_forward(self.model, self.caches)
        graphs = Graphs(self.ops, forward, self.table, buckets, logits, self._least, reproducible=self.ranks is None)
        if not self._least(not retired) and buckets:
            graphs.turn_off("a reference op stands in for a kernel, and cannot be captured")
        if self._on_card:
            graphs.record_all()
        return graphs


def _leading_logits(chunks: list[Chunk], vocabulary: int) -> int:
    """How many of each row's highest logits a screened head is to find, or 0 if it had better compute them all."""
    counts = [chunk.leading for chunk in chunks if chunk.logits]
    if not counts or not all(counts):
        return 0
    most, rows = max(counts), sum(chunk.logits for chunk in chunks)
    return most if most == 1 or rows * most * _COST_OF_A_LEADER <= vocabulary else 0


def _with_working_memory(footprint: Footprint, per_token: int) -> Footprint:
    """Each block pays for some, so that the longest context that fits has room for its attention."""
    return replace(footprint, block_bytes=footprint.block_bytes + PAGE * per_token)


def _bound_forward(model: Model, caches: Caches) -> Forward:
    """It holds no runner, or the runner's finalizer would keep that alive."""

    def forward(batch: Batch, wanted: Tensor | None, out: Tensor) -> Tensor:
        return model.forward(batch, caches, wanted, out)

    return forward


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
