"""How a model mixes its tokens: each attention call's constants and cache, and each recurrent state.

It is one more pass of the weightless model, with our function behind transformers' AttentionInterface. The watch
cannot learn this on its own passes: it must also run the models that fail with anything but their own attention.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from ..errors import first_line
from .blank import cache_argument, lending, use_attention
from .products import base
from .recurrent import recurring
from .watch import Weightless, layer_lists

_UNMASKED = "fp8kit"  # with no mask function under its name, transformers builds no mask
_WATCHED = "fp8kit_watched"
_TOKENS = 13
_LENGTH = "get_seq_length"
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


class Expansion(NamedTuple):
    """What latent attention makes of its latent: for each head, the part of a key that is not rotated, and a value."""

    key_dim: int
    value_dim: int


class AttentionCall(NamedTuple):
    """In latent attention there is one KV head, whose key is the rotated part and whose value is the latent."""

    module: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int  # 0 for full attention
    chunked: bool  # the window starts again at each multiple of its length
    softcap: float  # 0 for none
    sinks: str | None  # the parameter with one more logit for each head
    writer: int  # the call whose cache it reads: itself, unless it is given another's keys
    expansion: Expansion | None


class StateCall(NamedTuple):
    shape: tuple[int, ...]  # of one sequence's state. A recurrence's first axis is its heads
    key_heads: int = 0  # 0 for a convolution


class Mixing(NamedTuple):
    calls: tuple[AttentionCall, ...] = ()  # in the order that they run
    mixers: tuple[str, ...] = ()  # the recurrent modules
    states: tuple[StateCall, ...] = ()  # their ops, in the order that they run
    counters: tuple[str, ...] = ()  # attention modules that take their tokens' positions from the cache's length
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


def unexpanded(modules: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
    """For a while, these latent modules attend to the rotated part as their keys, and the latent as their values."""
    return lending("expand_kv", dict.fromkeys(modules, lambda latent, rotated: (rotated, latent)))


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
        """With a cache, to see who asks what of it. Then without, as the model will be served."""
        model = self._model
        lists, argument = tuple(layer_lists(model)), cache_argument(model)
        with contextlib.ExitStack() as hooks:
            for module, path in self._paths.items():
                if path.startswith(lists) and cache_argument(module):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            self._forward(use_cache=True, **({argument: self._spy(model.config)} if argument else {}))
        mixers = tuple(path for (path, by_token), asked in self._asked.items() if self._is_mixer(path, by_token, asked))
        counters = tuple(path for (path, _), asked in self._asked.items() if _LENGTH in asked and path not in mixers)
        states = _StateWatcher()
        if mixers:
            with recurring(model, mixers, states):
                self._forward(use_cache=False)
            if not states.calls:
                raise Unpackable(f"{mixers[0]} keeps a state in its own way")
        elif not self._calls:
            raise Unpackable("it attends in its own way")
        return Mixing(tuple(self._calls), mixers, tuple(states.calls), counters)

    def _forward(self, **options: Any) -> None:
        self._calls, self._cached = [], []
        ids = torch.arange(_TOKENS)[None]
        latent = [module for module in self._paths if hasattr(module, "expand_kv")]
        with attending(self._model, self._attention, _WATCHED), unexpanded(latent), Weightless():
            self._model(input_ids=ids + 10, position_ids=ids, **options)

    def _is_mixer(self, path: str, by_token: bool, asked: set[str]) -> bool:
        attends = any(f"{call.module}.".startswith(f"{path}.") for call in self._calls)
        if attends and asked - {_LENGTH} != {"update"}:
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

            def get_seq_length(self, *_args: Any, **_kwargs: Any) -> int:
                return 0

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
            raise Unpackable(f"{path} has a mask that is neither causal, a sliding window nor chunks")
        if len(query) != 1 or not query.shape[2] == key.shape[2] == _TOKENS:
            raise Unpackable(f"{path} attends to more than its own tokens")
        sinks = kwargs.get("s_aux")
        if sinks is not None and base(sinks) not in self._parameters:
            raise Unpackable(f"{path} computes its attention sinks")
        self._cached.append((key, value))
        heads, _, width = query.shape[1:]
        expansion = _expansion(module, key, value)
        call = AttentionCall(
            module=path,
            heads=heads,
            kv_heads=key.shape[1],
            head_dim=key.shape[3],
            value_dim=value.shape[3],
            scale=float(kwargs.get("scaling") or width**-0.5),
            window=window[0],
            chunked=window[1],
            softcap=float(kwargs.get("softcap") or 0),
            sinks=None if sinks is None else self._parameters[base(sinks)],
            writer=next(index for index, pair in enumerate(self._cached) if pair[0] is key and pair[1] is value),
            expansion=expansion,
        )
        self._calls.append(call)
        return query.new_zeros(1, _TOKENS, heads, (expansion or call).value_dim), None


class _StateWatcher:
    def __init__(self) -> None:
        self.calls: list[StateCall] = []

    def convolve(self, x: Tensor, taps: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        self.calls.append(StateCall((len(taps) - 1, x.shape[1])))
        return x.clone()

    def recur(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, delta: bool, normalise: bool = False
    ) -> Tensor:
        self.calls.append(StateCall((v.shape[1], k.shape[2], v.shape[2]), k.shape[1]))
        return v.contiguous()


def _expansion(module: Any, rotated: Tensor, latent: Tensor) -> Expansion | None:
    if not hasattr(module, "expand_kv"):
        return None
    keys, values = type(module).expand_kv(module, latent, rotated)
    return Expansion(keys.shape[3] - rotated.shape[3], values.shape[3])


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **given: Any) -> Tensor:
    """Stands for a mask, and remembers its window if it is a plain one. Any change to it makes another tensor."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS, dtype=given["dtype"])
    with contextlib.suppress(IndexError), _Prolonged():  # it depends on the tokens
        for chunked in (False, True):
            if _is_causal(mask_function, local_size or 0, chunked):
                mask.window = local_size or 0, chunked
                break
    return mask


class _Prolonged(TorchFunctionMode):
    """A table that says the same of each of the trial's tokens, as that none is an image's, says so of later ones."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and args[0].shape == (1, _TOKENS) and len(args[0].unique()) == 1:
            args = args[0], tree_map_only(Tensor, torch.zeros_like, args[1])
        return function(*args, **kwargs or {})


def _is_causal(mask: Callable[..., Tensor], window: int, chunked: bool) -> bool:
    """Tried beyond its window, which a short prompt would never reach. At one of two places a chunk is no window."""
    zero = torch.zeros((), dtype=torch.long)
    for query in (2 * window + _TOKENS, 2 * window + _TOKENS + 1):
        keys = torch.arange(query + 3)
        expected = keys <= query
        if window:
            expected &= keys // window == query // window if chunked else keys > query - window
        if not torch.equal(mask(zero, zero, zero + query, keys), expected):
            return False
    return True


for _name in (_UNMASKED, _WATCHED):
    AttentionInterface.register(_name, lambda *args, **kwargs: _attend.get()(*args, **kwargs))
AttentionMaskInterface.register(_WATCHED, _mask)
