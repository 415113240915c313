"""Keeps fla, causal-conv1d and mamba-ssm to the tensors that they are made for: 16-bit ones on a GPU.

transformers binds each such function to the package when a model's module is imported, and 5.17 then sends it
every tensor. Discovery and the cpu backend pass host tensors, and a verdict's float32 must not depend on a kernel.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_BINDER = "use_kernel_func_from_hub_with_fallback"


def guard_optional_kernels(model: nn.Module) -> None:
    """The functions are globals of transformers' modules, so this holds for every model of the kind from now on."""
    names = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for namespace in (vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")):
        for name, bound in list(namespace.items()):
            if plain := _torch_version(bound):
                namespace[name] = _guarded(bound, plain)


def _torch_version(value: object) -> Callable[..., Any] | None:
    if isinstance(value, nn.Module):  # the package `kernels`, if it is installed, makes a module of the function
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    if inspect.isfunction(value) and value.__code__.co_qualname.startswith(_BINDER):
        return inspect.unwrap(value)
    return None


def _guarded(bound: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    taken = set(inspect.signature(plain).parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(map(_suits_a_kernel, (*args, *kwargs.values()))):
            return bound(*args, **kwargs)
        # Callers also pass options that only the kernel has, and transformers drops them in the same way.
        return plain(*args, **{name: value for name, value in kwargs.items() if name in taken})

    return call


def _suits_a_kernel(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and value.dtype in (torch.bfloat16, torch.float16)
