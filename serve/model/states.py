"""What each running sequence keeps outside the paged cache: transformers' own cache, with its recurrent states."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fp8_format.discovery.blank import cache_argument
from fp8_kernels.operands import Batch, pieces

_PADDING = -1


class Run(NamedTuple):
    row: int
    tokens: slice  # of the batch


class States:
    def __init__(self, attends: bool) -> None:
        """`attends` if transformers' own attention reads them, whose working memory grows with the context."""
        self._attends = attends
        self.caches: dict[int, Any] = {}  # by the sequence's row
        self.runs: list[Run] = []  # of the step that is being computed
        self.stepwise = False  # some models can go on from a state only one token at a time

    def begin(self, batch: Batch) -> None:
        """A sequence at position 0 starts afresh. Padding counts as one more."""
        starts, positions = batch.starts.tolist(), batch.positions.tolist()
        runs = zip([*batch.table_rows.tolist(), _PADDING], starts, [*starts[1:], len(positions)], strict=True)
        self.runs = []
        for row, start, end in (run for run in runs if run[1] < run[2]):
            if fresh := row == _PADDING or not positions[start]:
                self.caches.pop(row, None)
            if not self.stepwise:
                context = positions[end - 1] + 1 if self._attends else 0
                parts = pieces(start, end, context)
            elif fresh:
                parts = [slice(start, end)]
            else:
                parts = [slice(token, token + 1) for token in range(start, end)]
            self.runs += [Run(row, tokens) for tokens in parts]

    def retain(self, rows: Iterable[int]) -> None:
        self.caches = {row: self.caches[row] for row in rows if row in self.caches}

    def by_sequence(self, module: Any, new_cache: Callable[[], Any]) -> Callable[..., Any]:
        """A forward for a mixer, which takes [1, tokens, ...]: it runs once for each sequence, on that one's cache."""
        forward, name = module.forward, str(cache_argument(module))
        signature = inspect.signature(forward)

        def each(run: Run, args: Any, kwargs: Any) -> Any:
            shape = (1, self.runs[-1].tokens.stop)
            args, kwargs = tree_map_only(
                Tensor, lambda x: x[:, run.tokens] if x.shape[:2] == shape else x, (args, kwargs)
            )
            if run.row not in self.caches:
                self.caches[run.row] = new_cache()
            bound = signature.bind(*args, **kwargs)
            bound.arguments[name] = self.caches[run.row]
            return forward(*bound.args, **bound.kwargs)

        def all_in_turn(*args: Any, **kwargs: Any) -> Any:
            outputs = [each(run, args, kwargs) for run in self.runs]
            if isinstance(outputs[0], Tensor):
                return torch.cat(outputs, dim=1)
            return torch.cat([output[0] for output in outputs], dim=1), *outputs[0][1:]

        return all_in_turn


def nbytes(value: Any) -> int:
    """Of the tensors in a cache, whatever its class."""
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(map(nbytes, value))
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return 0 if callable(value) else sum(map(nbytes, fields.values()))
