"""Turns pictures into a model's rows. It is tried on one as it is made, and so learns what images do to the decoder."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.mixing import Unpackable
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import Fp8KitError
from fp8_format.models.processor import Prepared, Processor
from fp8_kernels.interface import Backend

from ..loader import TensorReader
from .company import check_company, check_tokens, trial_pictures
from .encoded import EncodedImage
from .tower import Tower

_FEATURES = "get_image_features"  # transformers' name for the step from pixels to rows


class ImageEncoder:
    """Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, ops: Backend, exact: bool) -> None:
        """Raises Unpackable with the reason why this model can take no images."""
        if not structure_of(checkpoint.inventory.config).towers:
            raise Unpackable("it has no tower for them")
        with _as_reason():
            self.processor = Processor(checkpoint.source)
            self.trial = self.processor.prepare(trial_pictures()[0])
            check_tokens(self.processor, self.trial)
        self._tower = Tower(TensorReader(checkpoint), ops, exact)
        self._features: dict[str, Any] = {}  # of the trial, by the module that made them
        makers = {path: module for path, module in self._tower.model.named_modules() if hasattr(module, _FEATURES)}
        noting = {path: partial(self._note, path, getattr(module, _FEATURES)) for path, module in makers.items()}
        with _as_reason(), _with_features(self._tower.model, noting), self._tower.finding_blocks():
            sight = self._tower.look(self.trial)
        self.layout = sight.layout
        self.trial_encoded = sight.encoded(self.layout)
        with _as_reason():
            check_company(self.processor, self._tower, self.layout, self.trial)

    def encode(self, prepared: Prepared) -> EncodedImage:
        return self._tower.look(prepared).encoded(self.layout)

    def lending_trial(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """For a while, a copy of the model that has no tower gets the trial's features from any pixels."""
        lent = {path: partial(_constant, features) for path, features in self._features.items()}
        return _with_features(model, lent)

    def _note(self, path: str, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._features[path] = make(*args, **kwargs)
        return self._features[path]


@contextlib.contextmanager
def _as_reason() -> Iterator[None]:
    """An image's refusal must not stop the model from serving text."""
    try:
        yield
    except Fp8KitError as error:
        raise Unpackable(str(error)) from None


@contextlib.contextmanager
def _with_features(model: Any, makers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for path, make in makers.items():
            setattr(model.get_submodule(path), _FEATURES, make)
            undoing.callback(delattr, model.get_submodule(path), _FEATURES)
        yield


def _constant(value: Any, *_args: Any, **_kwargs: Any) -> Any:
    return value
