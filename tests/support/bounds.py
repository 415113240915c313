"""Makes Triton's interpreter refuse any load, store or atomic that is not an element of one of the launch's tensors."""

import contextlib
from unittest import mock

import numpy as np
import torch
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor


def owned(tensor, addresses):
    """Exact: the gaps between strided rows do not count, beyond the zeros that pad a row to 16 columns."""
    if not tensor.numel():
        return np.zeros(addresses.shape, bool)
    offsets = addresses.astype(np.int64) - tensor.data_ptr()
    inside = (offsets >= 0) & (offsets % tensor.itemsize == 0)
    offsets = offsets // tensor.itemsize
    shape = list(tensor.shape)
    if tensor.dim() == 2 and tensor.stride(0) == -(-shape[1] // 16) * 16:
        shape[1] = tensor.stride(0)
    for stride, size in sorted(zip(tensor.stride(), shape, strict=True), reverse=True):
        if stride and size > 1:
            inside &= offsets // stride < size
            offsets = offsets % stride
    return inside & (offsets == 0)


@contextlib.contextmanager
def checked_bounds():
    tensors, builder = [], interpreter.InterpreterBuilder
    prepare, load, store, atomic = (
        interpreter.GridExecutor._init_args_hst,
        builder.create_masked_load,
        builder.create_masked_store,
        builder.create_atomic_rmw,
    )

    def remember(self, args, kwargs):
        # The interpreter turns a descriptor's load into a masked one, so it is checked against the base tensor.
        operands = (each.base if isinstance(each, TensorDescriptor) else each for each in (*args, *kwargs.values()))
        tensors[:] = [each for each in operands if isinstance(each, torch.Tensor)]
        return prepare(self, args, kwargs)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        # One access must stay within one tensor: straying into a neighbour is no better.
        near = (each for each in tensors if addresses.size and each.data_ptr() <= addresses.min())
        if addresses.size and not any(
            owned(each, addresses).all() for each in sorted(near, key=lambda each: -each.data_ptr())
        ):
            raise IndexError("out of bounds")

    def checked_load(self, pointers, mask, *args, **kwargs):
        check(pointers, mask)
        return load(self, pointers, mask, *args, **kwargs)

    def checked_store(self, pointers, value, mask, *args, **kwargs):
        check(pointers, mask)
        return store(self, pointers, value, mask, *args, **kwargs)

    def checked_atomic(self, operation, pointers, value, mask, *args, **kwargs):
        check(pointers, mask)
        return atomic(self, operation, pointers, value, mask, *args, **kwargs)

    with (
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", remember),
        mock.patch.multiple(builder, create_masked_load=checked_load, create_masked_store=checked_store),
        mock.patch.object(builder, "create_atomic_rmw", checked_atomic),
    ):
        yield
