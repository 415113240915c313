"""Takes an image in three steps, each dearer than the last, so that a request can be refused or left between them.

`load` gets its content, `measure` decodes it to learn its tokens, and `encode` runs the tower.
"""

import contextlib
import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fp8_format.errors import Fp8KitError
from fp8_format.models import pictures
from fp8_format.models.processor import Prepared

from ...engine.core import Engine
from ...model.images.encoded import EncodedImage
from ...model.images.encoder import ImageEncoder
from ...settings import Settings
from ..messages import Base64, Conversation, Image, ImageSource
from .cache import ImageCache, Key
from .links import fetch, is_link
from .placing import between_controls

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# New images wait for the tower while those of unfinished requests have more rows than this.
MAX_HELD_ROW_BYTES = 2 << 30
_PIXEL_BYTES = 512 << 20  # of measured images that wait for the tower. Any beyond are decoded again


class Loaded(NamedTuple):
    name: str
    source: ImageSource  # a link has given way to its content
    key: Key

    @property
    def digest(self) -> bytes:
        return self.key[1]


class Measured(NamedTuple):
    loaded: Loaded
    text: str  # that takes the place of the template's placeholder
    ids: Sequence[int]  # of that text, but for any at its ends that may merge with the text beside it


class _Pixels(NamedTuple):
    text: str
    ids: Sequence[int]
    prepared: Prepared


class _Known(NamedTuple):
    text: str
    ids: Sequence[int]
    encoded: EncodedImage


class ImageReader:
    """Any thread may use it. A model that takes no images has one too, which says why."""

    def __init__(self, engine: Engine, model_type: str, control: Container[int], settings: Settings) -> None:
        """`control` has the ids of the control tokens."""
        self._control = control
        self._encoder = engine.runner.model.encoder
        self._spec = engine.spec
        self._model_type = model_type
        self._step_tokens = engine.runner.step_tokens
        self._most = settings.image_limit()
        self._hosts = settings.media_hosts()
        capacity = int(settings.mm_processor_cache_gb * 2**30) if settings.enable_prefix_caching else 0
        self._known = ImageCache[_Known](capacity)
        self._pixels = ImageCache[_Pixels](_PIXEL_BYTES)

    @property
    def enabled(self) -> bool:
        return self._encoder is not None

    @property
    def description(self) -> str:
        """Empty for a model that has no tower."""
        if self.enabled:
            return f"it takes images, up to {self._most} a request"
        if self._spec.no_images == type(self._spec).no_images:
            return ""
        return f"it takes no images, since {self._spec.no_images}"

    @property
    def placeholder(self) -> str:
        return self.require().processor.placeholder

    def require(self) -> ImageEncoder:
        if self._encoder is None:
            raise Fp8KitError(f"this model, of type {self._model_type!r}, takes no images: {self._spec.no_images}")
        return self._encoder

    def accept(self, conversation: Conversation | None) -> list[Image]:
        """Its images, unless they are refused without a look at them."""
        images = conversation.images if conversation else []
        if images:
            self.require()
        if len(images) > self._most:
            raise Fp8KitError(f"there are {len(images)} images, and --limit-mm-per-prompt allows {self._most}")
        return images

    def load(self, image: Image, scope: bytes) -> Loaded:
        source = image.source
        with _naming(image.name):
            if isinstance(source, str) and is_link(source):
                source = fetch(source, self._hosts)
            return Loaded(image.name, source, (scope, _digest(_content(source))))

    def recall(self, loaded: Loaded) -> Measured | None:
        """What `measure` would give, if that costs nothing."""
        found = self._known.get(loaded.key) or self._pixels.get(loaded.key)
        return Measured(loaded, found.text, found.ids) if found else None

    def measure(self, loaded: Loaded, for_tower: bool = True) -> Measured:
        """If its tokens are only counted, nothing is kept: a client names itself less fully there."""
        if measured := self.recall(loaded):
            return measured
        prepared = self._prepare(loaded)
        ids = between_controls(prepared.ids, self._control)
        if for_tower:
            self._check_two_way(loaded, self._likely_two_way(prepared))
            tensors = [leaf for leaf in tree_leaves(prepared.inputs) if isinstance(leaf, Tensor)]
            self._pixels.put(
                loaded.key, _Pixels(prepared.text, ids, prepared), sum(tensor.nbytes for tensor in tensors)
            )
        return Measured(loaded, prepared.text, ids)

    def recall_encoded(self, image: Measured) -> EncodedImage | None:
        known = self._known.get(image.loaded.key)
        return known.encoded if known else None

    def encode(self, image: Measured) -> EncodedImage:
        if encoded := self.recall_encoded(image):
            return encoded
        loaded = image.loaded
        pixels = self._pixels.take(loaded.key)
        encoded = self.require().encode(pixels.prepared if pixels else self._prepare(loaded))
        self._check_two_way(loaded, map(len, encoded.two_way))
        size = encoded.rows.nbytes + len(image.text) + 128 * len(image.ids)  # lists of ids, and positions
        self._known.put(loaded.key, _Known(image.text, image.ids, encoded), size)
        return encoded

    def _prepare(self, loaded: Loaded) -> Prepared:
        with _naming(loaded.name):
            content = _content(loaded.source)
            if _digest(content) != loaded.digest:
                raise Fp8KitError("changed while it was in use")
            picture = pictures.decode_picture(content) if isinstance(content, bytes) else content
        with _naming(f"{loaded.name} cannot be used:"):
            return self.require().processor.prepare(picture)

    def _likely_two_way(self, prepared: Prepared) -> list[int]:
        """The lengths of its runs of placeholders, which is all that can be known before the tower."""
        trial = self.require().trial_encoded
        if not trial.two_way:
            return []
        placeholder = trial.ids[trial.two_way[0].start]
        return [len(list(run)) for token, run in groupby(prepared.ids) if token == placeholder]

    def _check_two_way(self, loaded: Loaded, lengths: Iterable[int]) -> None:
        longest = max(lengths, default=0)
        if longest > self._step_tokens:
            raise Fp8KitError(
                f"{loaded.name} has {longest} tokens that must be computed in one step, "
                f"and --max-num-batched-tokens is {self._step_tokens}"
            )


def row_bytes(images: Sequence[EncodedImage]) -> int:
    """An image that is there twice is held once."""
    return sum({id(image): image.rows.nbytes for image in images}.values())


def _content(source: ImageSource) -> "bytes | Picture":
    match source:
        case bytes():
            return source
        case Base64(text):
            return pictures.base64_bytes(text)
        case Path():
            return pictures.file_bytes(source)
        case str() if pictures.is_data_url(source):
            return pictures.data_url_bytes(source)
        case str():
            raise Fp8KitError("is neither a data URL nor an http or https link: the server reads no local files")
    return pictures.upright_rgb(source)


def _digest(content: "bytes | Picture") -> bytes:
    if not isinstance(content, bytes):
        content = b"%d by %d pixels:" % content.size + content.tobytes()  # no file that decodes starts so
    return hashlib.sha256(content).digest()


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Fp8KitError as error:
        raise Fp8KitError(f"{name} {error}") from None
