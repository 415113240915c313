"""From the settings to a backend and a model on it."""

import gc
import logging
import os

import torch

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError, first_line
from fp8_format.models.choice import read_limits
from fp8_format.process.heap import release_heap
from fp8_kernels.backends import create_backend
from fp8_kernels.interface import Backend

from ..model.model import Model, ModelSpec
from ..model.split import Split
from ..parallel.ranks import Ranks
from ..settings import Settings
from .resources import usable_cpus

_LONGEST_DEFAULT = 1 << 20

logger = logging.getLogger(__name__)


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


def is_weight_only(settings: Settings, ops: Backend) -> bool:
    return settings.weight_only or not ops.fp8_arithmetic


def load_model(checkpoint: Checkpoint, settings: Settings, length: int, ops: Backend, ranks: Ranks | None) -> Model:
    weight_only = is_weight_only(settings, ops)
    if weight_only and checkpoint.quant:
        cause = "as asked" if settings.weight_only else "since this GPU has no FP8 arithmetic"
        logger.warning("weight-only, %s: weights stay in FP8, and activations are not quantized", cause)
    _collect_earlier_models(ops)
    split = Split(ranks.rank, ranks.size, ranks.sum, ranks.least) if ranks else Split()
    try:
        swaps, images = settings.model_impl != "transformers", not settings.language_model_only
        model = Model(checkpoint, ops, split, length, weight_only, swaps, images)
    except torch.OutOfMemoryError:
        raise Fp8KitError("the weights do not fit in this GPU: raise --tensor-parallel-size") from None
    check_model(model.spec, settings, length)
    if ranks:
        ranks.least(0)  # every rank has loaded, so free memory means something
    release_heap()
    return model


def check_model(spec: ModelSpec, settings: Settings, length: int) -> None:
    """Refuses what only the way that it runs rules out."""
    if settings.model_impl == "native" and not (spec.traced and spec.replayable):
        raise Fp8KitError(f"this model runs as {spec.description}: drop --model-impl native")
    if settings.max_model_len:
        _check_length(length, spec.longest)


def _collect_earlier_models(ops: Backend) -> None:
    """One that was dropped is a cycle. It holds the card's memory, and a graph that dies during a capture breaks it."""
    if ops.device.type != "cpu":
        gc.collect()  # closes its runner,
        gc.collect()  # which lets go of the model


def choose_backend(checkpoint: Checkpoint, settings: Settings, sharers: int = 1) -> Backend:
    on_gpu = settings.backend != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    dtype = activation_dtype(checkpoint, settings, on_gpu)
    if not on_gpu and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cpus() // sharers, 1)))
    try:
        ops = create_backend(settings.backend, device, dtype, narrow=settings.dtype != "float32")
    except ValueError as error:
        raise Fp8KitError(first_line(error)) from None
    if ops.dtype != dtype:
        logger.warning("--dtype %s is not used: the CPU kernels keep activations in float32", settings.dtype)
    if ops.name == "triton" and not on_gpu:
        logger.warning("there is no GPU, so the Triton kernels run in its interpreter: right, but very slow")
    return ops


def activation_dtype(checkpoint: Checkpoint, settings: Settings, on_gpu: bool) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if not on_gpu:
        return torch.float32
    config = checkpoint.inventory.config
    stated = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, stated) if stated in ("float16", "float32") else torch.bfloat16


def cache_dtype(
    checkpoint: Checkpoint, settings: Settings, ops: Backend, paged_caches: int, fits_float16: bool = True
) -> torch.dtype:
    if settings.kv_cache_dtype not in ("auto", "fp8"):
        named: torch.dtype = getattr(torch, settings.kv_cache_dtype)
        if named != ops.dtype and not paged_caches:
            logger.warning("--kv-cache-dtype is not used, since this model does not use our paged attention")
            return ops.dtype
        return named
    asked = bool(checkpoint.quant and checkpoint.quant.kv_cache)
    fp8 = settings.kv_cache_dtype == "fp8" or (asked and settings.kv_cache_dtype == "auto")
    if fp8 and not paged_caches:
        logger.warning("the KV cache is not FP8, since this model does not use our paged attention")
    if not paged_caches:
        return ops.dtype
    if fp8 and len(checkpoint.kv_scales) < paged_caches:
        logger.warning(
            "the FP8 KV cache has no calibrated scales, so it uses 1.0 and clips values beyond 448: "
            "quantize with --kv-cache"
        )
    if fp8:
        return ops.fp8
    if not fits_float16:
        logger.warning("the KV cache is float32, since this model's keys or values are too large or small for float16")
        return ops.dtype
    return ops.cache_dtype
