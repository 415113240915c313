"""How a model mixes its tokens: each attention call's constants and cache, and the modules that keep other state.

It is one more pass of the weightless model, with our function behind transformers' AttentionInterface. The watch
cannot learn this on its own passes: it must also run the models that fail with anything but their own attention.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from ..errors import first_line
from .blank import cache_argument, use_attention
from .products import base
from .watch import Weightless, layer_lists

_UNMASKED = "fp8kit"  # with no mask function under its name, transformers builds no mask
_WATCHED = "fp8kit_watched"
_TOKENS = 13
_attend: ContextVar[Callable[..., Any]] = ContextVar("attend")
# Arguments of transformers' attention functions that are honoured, or that its eager attention ignores too.
_KNOWN = {
    "scaling",
    "softcap",
    "s_aux",
    "sliding_window",
    "dropout",
    "position_ids",
    "cache_position",
    "logits_to_keep",
}


class Unpackable(Exception):
    """Its text says why a step's sequences cannot share one row of tokens."""


class AttentionCall(NamedTuple):
    module: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int  # 0 for full attention
    softcap: float  # 0 for none
    sinks: str | None  # the parameter with one more logit for each head
    writer: int  # the call whose cache it reads: itself, unless it is given another's keys


class Mixing(NamedTuple):
    calls: tuple[AttentionCall, ...] = ()  # in the order that they run
    mixers: tuple[str, ...] = ()  # modules with a state other than keys and values, such as a recurrent one
    unpackable: str | None = None  # why paged attention cannot serve it. The others are then empty


@contextlib.contextmanager
def attending(model: Any, function: Callable[..., Any], implementation: str = _UNMASKED) -> Iterator[None]:
    """Makes `function` the model's attention for a while."""
    token = _attend.set(function)
    use_attention(model, implementation)
    try:
        yield
    finally:
        use_attention(model, "eager")
        _attend.reset(token)


def watch_mixing(model: Any) -> Mixing:
    """`model` has been through the watch, so only its matrices are missing."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _MixingWatcher(model).run()
    except Unpackable as reason:
        return Mixing(unpackable=str(reason))
    except Exception as error:  # a model that was not written for the interface fails in any way
        return Mixing(unpackable=f"a trial failed with {type(error).__name__}: {first_line(error)[:200]}")


class _MixingWatcher:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._calls: list[AttentionCall] = []
        self._paths = {module: path for path, module in model.named_modules()}
        self._parameters = {parameter: name for name, parameter in model.named_parameters()}
        self._cached: list[tuple[Tensor, Tensor]] = []  # each call's keys and values
        self._running: list[tuple[str, bool]] = []  # modules that take the cache, and if their input is [1, T, ...]
        self._asked: dict[tuple[str, bool], set[str]] = {}  # what each asked of the cache

    def run(self) -> Mixing:
        model = self._model
        ids, lists = torch.arange(_TOKENS)[None], tuple(layer_lists(model))
        argument = cache_argument(model)
        cache = {argument: self._spy(model.config)} if argument else {}
        with contextlib.ExitStack() as hooks, attending(model, self._attention, _WATCHED):
            for module, path in self._paths.items():
                if path.startswith(lists) and cache_argument(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            with Weightless():
                model(input_ids=ids + 10, position_ids=ids, use_cache=True, **cache)
        mixers = [path for (path, by_token), asked in self._asked.items() if self._is_mixer(path, by_token, asked)]
        if not self._calls and not mixers:
            raise Unpackable("it attends in its own way")
        return Mixing(tuple(self._calls), tuple(mixers))

    def _is_mixer(self, path: str, by_token: bool, asked: set[str]) -> bool:
        attends = any(f"{call.module}.".startswith(f"{path}.") for call in self._calls)
        if attends and asked != {"update"}:
            raise Unpackable(f"{path} needs more than keys and values")
        if not attends and ("update" in asked or not by_token):
            raise Unpackable(f"{path} attends in its own way")
        return not attends

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        self._running.append((self._paths[module], first.shape[:2] == (1, _TOKENS)))

    def _leave(self, *_call: Any) -> None:
        self._running.pop()

    def _spy(self, config: Any) -> DynamicCache:
        running, asked = self._running, self._asked

        class Spy(DynamicCache):
            def __getattribute__(self, name: str) -> Any:
                if running and not name.startswith("__"):
                    asked.setdefault(running[-1], set()).add(name)
                return super().__getattribute__(name)

            def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
                return keys, values

        return Spy(config=config)

    def _attention(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        path = self._paths[module]
        mask = args[0] if args else kwargs.pop("attention_mask", None)
        odd = [name for name, given in kwargs.items() if name not in _KNOWN and not isinstance(given, bool | None)]
        if odd or args[1:]:
            raise Unpackable(f"{path} passes {', '.join(odd) or 'unnamed arguments'} to its attention")
        window = None if mask is None or mask._version else getattr(base(mask), "window", None)
        if window is None:
            raise Unpackable(f"{path} has a mask that is neither causal nor a sliding window")
        if len(query) != 1 or not query.shape[2] == key.shape[2] == _TOKENS:
            raise Unpackable(f"{path} attends to more than its own tokens")
        sinks = kwargs.get("s_aux")
        if sinks is not None and base(sinks) not in self._parameters:
            raise Unpackable(f"{path} computes its attention sinks")
        self._cached.append((key, value))
        heads, _, width = query.shape[1:]
        call = AttentionCall(
            module=path,
            heads=heads,
            kv_heads=key.shape[1],
            head_dim=width,
            value_dim=value.shape[3],
            scale=float(kwargs.get("scaling") or width**-0.5),
            window=window,
            softcap=float(kwargs.get("softcap") or 0),
            sinks=None if sinks is None else self._parameters[base(sinks)],
            writer=next(index for index, pair in enumerate(self._cached) if pair[0] is key and pair[1] is value),
        )
        self._calls.append(call)
        return query.new_zeros(1, _TOKENS, heads, call.value_dim), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **given: Any) -> Tensor:
    """Stands for a mask, and remembers its window if it is a plain one. Any change to it makes another tensor."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS, dtype=given["dtype"])
    with contextlib.suppress(IndexError):  # it depends on the tokens
        if _is_causal(mask_function, local_size or 0):
            mask.window = local_size or 0
    return mask


def _is_causal(mask: Callable[..., Tensor], window: int) -> bool:
    """Tried beyond its window, which a short prompt would never reach. A chunked mask fails at one of two places."""
    query = 2 * window + _TOKENS
    keys, zero = torch.arange(query + 3), torch.zeros((), dtype=torch.long)
    expected = (keys <= query) & (keys > query - (window or query + 1))
    return all(torch.equal(mask(zero, zero, zero + query + shift, keys + shift), expected) for shift in (0, 1))


for _name in (_UNMASKED, _WATCHED):
    AttentionInterface.register(_name, lambda *args, **kwargs: _attend.get()(*args, **kwargs))
AttentionMaskInterface.register(_WATCHED, _mask)
