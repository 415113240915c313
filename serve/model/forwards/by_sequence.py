"""The slowest way to run a model, which suits nearly any."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from fp8_format.discovery.blank import cache_argument
from fp8_format.discovery.mixing import Unpackable
from fp8_kernels.operands import Batch

from ..caches import Caches, CacheSpec
from .base import selecting
from .states import States


class BySequence:
    """The whole model once for each sequence, with transformers' own attention and cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache_name = cache_argument(model) or ""
        if not self._cache_name:
            raise Unpackable("its forward takes no cache")
        self.caches = CacheSpec()
        self._states = States(*_attention_sizes(model.config.get_text_config()))
        self.states: States | None = self._states

    def __call__(self, batch: Batch, caches: Caches, wanted: Tensor | None, out: Tensor | None = None) -> Tensor:
        states = self._states
        states.begin(batch)
        logits = []
        for row, run in states.runs:
            own = None if wanted is None else wanted[(run.start <= wanted) & (wanted < run.stop)] - run.start
            cache = {self._cache_name: states.caches.get(row)}
            with selecting(self._model, own):
                output = self._model(input_ids=batch.tokens[None, run].long(), use_cache=True, **cache)
            found = (value for name, value in output.items() if isinstance(value, Cache) or name == self._cache_name)
            states.caches[row] = next(found, None)
            logits.append(output.logits[0])
        return torch.cat(logits)


def _attention_sizes(config: Any) -> tuple[int, int]:
    """As `States` takes them. By the config's names, since this model's attention could not be observed."""
    sizes = {name: value for name, value in config.to_dict().items() if type(value) is int}
    heads = max((value for name, value in sizes.items() if name.endswith(("heads", "n_head"))), default=1)
    head_dim = max((value for name, value in sizes.items() if name.endswith("head_dim")), default=0)
    width = getattr(config, "num_attention_heads", heads) * head_dim  # an indexer's heads share one key
    return heads, max(width, getattr(config, "hidden_size", 0))
