"""A model's own processor, which makes an image's pixels and placeholders, alike in calibration and in serving."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import Fp8KitError, first_line
from ..files.source import Source
from ..files.text_files import read_json_object
from .tokenizer import load_backend

_SETTINGS = ("processor_config.json", "preprocessor_config.json")
_EXTRA = ("torchvision", "num2words")  # the packages of fp8kit[vision]


class Prepared(NamedTuple):
    """One image."""

    text: str  # that takes the place of the template's placeholder
    ids: list[int]  # of that text
    inputs: dict[str, Any]  # for the model's forward, with those ids alone as its prompt


class Processor:
    """Any thread may use it."""

    def __init__(self, source: Source) -> None:
        """Raises Fp8KitError with the reason why there is none."""
        self._lock = threading.Lock()  # a processor changes its tokenizer's settings as it runs
        if not any(map(source.find, _SETTINGS)):
            raise Fp8KitError(f"it has no {' or '.join(_SETTINGS)}")
        try:
            self._own = _load(source)
        except Exception as error:  # transformers raises many types
            raise Fp8KitError(f"its processor cannot be loaded: {_cause(error)}") from None
        placeholder = getattr(self._own, "image_token", None)
        if not placeholder:
            raise Fp8KitError("its processor has no placeholder for an image")
        self.placeholder = str(placeholder)  # what a chat template writes for an image

    def prepare(self, image: Any) -> Prepared:
        """`image` is Pillow's."""
        inputs = self.whole(self.placeholder, [image])
        ids = inputs["input_ids"][0].tolist()
        text = self._own.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return Prepared(text, ids, inputs)

    def whole(self, text: str, images: Sequence[Any]) -> dict[str, Any]:
        """The forward's arguments for a rendered prompt, all of whose control tokens are taken as such."""
        try:
            with self._lock:
                made = self._own(text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt")
        except Exception as error:
            raise Fp8KitError(f"the model's processor refused it: {_cause(error)}") from None
        return {name: value for name, value in made.items() if name != "attention_mask"}

    def sample_prompt(self) -> str:
        """Two images with text between, among whatever tokens the processor's chat template puts around each."""
        parts = [{"type": "image"}, {"type": "text", "text": "two"}, {"type": "image"}]
        with contextlib.suppress(Exception), self._lock:  # a template may be missing, or raise anything
            text: str = self._own.apply_chat_template([{"role": "user", "content": parts}], tokenize=False)
            if text.count(self.placeholder) == 2:
                return text
        return f"one {self.placeholder} two {self.placeholder} three"

    def encode(self, text: str) -> list[int]:
        with self._lock:
            ids: list[int] = self._own.tokenizer.encode(text, add_special_tokens=False)
        return ids


def _load(source: Source) -> Any:
    """Without its parts for video and sound, which need packages that images do not."""
    # In transformers 5.17, the top-level name needs torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES, processor_class_from_name

    files = [read_json_object(path) for name in _SETTINGS if (path := source.find(name))]
    names = [*(file.get("processor_class") for file in files), PROCESSOR_MAPPING_NAMES.get(source.config["model_type"])]
    kind = next(filter(None, (processor_class_from_name(name) for name in names if isinstance(name, str))), None)
    if kind is None or "image_processor" not in kind.get_attributes():
        raise ValueError("transformers has none for images of this model")
    local = {"local_files_only": True}
    settings, _ = kind.get_processor_dict(source.folder, **local)
    parts = dict.fromkeys(kind.get_attributes())
    parts["tokenizer"] = load_backend(source, quiet=True)
    parts["image_processor"] = AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=False, **local)
    taken = kind.__init__.__code__.co_varnames[: kind.__init__.__code__.co_argcount]
    partial_kind = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return partial_kind(**{name: value for name, value in settings.items() if name in taken} | parts)


def _cause(error: Exception) -> str:
    for package in _EXTRA:
        if isinstance(error, ImportError | ValueError) and package in str(error).lower():
            return f"it needs {package}, so install 'fp8kit[vision]'"
    return first_line(error)[:200]
