"""Runs an image through a model's own wrapper and tower, and notes what the decoder would have been given.

It has a second copy of transformers' model, whose decoder has no weights, so it can work while steps run.
"""

import contextlib
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fp8_format.discovery.blank import blank_model, lending
from fp8_format.discovery.mixing import Unpackable
from fp8_format.discovery.parameters import Parameters
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import Fp8KitError
from fp8_format.models.processor import Prepared
from fp8_kernels.cpu.backend import CpuBackend
from fp8_kernels.interface import Backend

from ..loader import TensorReader
from .encoded import EncodedImage, ImageLayout
from .host_ops import HostOps

_MARGIN = 2  # plain tokens before and after an image, which show where its positions start and go on
_PLAIN_TOKEN = 10


class Tower:
    def __init__(self, reader: TensorReader, ops: Backend, exact: bool = True) -> None:
        """Unless it is to be `exact`, a CPU may multiply in bfloat16."""
        self._exact = exact
        inventory = reader.checkpoint.inventory
        self._ops = ops
        self._lock = threading.Lock()  # one image at a time, so that its working memory is bounded
        structure = structure_of(inventory.config)
        self._layers = structure.layers
        self._windows = {call.module: call.window for call in structure.mixing.calls if call.window}
        self.model = blank_model(inventory.config, ops.dtype, attention=None)
        self._decoder = self._layers[0].rsplit(".", 2)[0]
        self._blocks: set[nn.Module] = set()  # the tower's layers that may be skipped
        self.missing = self._load(reader)  # parameters that the checkpoint lacks. Each is NaN, so its use shows

    def look(self, prepared: Prepared, embedding: float = 0.0) -> "Sight":
        """Every token's embedding is filled with `embedding`, so any other row is the tower's."""
        inputs = {name: on_device(value, self._ops) for name, value in with_margins(prepared).items()}
        sight = Sight(inputs["input_ids"][0].tolist())
        watched = self._watched(sight, embedding)
        with self._lock, torch.inference_mode(), watched, self._speeded(), contextlib.suppress(_Enough):
            self.model(**inputs, use_cache=False)
        for layer, reach in sight.reaches.items():
            if any(module.startswith(f"{layer}.") and window < reach for module, window in self._windows.items()):
                raise Fp8KitError("an image's tokens would see each other from beyond the model's sliding window")
        return sight

    @contextlib.contextmanager
    def finding_blocks(self) -> Iterator[None]:
        """Around a look: notes the tower's layers whose input could stand for their result."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        def note(block: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
            if isinstance(result, Tensor) and result.shape == _hidden(*args, **kwargs).shape:
                self._blocks.add(block)

        with contextlib.ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if isinstance(module, GradientCheckpointingLayer) and path not in self._layers:
                    hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            yield

    def skimming(self) -> contextlib.AbstractContextManager[None]:
        """For a while those layers are skipped, and with them nearly all of a look's cost."""
        return lending("forward", dict.fromkeys(self._blocks, _hidden))

    def _speeded(self) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self._ops, CpuBackend):
            return HostOps(self._ops.library.isa, self._exact)
        return contextlib.nullcontext()

    def _load(self, reader: TensorReader) -> list[str]:
        """All but the language model and any tower for sound. Returns what it could not find."""
        model, inventory, device = self.model, reader.checkpoint.inventory, self._ops.device
        parameters = Parameters(model, inventory, reader.distinct_names(), self._ops.dtype)
        parameters.hollow_all(device)
        unused = {model.get_submodule(self._decoder), model.get_output_embeddings(), model.get_encoder("audio")}
        unused.discard(model)  # which stands for an encoder that it lacks
        prefixes = tuple(f"{path}." for path, module in model.named_modules() if module in unused)
        blanks = {name: blank for name, blank in model.named_parameters() if not name.startswith(prefixes)}
        for maker in parameters.makers:
            if not maker.targets[0].startswith(prefixes):
                reader.fill(parameters, maker, device)
        missing = [name for name, blank in blanks.items() if model.get_parameter(name) is blank]
        parameters.hollow(missing, device, torch.nan)
        return missing

    @contextlib.contextmanager
    def _watched(self, sight: "Sight", embedding: float) -> Iterator[None]:
        decoder = self.model.get_submodule(self._decoder)
        with contextlib.ExitStack() as undoing:
            undoing.enter_context(decoder.register_forward_pre_hook(sight.enter, with_kwargs=True))
            for module in decoder.children():
                hook = partial(sight.pass_child, self._layers[-1])
                undoing.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            forwards = {self.model.get_submodule(name): partial(sight.pass_layer, name) for name in self._layers}
            for table in decoder.modules():
                if isinstance(table, nn.Embedding):
                    forwards[table] = partial(_filled_rows, embedding, table.embedding_dim, self._ops.dtype)
            undoing.enter_context(lending("forward", forwards))
            yield


class _Enough(Exception):
    """The last layer has been passed."""


class Sight:
    """What reaches the decoder. Each layer gives zeros, so the next is given only what was added between them."""

    def __init__(self, ids: list[int]) -> None:
        self.ids = ids
        self._embedded: Tensor | None = None  # [tokens, width]
        self._added: dict[str, Tensor] = {}  # after each layer, if anything
        self.horizons: dict[str, Tensor] = {}  # for each layer, if they are not its tokens' own positions
        self.reaches: dict[str, int] = {}  # for those layers: the most tokens that one sees up to itself
        self.places: Tensor | None = None  # [axes, tokens]
        self._previous: str | None = None  # the layer

    @property
    def layout(self) -> ImageLayout:
        if self._embedded is None or not self._embedded.any():
            raise Unpackable("its tower's rows do not take the place of tokens")
        axes = 1 if self.places is None else len(self.places)
        return ImageLayout(self._embedded.shape[1], tuple(self._added), frozenset(self.horizons), axes)

    def rows(self, layout: ImageLayout) -> Tensor:
        """[1 + inner layers, tokens, width]"""
        assert self._embedded is not None
        nothing = torch.zeros_like(self._embedded)
        return torch.stack([self._embedded, *(self._added.get(name, nothing) for name in layout.inner)])

    def encoded(self, layout: ImageLayout) -> EncodedImage:
        rows = self.rows(layout)
        if not rows.isfinite().all():
            raise FloatingPointError("the tower's output is not finite")
        replaced = rows.any(dim=2).any(dim=0).nonzero()[:, 0].cpu()
        first, end = int(replaced[0]), int(replaced[-1]) + 1
        places = None
        if self.places is not None:
            places = self.places[:, first : end + 1].cpu().numpy() - first
        runs = []
        for horizons in list(self.horizons.values())[:1]:
            lasts, counts = horizons[first:end].unique_consecutive(return_counts=True)
            pairs = zip((lasts + 1 - first).tolist(), counts.tolist(), strict=True)
            runs = [range(stop - count, stop) for stop, count in pairs if count > 1]
        return EncodedImage(self.ids[first:end], replaced.numpy() - first, rows.cpu()[:, replaced], tuple(runs), places)

    def enter(self, _decoder: nn.Module, _args: Any, kwargs: Any) -> None:
        if (embedded := kwargs.get("inputs_embeds")) is not None:
            self._embedded = embedded[0].clone()

    def pass_child(self, last_layer: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        """The rotary module is one, and so is the final norm."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if self._previous == last_layer:
            self._note_added(tensors[0])
            raise _Enough
        for tensor in tensors:
            several = tensor.dim() == 3 and len(tensor) > 1 and tensor.shape[1:] == (1, len(self.ids))
            if several and not tensor.is_floating_point():
                self.places = tensor[:, 0]

    def pass_layer(self, name: str, *args: Any, **kwargs: Any) -> Tensor:
        hidden = _hidden(*args, **kwargs)
        self._note_added(hidden)
        self._previous = name
        count = len(self.ids)
        for mask in tree_leaves((args, kwargs)):
            if isinstance(mask, Tensor) and mask.shape == (1, 1, count, count):
                visible = mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0
                if visible.triu(1).any():
                    self.horizons[name] = count - 1 - visible.flip(1).byte().argmax(dim=1)
                    self.reaches[name] = int(visible.tril().sum(dim=1).max())
        return torch.zeros_like(hidden)

    def _note_added(self, hidden: Tensor) -> None:
        if self._previous and hidden.dim() == 3 and hidden.any():
            self._added[self._previous] = hidden[0].clone()


def with_margins(prepared: Prepared, before: int = _MARGIN, after: int = _MARGIN) -> dict[str, Any]:
    """The forward's arguments for the image between plain tokens."""
    inputs = dict(prepared.inputs)
    for name, value in prepared.inputs.items():
        if isinstance(value, Tensor) and value.shape == (1, len(prepared.ids)) and name.endswith("_ids"):
            filler = _PLAIN_TOKEN if name == "input_ids" else 0  # the others give each token's type
            inputs[name] = nn.functional.pad(value, (before, after), value=filler)
    return inputs


def on_device(value: Any, ops: Backend) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(ops.device, ops.dtype if value.is_floating_point() else None)


def _hidden(*args: Any, **kwargs: Any) -> Tensor:
    """A layer's input."""
    return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))


def _filled_rows(value: float, width: int, dtype: torch.dtype, ids: Tensor) -> Tensor:
    return torch.full((*ids.shape, width), value, dtype=dtype, device=ids.device)
