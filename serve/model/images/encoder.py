"""Turns pictures into a model's rows. It is tried on one as it is made, and so learns what images do to the decoder."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.discovery.blank import lending
from fp8_format.discovery.mixing import Unpackable
from fp8_format.discovery.structure import structure_of
from fp8_format.errors import Fp8KitError, some
from fp8_format.models.processor import Prepared, Processor
from fp8_kernels.interface import Backend

from ..loader import TensorReader
from .company import check_company, check_tokens, trial_pictures
from .encoded import EncodedImage
from .tower import Tower

_FEATURES = "get_image_features"  # transformers' name for the step from pixels to rows
NO_TOWER = "it has no tower for them"
Method = tuple[str, str]  # a module's path, and a name


class ImageEncoder:
    """Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, ops: Backend, exact: bool) -> None:
        """Raises Unpackable with the reason why this model can take no images."""
        towers = structure_of(checkpoint.inventory.config).towers
        if not towers:
            raise Unpackable(NO_TOWER)
        self._features: dict[Method, Any] = {}  # of the trial, by the outermost calls that made them
        try:
            self.processor = Processor(checkpoint.source)
            self.trial = self.processor.prepare(trial_pictures()[0])
            check_tokens(self.processor, self.trial)
            self._tower = Tower(TensorReader(checkpoint), ops, exact)
            with self._noting_features(towers), self._tower.finding_blocks():
                sight = self._tower.look(self.trial)
            self.layout = sight.layout
            self.trial_encoded = sight.encoded(self.layout)
            check_company(self.processor, self._tower, self.layout, self.trial)
        except Fp8KitError as error:  # it must still serve text
            raise Unpackable(str(error)) from None
        except FloatingPointError as error:
            missing = self._tower.missing
            raise Unpackable(f"the checkpoint lacks {some(missing)}" if missing else str(error)) from None

    def encode(self, prepared: Prepared) -> EncodedImage:
        return self._tower.look(prepared).encoded(self.layout)

    def lending_trial(self, model: Any) -> contextlib.AbstractContextManager[None]:
        """For a while, a copy of the model that has no tower gets the trial's features from any pixels."""
        lent = {method: partial(_constant, features) for method, features in self._features.items()}
        return _with_methods(model, lent)

    def _noting_features(self, towers: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Some wrappers call a part of their tower, such as its projector, outside the usual method."""
        modules = dict(self._tower.model.named_modules())
        methods = [(path, _FEATURES) for path, module in modules.items() if hasattr(module, _FEATURES)]
        methods += [(path, "forward") for path in towers]
        noting = {
            (path, name): partial(self._note, (path, name), getattr(modules[path], name)) for path, name in methods
        }
        return _with_methods(self._tower.model, noting)

    def _note(self, method: Method, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = dict(self._features)
        features = make(*args, **kwargs)
        self._features = before | {method: features}
        return features


@contextlib.contextmanager
def _with_methods(model: Any, stand_ins: Mapping[Method, Callable[..., Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as undoing:
        for (path, name), stand_in in stand_ins.items():
            undoing.enter_context(lending(name, {model.get_submodule(path): stand_in}))
        yield


def _constant(value: Any, *_args: Any, **_kwargs: Any) -> Any:
    return value
