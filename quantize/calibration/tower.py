"""Runs samples' images through a model's own wrapper and tower, and keeps what its decoder is then given.

The streamer hands that to the decoder of any checkpoint of the model, so none of them needs the tower or the pixels.
"""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fp8_format.checkpoint.reader import read_finite
from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import blank_model, fast_attention, refusing
from fp8_format.discovery.names import below
from fp8_format.discovery.parameters import Parameters
from fp8_format.errors import Fp8KitError
from fp8_format.files.storage import torch_dtype
from fp8_format.models.processor import Processor
from fp8_format.numerics import cast

from ..inputs.data.vision import DecoderCall, ImageSample, identity
from ..streaming.streamer import decoder_of
from .calibrator import fast_dtype

_FEATURES = "get_image_features"  # transformers' name for the step from pixels to rows


class _Reached(Exception):
    """The decoder has been called, with these arguments."""


class Tower:
    def __init__(self, checkpoint: Checkpoint, processor: Processor, device: torch.device) -> None:
        inventory = checkpoint.inventory
        self._processor = processor
        self._device = device
        self._model_type = inventory.model_type
        self._dtype = fast_dtype(torch_dtype(checkpoint.stored[inventory.embedding.name].weight.dtype), device)
        self._model = blank_model(inventory.config, self._dtype, fast_attention(inventory.config))
        self._load(checkpoint)
        decoder_of(self._model, inventory).register_forward_pre_hook(_stop, with_kwargs=True)

    def run(self, samples: Iterable[ImageSample]) -> Iterator[ImageSample]:
        """Each distinct sample, with its call. Those that show the same pictures share one run of the tower."""
        alike: dict[tuple[str, ...], dict[Any, ImageSample]] = defaultdict(dict)
        for sample in samples:
            alike[tuple(picture.digest for picture in sample.pictures)][tuple(identity(sample))] = sample
        for group in alike.values():
            images = [picture.open() for picture in next(iter(group.values())).pictures]
            inputs = self._processor.whole(self._processor.placeholder * len(images), images)
            with self._remembering_features():
                calls = [self._call(_with_ids(inputs, sample)) for sample in group.values()]
            for sample, call in zip(group.values(), calls, strict=True):
                yield ImageSample(sample, sample.pictures, sample.spans, call)

    def _call(self, inputs: dict[str, Any]) -> DecoderCall:
        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

        call = DecoderCall((), {})
        with refusing(self._model_type, "cannot run an image through it"), torch.no_grad():
            try:
                self._model(**tree_map_only(Tensor, placed, inputs), use_cache=False)
            except _Reached as reached:
                call = DecoderCall(*tree_map_only(Tensor, Tensor.cpu, reached.args))
        if call.kwargs.get("inputs_embeds") is None:
            raise Fp8KitError("its tower's rows do not take the place of tokens")
        if not cast.all_finite(call.kwargs["inputs_embeds"]):
            raise Fp8KitError(f"its tower lacks weights, or gives NaN or infinite values in {self._dtype}")
        return call

    def _load(self, checkpoint: Checkpoint) -> None:
        """All but the layers and the head. What the checkpoint lacks stays NaN, and so would show."""
        model, inventory, entries = self._model, checkpoint.inventory, checkpoint.entries
        parameters = Parameters(model, inventory, entries, self._dtype)
        parameters.hollow([name for name, _ in model.named_parameters(remove_duplicate=False)], self._device, torch.nan)
        for module in model.modules():
            for name, buffer in [*module.named_buffers(recurse=False)]:
                setattr(module, name, buffer.to(self._device))
        unused = below([*map(inventory.path, inventory.layers), inventory.head.module])
        wanted = [maker for maker in parameters.makers if not all(name.startswith(unused) for name in maker.targets)]
        parameters.load(wanted, lambda name: read_finite(entries[name]), self._device)

    @contextlib.contextmanager
    def _remembering_features(self) -> Iterator[None]:
        with contextlib.ExitStack() as undoing:
            for module in self._model.modules():
                if hasattr(module, _FEATURES):
                    setattr(module, _FEATURES, partial(_once, getattr(module, _FEATURES), []))
                    undoing.callback(delattr, module, _FEATURES)
            yield


def _stop(_decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise _Reached(args, kwargs)


def _once(make: Callable[..., Any], made: list[Any], *args: Any, **kwargs: Any) -> Any:
    if not made:
        made.append(make(*args, **kwargs))
    return copy.copy(made[0])  # a wrapper may replace its fields


def _with_ids(inputs: dict[str, Any], sample: ImageSample) -> dict[str, Any]:
    """From the processor's arguments for the images alone. It would take a row's text for control tokens."""
    own = inputs["input_ids"]
    whole = inputs | {"input_ids": torch.tensor([sample])}
    for name, value in inputs.items():
        if name.endswith("type_ids"):  # one for each token, and 0 for text
            types = dict(zip(own[0].tolist(), value[0].tolist(), strict=True))
            whole[name] = value.new_zeros(1, len(sample))
            for span in sample.spans:
                whole[name][0, span] = value.new_tensor([types.get(sample[at], 0) for at in span])
    return whole
