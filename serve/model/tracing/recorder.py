"""Records one forward pass: our calls, and the torch ops between them, with every write turned into a new value."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from fp8_format.discovery.mixing import Unpackable

aten = torch.ops.aten
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Ref:
    """Stands for the result of an earlier record."""

    index: int


@dataclass
class TracedCall:
    function: Callable[..., Any] | None  # None for an input
    args: Any
    kwargs: Any
    result: Any  # for its shape. It is kept alive, so that no id is used twice
    varies: bool  # with the tokens


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.records: list[TracedCall] = []
        self._refs: dict[int, Ref | None] = {}  # by id; None once it has been written through another view
        self._views: dict[int, list[Tensor]] = {}  # by storage
        self._slices: dict[int, tuple[Any, ...]] = {}  # by id: the arguments that cut it from a tensor
        self._paused = False
        for value in inputs:
            self._note(TracedCall(None, (), {}, value, True))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def record(self, function: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Notes a call of `function`, for which `run` stands now."""
        if self._paused:
            return run(*args, **kwargs)
        with self.paused():
            result = run(*args, **kwargs)
            self._add(function, args, kwargs, result)
        return result

    def ref(self, value: Any) -> Any:
        """A tensor that no record has made is a constant, and stands for itself."""
        if id(value) not in self._refs:
            return value
        if self._refs[id(value)] is None:
            raise Unpackable("it writes to a tensor through a view")
        return self._refs[id(value)]

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        if _READS.intersection(op.tags) and not _indexes_by_numbers(op, args):
            if self._refer((args, kwargs))[1]:
                raise Unpackable("it reads a tensor's values on the host")
            if torch.Tag.data_dependent_output in op.tags:
                return op(*args, **kwargs)
        if op is aten.as_strided.default:
            raise Unpackable("it relies on a tensor's layout")
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        return self._run(op, *args, **kwargs)

    def _run(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        self._add(op, args, kwargs, result)
        if op is aten.slice.Tensor and args[4:] in ((), (1,)):
            self._slices[id(result)] = args
        return result

    def _write(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """Records the op that gives the same values in a new tensor."""
        target, name = args[0], op.overloadpacket.__name__
        pure = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
        if pure is None or id(target) not in self._refs or torch.Tag.inplace_view in op.tags:
            raise Unpackable(f"it changes a tensor with {name}")
        if op is aten.copy_.default and id(target) in self._slices:
            value = self._run(aten.expand.default, args[1], list(target.shape))
        else:
            value = self._run(pure, *args, **kwargs)
        if value.dtype != target.dtype:
            value = self._run(aten._to_copy.default, value, dtype=target.dtype)
        updated = self._updated(target, value)
        for view in self._views[target.untyped_storage()._cdata]:
            self._refs[id(view)] = updated.get(id(view))
        return op(*args, **kwargs)

    def _updated(self, target: Tensor, value: Tensor) -> dict[int, Ref]:
        """What it now stands for, and likewise each tensor of which it is a slice."""
        updated = {id(target): self.ref(value)}
        if id(target) in self._slices:
            whole, dim, start, *_ = (*self._slices[id(target)], 0, 0)
            first = range(whole.shape[dim])[start:].start
            last = first + target.shape[dim]
            parts = [value]
            if first:
                parts.insert(0, self._run(aten.slice.Tensor, whole, dim, 0, first))
            if last < whole.shape[dim]:
                parts.append(self._run(aten.slice.Tensor, whole, dim, last))
            updated |= self._updated(whole, self._run(aten.cat.default, parts, dim) if len(parts) > 1 else value)
        return updated

    def _add(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        (referred, named), varies = self._refer((args, kwargs))
        ref = self._note(TracedCall(function, referred, named, result, varies))
        if type(result) in (tuple, list):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._note(TracedCall(operator.getitem, (ref, index), {}, item, varies))

    def _note(self, record: TracedCall) -> Ref:
        ref = self._refs[id(record.result)] = Ref(len(self.records))
        self.records.append(record)
        if isinstance(record.result, Tensor):
            self._views.setdefault(record.result.untyped_storage()._cdata, []).append(record.result)
        return ref

    def _refer(self, arguments: Any) -> tuple[Any, bool]:
        """Arguments with Refs in place of results, and whether any of those varies."""
        refs = []

        def refer(value: Any) -> Any:
            if isinstance(value := self.ref(value), Ref):
                refs.append(value)
            return value

        args, kwargs = arguments
        args = tuple(map(self.ref, args))  # first, since a result may itself be a tuple
        referred = map_aggregate((args, kwargs), refer)
        return referred, any(self.records[ref.index].varies for ref in refs)


def _indexes_by_numbers(op: Any, args: Any) -> bool:
    """Only a mask gives a shape that depends on values."""
    return op is aten.index.Tensor and all(index is None or index.dtype != torch.bool for index in args[1])
