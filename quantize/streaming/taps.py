"""Steps into a layer's products with its weights, whichever module or function makes them."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8_format.discovery.products import Product, as_product, base, expert_of
from fp8_format.models.inventory import Gemm, Group

Tap = Callable[[Group, Product], Tensor | None]  # it may return the result, in place of the model's own


class Taps(TorchFunctionMode):
    def __init__(self, weights: Iterable[tuple[Tensor, Gemm]], tap: Tap) -> None:
        super().__init__()
        self._gemms, self._tap = {id(weight): gemm for weight, gemm in weights}, tap

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        product = as_product(function, args, kwargs := kwargs or {})
        if product and (gemm := self._gemms.get(id(base(product.weight)))) and product.x.numel():
            if product.weight.dim() == 3:
                return self._every_expert(gemm, product.x, product.weight)
            result = self._tap(gemm.groups[expert_of(product.weight) if gemm.routed else 0], product)
            if result is not None:
                return result
        return function(*args, **kwargs)

    def _every_expert(self, gemm: Gemm, x: Tensor, weights: Tensor) -> Tensor:
        """Some models give each expert all the tokens, with zeros for those that did not choose it."""
        y = x.new_zeros(*x.shape[:2], weights.shape[1])
        for index, (group, rows, weight) in enumerate(zip(gemm.groups, x, weights, strict=True)):
            if (chosen := rows.any(dim=1)).any():
                result = self._tap(group, Product(rows[chosen], weight, None))
                y[index, chosen] = rows[chosen] @ weight.T if result is None else result
        return y
