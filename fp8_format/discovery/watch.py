"""Runs a few tokens through a model that has no weights, and notes what it does with each matrix.

Matrices stay on the meta device, and a product with one gives random numbers. All else is real, so the
model's own control flow runs, routing included, at any size in a moment.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from .blank import cache_argument
from .products import Product, as_product, base

_TOKENS = torch.arange(5, 9)[None]
_CHOICES = ("topk", "argmax", "one_hot")


@dataclass(frozen=True)
class Use:
    """A parameter's first product."""

    module: str  # the innermost that was running
    layer: str  # empty outside the layers
    input: object  # equal for products that read the same values
    rows: int
    columns: int
    transposed: bool  # in memory it is [in, out]
    routed: bool  # a choice came before it in its layer
    norm: str | None  # the module with a weight per column that made its input
    maker: str | None  # the parameter whose last outputs, times something, are its input


@dataclass
class Seen:
    """Parameters and modules are named as in memory."""

    uses: dict[str, Use] = field(default_factory=dict)  # in the order that they ran
    read_directly: set[str] = field(default_factory=set)  # other than by its own module's product
    sections: dict[str, set[range]] = field(default_factory=lambda: defaultdict(set))  # its outputs are cut into
    looked_up: set[str] = field(default_factory=set)
    choosers: set[str] = field(default_factory=set)  # their outputs decide a top-k
    cached: set[str] = field(default_factory=set)  # their outputs are keys or values
    attentions: dict[str, int] = field(default_factory=dict)  # with their KV heads; 0 if values are not kept apart
    lenders: dict[str, str] = field(default_factory=dict)  # for an attention module, the one whose keys it reads
    chained: bool = True  # each layer took the output of the one before, and nothing else that a layer had made
    called: Counter[str] = field(default_factory=Counter)  # for the prompt
    norm_readers: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    norm_offsets: dict[str, float] = field(default_factory=dict)  # its gain is `offset + weight`


def watch(model: Any) -> Seen:
    """A prompt, then a step with the cache, where some models take another path. `model` is blank, and gets vectors."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dim() < 2:
                setattr(module, name, nn.Parameter(torch.ones_like(parameter, device="cpu"), requires_grad=False))
    watcher = _Watcher(model)
    with torch.no_grad(), watcher.hooks:
        with watcher:
            output = model(input_ids=_TOKENS, use_cache=True)
            called, watcher.last_output = watcher.seen.called.copy(), None
            cache = next((value for value in output.values() if isinstance(value, Cache)), None)
            if cache is not None and (argument := cache_argument(model)):
                model(input_ids=_TOKENS[:, :1], use_cache=True, **{argument: cache})
        watcher.seen.called = called
        watcher.seen.norm_offsets = dict(_offsets(model, watcher.norm_calls))
    return watcher.seen


def layer_lists(model: nn.Module) -> list[str]:
    """The outermost lists of modules. Their members are layers, or a tower's."""
    lists = [f"{name}." for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    return [name for name in lists if not any(name != other and name.startswith(other) for other in lists)]


def _offsets(model: nn.Module, calls: dict[str, tuple[Any, Any]]) -> Iterator[tuple[str, float]]:
    """The weight that silences a norm tells how it is applied."""
    for name, (args, kwargs) in list(calls.items()):
        norm = model.get_submodule(name)
        for offset in (0.0, 1.0):
            silent = {
                key: torch.full_like(value, -offset * (key == "weight")) for key, value in norm.named_parameters()
            }
            if not torch.func.functional_call(norm, silent, args, kwargs).any():
                yield name, offset


class Weightless(TorchFunctionMode):
    """Runs a model whose matrices are on the meta device. Subclasses may note what becomes of them."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        weights = [tensor for tensor in tensors if tensor.is_meta]
        if not weights:
            return self._follow(name, tensors, function(*args, **kwargs))
        if all(tensor.is_meta or (name == "__getitem__" and not tensor.dim()) for tensor in tensors):
            result = function(*args, **kwargs)
            self._derive(weights[0], result)
            return torch.device("cpu") if isinstance(result, torch.device) else result
        if (product := as_product(function, args, kwargs)) and product.weight.is_meta and not product.x.is_meta:
            return self._multiply(product)
        if name == "embedding":
            return self._look_up(args[0], args[1])
        args, kwargs = tree_map_only(Tensor, _stand_in, (args, kwargs))
        return self._follow(name, tensors, function(*args, **kwargs))

    def _multiply(self, product: Product) -> Tensor:
        return product.x.new_ones(*product.x.shape[:-1], product.weight.shape[-2])

    def _look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        return torch.ones(*ids.shape, table.shape[1])

    def _derive(self, weight: Tensor, result: Any) -> None:
        """`result` is a view of a weight, a fact about it, or something computed from it."""

    def _follow(self, function: str, tensors: list[Tensor], result: Any) -> Any:
        return result


class _Watcher(Weightless):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.seen, self.norm_calls = Seen(), dict[str, tuple[Any, Any]]()
        self._random = torch.Generator().manual_seed(0)
        self._lists = layer_lists(model)
        self._running: list[tuple[str, nn.Module]] = []
        self._layer, self._chose = "", False
        self.last_output: Any = None  # of a layer
        self._key_owners: dict[frozenset[str], tuple[str, nn.Module]] = {}  # by the origins of their keys
        self._inputs: list[Tensor] = []  # kept alive, so that their ids stay unique
        # By base tensor: the parameter that it is or was computed from; those whose products it was computed from
        # since; the one whose product it is; that whose last outputs it multiplies; and the norm that made it.
        self._weights, self._origins, self._outputs, self._makers, self._norms = (
            WeakIdKeyDictionary() for _ in range(5)
        )
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                self._weights[parameter] = name
        self.hooks = contextlib.ExitStack()
        for name, module in model.named_modules():
            self.hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
            self.hooks.enter_context(module.register_forward_hook(partial(self._leave, name), with_kwargs=True))

    def _look_up(self, ids: Tensor, table: Tensor) -> Tensor:
        self.seen.looked_up.add(self._weights[base(table)])
        return torch.randn(*ids.shape, table.shape[1], generator=self._random)

    def _derive(self, weight: Tensor, result: Any) -> None:
        name = self._weights[base(weight)]
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and base(tensor) not in self._weights:
                self._weights[base(tensor)] = name
                self.seen.read_directly.add(name)

    def _multiply(self, product: Product) -> Tensor:
        x, weight, source = product.x, product.weight, base(product.x)
        name, (module_name, module) = self._weights[base(weight)], self._running[-1]
        rows, columns = weight.shape[-2:]
        if not any(base(weight) is parameter for parameter in module.parameters(recurse=False)):
            self.seen.read_directly.add(name)
        if name not in self.seen.uses:
            self._inputs.append(source)
            values = (id(source), source._version, x.storage_offset(), x.numel(), columns)
            norm, maker = self._norms.get(source), self._makers.get(source)
            facts = (rows, columns, weight.stride(-1) != 1, self._chose, norm, maker)
            self.seen.uses[name] = Use(module_name, self._layer, values, *facts)
        self._note_reader([x])
        y = torch.randn(*x.shape[:-1], rows, generator=self._random).to(x.dtype)
        self._origins[y], self._outputs[y] = {name}, name
        return y

    def _follow(self, function: str, tensors: list[Tensor], result: Any) -> Any:
        """Hands what is known of an op's arguments on to its results."""
        sources = [base(tensor) for tensor in tensors]
        self.seen.read_directly.update(self._weights[source] for source in sources if source.is_meta)
        origins = set().union(*(self._origins.get(source, ()) for source in sources))
        for source in sources if function == "matmul" else ():
            owner, running = self._key_owners.get(frozenset(self._origins.get(source, ()))), self._running[-1]
            if owner and type(owner[1]) is type(running[1]) and running[0] not in self.seen.attentions:
                self.seen.lenders[running[0]] = owner[0]
        if function in _CHOICES:
            self.seen.choosers |= origins
            self._chose = True
        for made in tree_leaves(result):
            if isinstance(made, Tensor) and base(made) in self._outputs:
                self._note_section(made)
            if isinstance(made, Tensor) and not any(base(made) is source for source in sources):
                self._origins[base(made)] = origins
                self._note_reader(tensors)
                if function in ("mul", "__mul__", "__rmul__"):
                    self._makers[base(made)] = next(filter(None, map(self._last_outputs_of, tensors)), None)
        return result

    def _note_section(self, view: Tensor) -> None:
        whole = base(view)
        if view.dim() and view.stride(-1) == 1 and view.shape[:-1].numel() == whole.shape[:-1].numel():
            start, width = int(view.storage_offset()), view.shape[-1]
            if width < whole.shape[-1]:
                self.seen.sections[self._outputs[whole]].add(range(start, start + width))

    def _last_outputs_of(self, tensor: Tensor) -> str | None:
        whole = base(tensor)
        last = whole in self._outputs and tensor.dim() and tensor.storage_offset() + tensor.shape[-1] == whole.shape[-1]
        return self._outputs[whole] if last and tensor.stride(-1) == 1 else None

    def _note_reader(self, tensors: list[Tensor]) -> None:
        for norm in filter(None, (self._norms.get(base(tensor)) for tensor in tensors)):
            self.seen.norm_readers[norm].add(self._running[-1][0] if self._running else "")

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._running.append((name, module))
        self.seen.called[name] += 1
        if f"{name.rpartition('.')[0]}." in self._lists:
            self._layer, self._chose = name, False
            self._note_chain(args, kwargs)
        for cache in (*args, *kwargs.values()):
            if isinstance(cache, Cache) and "update" not in vars(cache):
                cache.update = partial(self._cache, cache.update)

    def _note_chain(self, args: Any, kwargs: dict[str, Any]) -> None:
        rest = [*args[1:], *kwargs.values()]
        made = (self._origins.get(base(leaf), ()) for leaf in tree_leaves(rest) if isinstance(leaf, Tensor))
        from_layers = any(self.seen.uses[name].layer for origins in made for name in origins)
        follows = bool(args) and (self.last_output is None or args[0] is self.last_output)
        self.seen.chained &= follows and not from_layers and not any(isinstance(each, Mapping | list) for each in rest)

    def _leave(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._running.pop()
        if name == self._layer:
            self._layer, self.last_output = "", output
        vectors = all(parameter.dim() == 1 for parameter in module.parameters())
        weight = getattr(module, "weight", None)
        if isinstance(weight, nn.Parameter) and vectors and isinstance(output, Tensor):
            self._norms[base(output)] = name
            self.norm_calls.setdefault(name, (args, kwargs))

    def _cache(self, update: Callable[..., Any], keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.seen.cached.update(*(self._origins.get(base(tensor), ()) for tensor in (keys, values)))
        self._key_owners.setdefault(frozenset(self._origins.get(base(keys), ("",))), self._running[-1])
        plain = keys is not values and keys.dim() == 4
        self.seen.attentions.setdefault(self._running[-1][0], keys.shape[1] if plain else 0)
        return update(keys, values, *args, **kwargs)


def _stand_in(tensor: Tensor) -> Tensor:
    """Takes no memory."""
    return torch.full((), 0.01, dtype=tensor.dtype).expand(tensor.shape) if tensor.is_meta else tensor
