"""Finds the modules that turn positions into cosines and sines, and tabulates them. No kind of RoPE is known here."""

import bisect
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fp8_format.discovery.mixing import Unpackable
from fp8_kernels.operands import Batch

from .calls import Calls

_TOKENS = 7
_CHUNK = 8192  # positions that are tabulated at a time
# Each angle serves two columns. The ways in which a module repeats it: how to undo each, and how to do it.
_LAYOUTS: tuple[tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]], ...] = (
    (lambda x: x[..., : x.shape[-1] // 2], lambda x: torch.cat([x, x], dim=-1)),
    (lambda x: x[..., ::2], lambda x: torch.stack([x, x], dim=-1).flatten(-2)),
    (lambda x: x, lambda x: x),
)


class Rotary:
    """One module, with one choice of its other arguments."""

    def __init__(self, module: nn.Module, args: Any, kwargs: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._forward = module.forward
        self._arguments = args, kwargs
        self._device = device
        self.dtype = dtype  # of its results in the model

    def within(self, length: int, positions: Tensor) -> Tensor:
        """[2, positions, width], in a sequence of this length."""
        self._call(torch.zeros(1, dtype=torch.long))  # some keep the frequencies of the longest sequence so far
        return self._call(torch.cat([positions, torch.tensor([length - 1])]))[:, :-1]

    def at(self, places: Tensor) -> Tensor:
        """[2, tokens, width], from a position on each of several axes: [axes, tokens]."""
        return self._call(places[:, None])

    def sample(self, length: int) -> Tensor:
        return self.within(length, torch.arange(min(length, 2))).cpu()

    def switch(self, length: int) -> int | None:
        """The longest sequence whose angles are a short one's, if those of `length` are not."""
        short = self.sample(2)
        if length <= 2 or torch.equal(self.sample(length), short):
            return None
        return bisect.bisect(range(2, length), False, key=lambda count: not torch.equal(self.sample(count), short)) + 1

    def _call(self, positions: Tensor) -> Tensor:
        def given(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            if argument.is_floating_point():  # it only names the dtype
                return argument.float()
            return positions.to(self._device).expand(*argument.shape[:-1], -1)

        args, kwargs = map_aggregate(self._arguments, given)  # type: ignore[misc]
        return torch.cat(self._forward(*args, **kwargs)).float()


class Rotaries:
    """A model's, and how far they reach.

    Some use other angles for a whole sequence once it is longer than `switch`. If those then stay the same,
    as LongRoPE's do, they follow the short ones in each table, and a sequence that gets there is computed again.
    """

    def __init__(self, model: Any, device: torch.device, length: int) -> None:
        self._device = device
        self._found = _find(model, device)
        rotaries = list(self._found.values())
        switches = {rotary.switch(length) for rotary in rotaries} - {None}
        self.switch: int | None = min(filter(None, switches), default=None)
        self.longest = length  # that the tables serve
        if self.switch and not all(_stays(rotary, self.switch + 1, length) for rotary in rotaries):
            self.longest = self.switch
        self._tables: dict[bytes, Tensor] = {}
        self._makers: dict[int, tuple[Rotary, Callable[[Tensor], Tensor]]] = {}  # by the id of each table

    def forwards(self, calls: Calls, batch: Batch) -> dict[nn.Module, Callable[..., Any]]:
        """Each module's stand-in, which looks this batch's positions up."""
        swapped = {key: (rotary, *self._tabulate(rotary)) for key, rotary in self._found.items()}

        def look_up(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
            rotary, table, repeat = swapped[_key(module, args, kwargs)]
            halves = calls.angles(table, batch).to(rotary.dtype)[None].chunk(2, dim=-1)
            return tuple(map(repeat, halves))

        return {module: partial(look_up, module) for module, _ in self._found}

    def rotations(self, places: Tensor) -> dict[int, Tensor]:
        """By the id of each table: its rows for tokens with these positions, [axes, tokens]."""
        if self.switch and self.switch < self.longest:
            raise Unpackable("its rotation has several axes, and changes with a sequence's length")
        return {
            table: fold(rotary.at(places)).transpose(0, 1).flatten(1).contiguous()
            for table, (rotary, fold) in self._makers.items()
        }

    def _tabulate(self, rotary: Rotary) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """[rows, 2 * angles]: cosines, then sines. Modules that agree share one."""
        lengths = sorted({self.switch or self.longest, self.longest})
        samples = torch.cat([rotary.within(length, torch.tensor([length // 2, length - 1])) for length in lengths])
        fold, repeat = next(layout for layout in _LAYOUTS if torch.equal(layout[1](layout[0](samples)), samples))
        key = samples.cpu().numpy().tobytes()
        if key not in self._tables:
            self._tables[key] = self._table(rotary, fold, lengths, 2 * fold(samples).shape[-1])
            self._makers[id(self._tables[key])] = rotary, fold
        return self._tables[key], repeat

    def _table(self, rotary: Rotary, fold: Callable[[Tensor], Tensor], lengths: list[int], width: int) -> Tensor:
        table = torch.empty(sum(lengths), width, dtype=torch.float32, device=self._device)
        for length, rows in zip(lengths, table.split(lengths), strict=True):
            for positions, chunk in zip(torch.arange(length).split(_CHUNK), rows.split(_CHUNK), strict=True):
                chunk.copy_(fold(rotary.within(length, positions)).transpose(0, 1).flatten(1))
        return table


def _stays(rotary: Rotary, first: int, last: int) -> bool:
    return torch.equal(rotary.sample(first), rotary.sample(last))


def _key(module: nn.Module, args: Any, kwargs: Any) -> tuple[nn.Module, str]:
    return module, repr([value for value in (*args, *kwargs.values()) if not isinstance(value, Tensor)])


def _find(model: Any, device: torch.device) -> dict[tuple[nn.Module, str], Rotary]:
    """Those with no weights that are given the positions, and return two tensors with a row for each."""
    found = {}
    positions = torch.arange(_TOKENS, device=device)

    def watch(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
        if len(integers) != 1 or integers[0].shape[-1:] != (_TOKENS,) or not (integers[0] == positions).all():
            return
        if isinstance(output, tuple) and len(output) == 2 and all(map(_has_a_row_for_each, output)):
            found[_key(module, args, kwargs)] = Rotary(module, args, kwargs, output[0].dtype, device)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if next(module.parameters(), None) is None:
                hooks.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        model(input_ids=positions[None] + 10, use_cache=False)
    return found


def _has_a_row_for_each(output: Any) -> bool:
    return isinstance(output, Tensor) and output.is_floating_point() and output.shape[:-1] == (1, _TOKENS)
