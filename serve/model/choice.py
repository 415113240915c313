"""Which decoder runs a checkpoint, and what is known of it before it is loaded."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import Tensor

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError
from fp8_format.models.choice import read_limits, why_not_native
from fp8_kernels.interface import Backend

from ..parallel.partition import Partition
from ..parallel.ranks import Ranks
from ..settings import Settings
from .decoder import Decoder
from .loader import Loader

if TYPE_CHECKING:
    from .generic.decoder import GenericDecoder

AnyDecoder: TypeAlias = "Decoder | GenericDecoder"


class Choice(NamedTuple):
    why_generic: str | None  # None for the native decoder
    length: int  # the most tokens in a sequence
    short_context: int | None  # beyond it, a sequence's keys are rotated otherwise


def choose(checkpoint: Checkpoint, settings: Settings) -> Choice:
    config, why = checkpoint.source.config, why_not_native(checkpoint.source.config)
    if settings.quantization and not checkpoint.quant:
        raise Fp8KitError(
            f"--quantization {settings.quantization} needs an FP8 checkpoint: make one with fp8kit quantize"
        )
    if why and settings.model_impl == "native":
        raise Fp8KitError(f"{why}. Drop --model-impl native, to run it through transformers")
    why = "as asked" if settings.model_impl == "transformers" else why
    if why:
        context = longest = min(read_limits(config).context, *_longrope_limits(config), 1 << 20)
        short = None
    else:
        a = checkpoint.architecture
        context, longest, short = a.context, a.longest_context, a.short_context
        Partition(a, 0, settings.tensor_parallel_size)  # refuses a size that does not fit
    if (length := settings.max_model_len or context) > longest:
        raise Fp8KitError(f"--max-model-len {length} is beyond the model's context of {longest} tokens")
    return Choice(why, length, short)


def load(checkpoint: Checkpoint, choice: Choice, ops: Backend, ranks: Ranks | None, weight_only: bool) -> AnyDecoder:
    rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
    sum_ranks: Callable[[Tensor], Tensor] = ranks.sum if ranks else lambda whole: whole
    if not choice.why_generic:
        partition = Partition(checkpoint.architecture, rank, size)
        return Loader(checkpoint, ops, partition, weight_only, choice.length).load(sum_ranks)
    from .generic.decoder import GenericDecoder  # imports transformers' models, which takes seconds
    from .generic.products import Arithmetic

    return GenericDecoder(
        checkpoint, Arithmetic(ops, sum_ranks), rank, size, weight_only, ranks.least if ranks else int
    )


def _longrope_limits(config: dict[str, Any]) -> list[int]:
    """Past these, transformers rotates a whole batch otherwise, so one request would change another."""
    key, nested = "original_max_position_embeddings", [each for each in config.values() if isinstance(each, dict)]
    switching = [each for each in nested if each.get("rope_type", each.get("type")) in ("longrope", "su")]
    own = [limit for each in switching if (limit := config.get(key) or each.get(key))]
    return own + [limit for each in nested for limit in _longrope_limits(each)]
