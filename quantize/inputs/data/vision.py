"""Samples with images: the tokens that a model's own processor gives them, and how such a sample is cut."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError
from fp8_format.files.source import Source
from fp8_format.models.processor import Processor
from fp8_format.models.tokenizer import Tokenizer

from .pictures import Picture


class DecoderCall(NamedTuple):
    """What a model's wrapper gives its decoder for one sample: rows, and any positions, masks and inner rows."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ImageSample(list[int]):
    """Token ids, among which are those of images. A slice of it has lost them, so none may be run."""

    def __init__(
        self, ids: Iterable[int], pictures: Sequence[Picture], spans: Sequence[range], call: DecoderCall | None = None
    ) -> None:
        super().__init__(ids)
        self.pictures = pictures
        self.spans = spans  # each picture's positions
        self.call = call  # once the tower has run


def identity(sample: list[int]) -> list[int | str]:
    """Its ids, with each image's digest for the first of that image's: pictures of one size have the same ids."""
    ids: list[int | str] = [*sample]
    if isinstance(sample, ImageSample):
        for picture, span in zip(sample.pictures, sample.spans, strict=True):
            ids[span.start] = picture.digest
    return ids


def without_images(sample: list[int]) -> list[int]:
    if not isinstance(sample, ImageSample):
        return sample
    return [token for at, token in enumerate(sample) if not any(at in span for span in sample.spans)]


def first_scored(sample: list[int]) -> int:
    """The first position whose prediction counts. A model never learns to predict an image's tokens."""
    return sample.spans[-1].stop - 1 if isinstance(sample, ImageSample) else 0


def count_images(samples: Iterable[list[int]]) -> int:
    return sum(len(sample.pictures) for sample in samples if isinstance(sample, ImageSample))


class Vision:
    """What a model does with images. Nothing is loaded until that is asked."""

    def __init__(self, source: Source, tokenizer: Tokenizer, context: int) -> None:
        self._source = source
        self._tokenizer = tokenizer
        self._context = context
        self._by_size: dict[tuple[int, int], tuple[str, list[int]]] = {}  # the text and ids, which ignore the pixels

    @cached_property
    def _loaded(self) -> Processor | str:
        """Or the reason why a model that was made for images can be given none."""
        from fp8_format.discovery.structure import structure_of  # imports transformers' models, which takes seconds

        if not structure_of(self._source.config).towers:
            return ""
        try:
            return Processor(self._source)
        except Fp8KitError as error:
            return str(error) if "vision_config" in self._source.config else ""

    @property
    def takes_images(self) -> bool:
        return isinstance(self._loaded, Processor)

    @property
    def obstacle(self) -> str:
        return self._loaded if isinstance(self._loaded, str) else ""

    @property
    def processor(self) -> Processor:
        assert isinstance(self._loaded, Processor)
        return self._loaded

    def text(self, picture: Picture) -> str:
        """What takes the place of the template's placeholder."""
        return self._prepared(picture)[0]

    def sample(self, ids: list[int], pictures: list[Picture], length: int) -> list[int]:
        """Cut to `length` tokens of text, and to the context. An image is kept whole, or it is left out."""
        spans: list[range] = []
        stop = min(length, self._context)
        for picture in pictures:
            span = _find(self._prepared(picture)[1], ids, spans[-1].stop if spans else 0)
            if span.start >= stop:
                break
            if span.stop > self._context:
                if not spans:
                    raise Fp8KitError(f"an image of {len(span)} tokens does not fit the context of {self._context}")
                stop = span.start
                break
            spans.append(span)
            stop = min(stop + len(span), self._context)
        return ImageSample(ids[:stop], pictures[: len(spans)], spans) if spans else ids[:stop]

    def shown(self, sample: list[int]) -> str:
        """As text, with each image's many tokens counted."""
        text, start = "", 0
        for span in sample.spans if isinstance(sample, ImageSample) else ():
            text += self._tokenizer.decode(sample[start : span.start], skip_special=False)
            text += f"[an image of {len(span):,} tokens]"
            start = span.stop
        return text + self._tokenizer.decode(sample[start:], skip_special=False)

    def _prepared(self, picture: Picture) -> tuple[str, list[int]]:
        """The ids run from the first added token to the last, since spaces around those may join the row's own."""
        if picture.size not in self._by_size:
            text, ids, _ = self.processor.prepare(picture.open())
            added = self._tokenizer.backend.added_tokens_decoder
            marks = [at for at, token in enumerate(ids) if token in added] or range(len(ids))
            self._by_size[picture.size] = text, ids[marks[0] : marks[-1] + 1]
        return self._by_size[picture.size]


def _find(part: list[int], ids: list[int], start: int) -> range:
    for at in range(start, len(ids)):
        if ids[at] == part[0] and ids[at : at + len(part)] == part:
            return range(at, at + len(part))
    raise Fp8KitError("the tokenizer does not give an image the tokens that the model's processor does")
