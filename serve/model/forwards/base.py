"""What every way to run a model has in common."""

import contextlib
from typing import Any, Protocol

from torch import Tensor

from fp8_kernels.operands import Batch

from ..caches import Caches, CacheSpec
from .states import States


class Forward(Protocol):
    caches: CacheSpec
    states: States | None  # what it keeps for each sequence, if it does not use our caches

    def __call__(self, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        """The logits of the `wanted` rows, or of all. They may or may not be in `out`."""


def selecting(model: Any, wanted: Tensor | None) -> contextlib.AbstractContextManager[Any]:
    """Only these rows reach the head."""
    if wanted is None:
        return contextlib.nullcontext()
    return model.get_output_embeddings().register_forward_pre_hook(lambda _head, args: (args[0][:, wanted],))
