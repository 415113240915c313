"""Answers "will it fit?" with no weights: what each rank would hold, and how many sequences that leaves room for."""

import contextlib
import importlib.util
import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import torch

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.processor import Processor
from fp8_format.numerics.scheme import Scheme
from fp8_kernels.backends import create_backend
from fp8_kernels.costs import GPU_COSTS
from fp8_kernels.interface import Backend

from ..model.images.memory import estimated_bytes, largest_image
from ..model.split import Split
from ..runtime.cache_size import Footprint, cpu_budget, gpu_budget, size_cache
from ..runtime.loading import activation_dtype, asked_length, cache_dtype, check_model, choose_backend
from ..runtime.resources import available_memory
from ..settings import Settings
from .unread import open_unread
from .weighing import WeighedRank

_DEFAULT_RECIPE = Scheme("channel", "dynamic")
_NOT_COUNTED = "working memory: a step's activations and logits, recorded steps, and what torch and the driver take"
_PLAIN_ATTENTION = "; and transformers' own attention, for which the server sets a part of the cache aside"


class Memory(NamedTuple):
    """Of one rank, in bytes, before anything is loaded."""

    on_gpu: bool
    free: int
    total: int


@dataclass(frozen=True)
class Fit:
    weight_bytes_per_rank: int
    sequences_that_fit: int  # of the whole length, in all the memory that the cache may have
    sequences_at_once: int  # of that length, in the cache that the server would make with these flags
    longest_sequence: int  # that the server would take
    refusal: str | None  # why it would not start


@dataclass(frozen=True)
class Report:
    model: str
    counted_from: str
    stored_as: str
    runs_as: str
    device: str
    backend: str  # whose layout is counted
    dtype: str
    kv_cache_dtype: str
    tensor_parallel_size: int
    max_model_len: int
    max_num_batched_tokens: int
    memory_bytes_per_rank: int
    usable_bytes_per_rank: int
    cache_bytes_per_sequence: int  # on each rank, at its peak
    cache_is_estimate: bool
    tower_bytes: int  # of the weights, on the first rank
    tower_working_bytes: int  # an estimate, which the cache does not get
    fit: Fit
    quantized: Fit | None  # by the default recipe, if it is not FP8 yet
    not_counted: str

    def as_json(self) -> str:
        fields = asdict(self)
        return json.dumps(fields.pop("fit") | fields, indent=2)

    def __str__(self) -> str:
        ranks = "1 rank" if self.tensor_parallel_size == 1 else f"each of {self.tensor_parallel_size} ranks"
        usable = f"{_size(self.usable_bytes_per_rank)} of {_size(self.memory_bytes_per_rank)}"
        cache = (
            f"{_size(self.cache_bytes_per_sequence)} in {self.kv_cache_dtype} for a sequence of "
            f"{self.max_model_len:,} tokens, in steps of {self.max_num_batched_tokens:,}"
        )
        if self.cache_is_estimate:
            cache += " (an estimate: transformers' own cache, measured on a few tokens)"
        rows = {
            "Model": f"{self.model}, by its {self.counted_from}",
            "Runs as": f"{self.runs_as} (not yet proved: that needs the weights)",
            "Device": f"{self.device.upper()}, in {self.dtype}, laid out for the {self.backend} backend",
            "Memory": f"{usable} may be used, on {ranks}",
            "Weights": f"{_size(self.fit.weight_bytes_per_rank)} ({self.stored_as})",
            "Cache": cache,
            "Fits": self._verdict(self.fit),
        }
        if self.tower_bytes:
            work = f"about {_size(self.tower_working_bytes)} to work in"
            rows["Images"] = f"{_size(self.tower_bytes)} of those weights, and {work}. --language-model-only frees both"
        if self.quantized:
            weights = _size(self.quantized.weight_bytes_per_rank)
            rows["In FP8"] = f"{weights} of weights after fp8kit quantize. Fits: {self._verdict(self.quantized)}"
        rows["Not counted"] = self.not_counted
        return "\n".join(f"{label:<13}{text}" for label, text in rows.items())

    def _verdict(self, fit: Fit) -> str:
        if fit.refusal:
            return f"no, since {fit.refusal}"
        if not fit.sequences_that_fit:
            return f"only with the context cut to {fit.longest_sequence:,} tokens"
        verdict = f"{fit.sequences_that_fit:,} of those sequences"
        if fit.sequences_at_once < fit.sequences_that_fit:
            verdict += f"; with these flags the server would hold {fit.sequences_at_once:,} at once"
        return verdict


def dry_run(settings: Settings, device_memory: int | None = None) -> Report:
    """`device_memory` is a GPU's, or with the cpu backend a rank's. Without it, this machine's is taken."""
    checkpoint, from_headers = open_unread(settings.model, settings.revision)
    length = asked_length(checkpoint, settings)
    memory = _memory(settings, device_memory)
    if memory.on_gpu:
        ops = _gpu_layout(checkpoint, settings)
        settings = replace(settings, max_num_batched_tokens=settings.max_num_batched_tokens or GPU_COSTS.step_tokens)
    else:
        ops = choose_backend(checkpoint, settings)

    size = settings.tensor_parallel_size
    last = Split(size - 1, size)  # it has the larger part of whatever does not divide
    rank = WeighedRank(checkpoint, ops, last, length, settings.weight_only, settings.model_impl != "transformers")
    spec = rank.spec
    check_model(spec, settings, length)
    length = min(length, spec.longest)
    pages = cache_dtype(checkpoint, settings, ops, len(spec.caches.attentions))
    footprint = Footprint.of(spec, ops, settings, pages)

    tower, tower_work = _tower(checkpoint, rank, ops, length, settings, from_headers)
    for_cache = memory._replace(free=memory.free - tower_work)

    quantized = None
    if not checkpoint.quant:
        quantized = _fit(rank.weight_bytes_in(_DEFAULT_RECIPE) + tower, footprint, length, for_cache, settings)
    return Report(
        model=settings.model,
        counted_from="tensors' headers" if from_headers else "config.json",
        stored_as=_stored_as(checkpoint),
        runs_as=spec.description,
        device="gpu" if memory.on_gpu else "cpu",
        backend=ops.name,
        dtype=_name(ops.dtype),
        kv_cache_dtype=_name(pages),
        tensor_parallel_size=size,
        max_model_len=length,
        max_num_batched_tokens=footprint.step_tokens,
        memory_bytes_per_rank=memory.total,
        usable_bytes_per_rank=_usable(memory, settings),
        cache_bytes_per_sequence=footprint.sequence_bytes(length),
        cache_is_estimate=not spec.packed,
        tower_bytes=tower,
        tower_working_bytes=tower_work,
        fit=_fit(rank.weight_bytes + tower, footprint, length, for_cache, settings),
        quantized=quantized,
        not_counted=_NOT_COUNTED + _PLAIN_ATTENTION if spec.token_bytes else _NOT_COUNTED,
    )


def _tower(
    checkpoint: Checkpoint, rank: WeighedRank, ops: Backend, length: int, settings: Settings, whole: bool
) -> tuple[int, int]:
    """Its weights and its working memory. A `whole` checkpoint that has no processor takes no images."""
    config = checkpoint.inventory.config
    if settings.language_model_only or not rank.spec.packed or not config.get("vision_config"):
        return 0, 0
    try:
        image = largest_image(Processor(checkpoint.source), length)
    except Fp8KitError:
        if whole:
            return 0, 0
        image = None
    return rank.tower_bytes(), estimated_bytes(config, image, ops.dtype)


def _memory(settings: Settings, given: int | None) -> Memory:
    """Whoever names a size is taken to plan for a GPU, even on a machine with none."""
    if given:
        return Memory(settings.backend != "cpu", given, given)
    if settings.backend != "cpu" and torch.cuda.is_available():
        return Memory(True, *torch.cuda.mem_get_info())
    share = available_memory() // settings.tensor_parallel_size
    return Memory(False, share, share)


def _gpu_layout(checkpoint: Checkpoint, settings: Settings) -> Backend:
    """A backend on the CPU that packs as it would on a GPU. Without Triton, block scales are counted for each row."""
    name = settings.backend
    if name == "auto":
        name = "triton" if importlib.util.find_spec("triton") else "reference"
    try:
        return create_backend(name, torch.device("cpu"), activation_dtype(checkpoint, settings, on_gpu=True))
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from None


def _usable(memory: Memory, settings: Settings) -> int:
    return gpu_budget(memory.free, memory.total, 0, settings).default if memory.on_gpu else memory.free


def _fit(weights: int, footprint: Footprint, length: int, memory: Memory, settings: Settings) -> Fit:
    free = memory.free - weights
    room = _usable(memory, settings) - weights
    if settings.kv_cache_memory_bytes:  # it may reach past the share that is otherwise used
        room = min(settings.kv_cache_memory_bytes, free)
    if room <= 0:
        return Fit(weights, 0, 0, 0, "the weights leave no room for a cache")
    fitting = room // footprint.sequence_bytes(length)
    budget = gpu_budget(free, memory.total, 0, settings) if memory.on_gpu else cpu_budget(footprint, length, free)
    try:
        with _without_warnings():  # the report tells the same, and of which weights
            size = size_cache(footprint, budget, length, settings)
    except Fp8KitError as refusal:
        return Fit(weights, fitting, 0, 0, str(refusal))
    return Fit(weights, fitting, min(size.sequences, size.blocks // footprint.blocks(length)), size.length, None)


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    logger = logging.getLogger(size_cache.__module__)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _stored_as(checkpoint: Checkpoint) -> str:
    if checkpoint.quant:
        return f"FP8, {checkpoint.quant.default_scheme}"
    return f"not quantized, {_name(checkpoint.stored[checkpoint.inventory.projections[0].name].weight.tensor().dtype)}"


def _name(dtype: torch.dtype) -> str:
    return "fp8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e8 else f"{count / 1e6:,.2f} MB"
