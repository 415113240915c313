"""Recognises a product with a weight among the torch calls of a model, however its author wrote it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Product(NamedTuple):
    """x . weight^T + bias"""

    x: Tensor  # [..., in], or [experts, tokens, in]
    weight: Tensor  # a view: [out, in], or [experts, out, in]
    bias: Tensor | None


def as_product(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Product | None:
    name = getattr(function, "__name__", "")
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return Product(given["input"], given["weight"], given.get("bias"))
    if name == "addmm" and len(args) == 3 and not kwargs:
        return Product(args[1], args[2].mT, args[0])
    if name in ("matmul", "__matmul__", "mm", "bmm") and len(args) == 2 and args[1].dim() in (2, 3) and not kwargs:
        return Product(args[0], args[1].mT, None)
    return None


def base(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of."""
    return tensor if tensor._base is None else tensor._base


def expert_of(weight: Tensor) -> int:
    """Which matrix of a stack a 2-D view is."""
    return int(weight.storage_offset() - base(weight).storage_offset()) // weight.numel()
