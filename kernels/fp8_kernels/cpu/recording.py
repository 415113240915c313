"""Records a step as our C calls and the torch ops between them, to repeat it on the same addresses."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .calls import Arguments
from .library import Library
from .memory import Pool

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


class _Mode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports torch's compiler, which takes seconds


class Recording(_Mode):
    """Every result lies in `pool`. None is held, so a result that the step drops makes room for a later one."""

    def __init__(self, library: Library, pool: Pool) -> None:
        super().__init__()
        self._library, self._pool = library, pool
        self._program: list[Callable[[], object]] = []
        self._calls: list[bytes] = []  # since the last torch op
        self._operands: list[Tensor] = []  # from outside the pool: the calls hold only their addresses

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        with _RefusingExports(), self:
            result = step()
        self._join_calls()

        @torch.inference_mode()  # the one mode that may write to tensors that were made in either
        def replay() -> Tensor:
            for action in self._program:
                action()
            return result

        return replay

    def add_call(self, call: bytes, arguments: Arguments) -> None:
        self._calls.append(call)
        self._operands += [x for x in arguments.values() if isinstance(x, Tensor) and not self._pool.holds(x)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(_COMPOSITE):  # these arrive whole under inference mode
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        if _reads_values(op, args, kwargs):
            raise _host_read(op)
        if op is aten.lift_fresh.default:  # a literal, which the step may go on to overwrite
            op = aten.clone.default
        result = op(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return result
        makes_tensors = any(_is_new(out, (args, kwargs)) for out in _tensors(result))
        if makes_tensors and op._schema.is_mutable:
            raise RuntimeError(f"the step cannot be recorded: {op} both writes to an operand and makes a tensor")
        if makes_tensors:
            result = tree_map_only(Tensor, self._moved_to_pool, result)
            if op.overloadpacket not in _ALLOCATIONS:
                self._add(_writing_into(self._unheld(result), op, self._unheld(args), self._unheld(kwargs)))
        elif op.namespace == "c10d":  # their schemas do not say that they write
            self._add(partial(_communicate, op, self._unheld(args), self._unheld(kwargs)))
        elif op._schema.is_mutable or not op._schema.returns:  # any other is a view
            self._add(partial(op._op, *self._unheld(args), **self._unheld(kwargs)))
        return result

    def _moved_to_pool(self, tensor: Tensor) -> Tensor:
        span = tensor.untyped_storage().nbytes() // tensor.itemsize
        return self._pool.empty((span,), tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def _unheld(self, tree: Any) -> Any:
        return tree_map_only(Tensor, self._pool.alias, tree)

    def _add(self, action: Callable[[], object]) -> None:
        self._join_calls()
        self._program.append(action)

    def _join_calls(self) -> None:
        if self._calls:
            self._program.append(partial(self._library.run, b"".join(self._calls)))
            self._calls = []


class _Listener(_Mode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[OpOverload] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


class _RefusingExports(TorchFunctionMode):
    """These read a tensor without passing through the dispatcher."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise _host_read(function.__name__)
        return function(*args, **(kwargs or {}))


def _host_read(op: object) -> RuntimeError:
    return RuntimeError(f"the step cannot be recorded: it reads a tensor's values on the host, in {op}")


def _reads_values(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Whether the op returns a tensor's value as a number or as a shape."""
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_new(out: Tensor, inputs: Any) -> bool:
    return all(out.untyped_storage() is not x.untyped_storage() for x in _tensors(inputs))


def _communicate(op: OpOverload, args: Any, kwargs: Any) -> None:
    """A collective only starts its work, and the step's own wait is not an op."""
    tree_leaves(op(*args, **kwargs))[-1].wait()


def _writing_into(result: Any, op: OpOverload, args: Any, kwargs: Any) -> Callable[[], object]:
    """A function that runs the op again, and leaves its outputs in `result`."""
    if op in (aten.clone.default, aten._to_copy.default):
        return partial(result.copy_, args[0])
    if variant := _out_variant(op):
        names = [argument.name for argument in variant._schema.arguments if argument.is_out]
        outs = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        if all(out is not None for out in outs.values()):
            return _through_binding(variant, args, kwargs, result) or partial(variant._op, *args, **kwargs, **outs)
    targets = _tensors(result)

    def run_and_copy() -> None:
        fresh = op(*args, **kwargs)
        for target, values in zip(targets, [fresh] if isinstance(fresh, Tensor) else _tensors(fresh), strict=True):
            target.copy_(values)

    return run_and_copy


def _through_binding(variant: OpOverload, args: Any, kwargs: Any, out: Any) -> Callable[[], object] | None:
    """torch's function of the same name parses its arguments several times faster. It serves if it is the same op."""
    try:
        action = partial(getattr(torch, variant.overloadpacket.__name__), *args, **kwargs, out=out)
        with _Listener() as listener:
            action()
    except (AttributeError, TypeError):  # there is none, or it takes other arguments
        return None
    return action if listener.ops == [variant] else None


@cache
def _out_variant(op: OpOverload) -> OpOverload | None:
    """The overload that takes the same arguments, and a tensor for each output."""
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments]
    for name in op.overloadpacket.overloads():
        variant: OpOverload = getattr(op.overloadpacket, name)
        inputs = [(argument.name, str(argument.type)) for argument in variant._schema.arguments if not argument.is_out]
        if inputs == wanted and len(variant._schema.arguments) == len(wanted) + len(op._schema.returns):
            return variant
    return None
