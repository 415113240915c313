"""Stand-ins for experts that are all given every token, with zeros for those that the router did not choose.

The plain forward finds the chosen rows on the host. A trace cannot, but each token has a fixed number of them.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from ..calls import Calls
from ..modules import Intercepted


def expert_forwards(model: Any, calls: Calls, tokens: int) -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {}
    for module in model.modules():
        own = vars(module).get("forward")
        if isinstance(own, Intercepted) and own.stacks:
            found[module] = partial(_forward, module, own, calls, tokens)
    return found


def _forward(module: Any, own: Intercepted, calls: Calls, tokens: int, *args: Any, **kwargs: Any) -> Any:
    _, experts = next(iter(own.stacks.values()))
    x = args[0] if len(args) == 1 and not kwargs else None
    if not isinstance(x, Tensor) or x.shape[:-1] != (experts * tokens,):
        return own(*args, **kwargs)
    by_token = x.view(experts, tokens, -1).transpose(0, 1)
    with calls.tracer.paused():
        top_k = int(by_token.any(dim=2).sum(dim=1).max())
    sizes, chosen = by_token.abs().amax(dim=2).topk(top_k)
    routing = calls.sort_pairs(chosen, sizes, experts)  # nothing combines by its weights
    pairs = by_token.gather(1, _across(chosen, x.shape[1])).flatten(0, 1)
    with _as_one_expert(module, own, calls):
        y = own.routed(routing, pairs)
    results = y.new_zeros(experts, tokens, y.shape[1]).transpose(0, 1)
    results = results.scatter(1, _across(chosen, y.shape[1]), y.view(tokens, top_k, -1))
    return results.transpose(0, 1).flatten(0, 1)


@contextlib.contextmanager
def _as_one_expert(module: Any, own: Intercepted, calls: Calls) -> Iterator[None]:
    """The module shares its rows out by its stacks' shapes, so now it leaves them together."""
    stacks = {name: stack for name, stack in module._parameters.items() if id(stack) in own.stacks}
    with calls.tracer.paused():
        module._parameters.update({name: stack[:1] for name, stack in stacks.items()})
    try:
        yield
    finally:
        module._parameters.update(stacks)


def _across(chosen: Tensor, width: int) -> Tensor:
    return chosen[..., None].expand(-1, -1, width)
