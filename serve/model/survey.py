"""Watches one short forward pass, to learn how a model mixes its tokens."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from fp8_format.discovery.blank import cache_argument
from fp8_format.discovery.products import base
from fp8_format.discovery.watch import layer_lists
from fp8_kernels.operands import Attention

PAGED, _SURVEYED = "fp8kit", "fp8kit_survey"  # with no mask function under its name, transformers builds no mask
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
    """Its text says what our paged attention lacks."""


class Call(NamedTuple):
    """One call of the attention function."""

    module: str
    spec: Attention
    writer: int  # the call whose cache it reads: itself, unless it is given another's keys


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **given: Any) -> Tensor:
    """Stands for a mask, and remembers its window if it is a plain one. Any change to it makes another tensor."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS, dtype=given["dtype"], device=given["device"])
    with contextlib.suppress(IndexError):  # it depends on the tokens
        if _is_causal(mask_function, local_size or 0, mask.device):
            mask.window = local_size or 0
    return mask


for _name in (PAGED, _SURVEYED):
    AttentionInterface.register(_name, lambda *args, **kwargs: _attend.get()(*args, **kwargs))
AttentionMaskInterface.register(_SURVEYED, _mask)


@contextlib.contextmanager
def attending(function: Callable[..., Any]) -> Iterator[None]:
    token = _attend.set(function)
    try:
        yield
    finally:
        _attend.reset(token)


def use_attention(model: Any, name: str) -> None:
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = name


class Survey:
    """Raises Unpackable, or whatever a model raises that is not written for transformers' AttentionInterface."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.calls: list[Call] = []
        self._paths = {module: path for path, module in model.named_modules()}
        self._keys: list[Tensor] = []
        self._running: list[tuple[str, bool]] = []  # modules that take the cache, and if their input is [1, T, ...]
        self._asked: dict[tuple[str, bool], set[str]] = {}  # what each asked of the cache
        ids, lists = torch.arange(_TOKENS, device=device)[None], tuple(layer_lists(model))
        use_attention(model, _SURVEYED)
        with contextlib.ExitStack() as hooks, attending(self._attention):
            for module, path in self._paths.items():
                if path.startswith(lists) and cache_argument(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(lambda *_: self._running.pop() and None))
            cache = {name: self._spy(model.config)} if (name := cache_argument(model)) else {}
            model(input_ids=ids + 10, position_ids=ids, use_cache=True, **cache)
        self.mixers = [path for (path, by_token), asked in self._asked.items() if self._is_mixer(path, by_token, asked)]

    def _is_mixer(self, path: str, by_token: bool, asked: set[str]) -> bool:
        """Whether it keeps a state other than keys and values, such as a recurrent one."""
        attends = any(f"{call.module}.".startswith(f"{path}.") for call in self.calls)
        if attends and asked == {"update"}:
            return False
        if attends or "update" in asked or not by_token:
            raise Unpackable(f"{path} " + ("needs more than keys and values" if attends else "attends in its own way"))
        return True

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        self._running.append((self._paths[module], first.shape[:2] == (1, _TOKENS)))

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
        path, mask = self._paths[module], args[0] if args else kwargs.pop("attention_mask", None)
        odd = [name for name, given in kwargs.items() if name not in _KNOWN and not isinstance(given, bool | None)]
        if odd or args[1:]:
            raise Unpackable(f"{path} passes {', '.join(odd) or 'unnamed arguments'} to its attention")
        window = None if mask is None or mask._version else getattr(base(mask), "window", None)
        if window is None:
            raise Unpackable(f"{path} has a mask that is neither causal nor a sliding window")
        if len(query) != 1 or not query.shape[2] == key.shape[2] == _TOKENS:
            raise Unpackable(f"{path} attends to more than its own tokens")
        (heads, _, width), sinks = query.shape[1:], kwargs.get("s_aux")
        spec = Attention(
            heads=heads,
            kv_heads=key.shape[1],
            head_dim=width,
            scale=float(kwargs.get("scaling") or width**-0.5),
            window=window,
            softcap=float(kwargs.get("softcap") or 0),
            sinks=None if sinks is None else sinks.float().reshape(heads),
            value_dim=value.shape[3] if value.shape[3] != width else 0,
        )
        self._keys += [key, value]
        writer = next(
            index
            for index in range(len(self.calls) + 1)
            if self._keys[2 * index] is key and self._keys[2 * index + 1] is value
        )
        self.calls.append(Call(path, spec, writer))
        return query.new_zeros(1, _TOKENS, heads, value.shape[3]), None


def _is_causal(mask: Callable[..., Tensor], window: int, device: torch.device) -> bool:
    """Tried beyond its window, which a short prompt would never reach. A chunked mask fails at one of two places."""
    query = 2 * window + _TOKENS
    keys, zero = torch.arange(query + 3, device=device), torch.zeros((), dtype=torch.long, device=device)
    expected = (keys <= query) & (keys > query - (window or query + 1))
    return all(torch.equal(mask(zero, zero, zero + query + shift, keys + shift), expected) for shift in (0, 1))
