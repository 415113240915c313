"""Where a conversation's images stand among its texts, whether its parts hold them or a column beside it does."""

import itertools
from typing import Any, NamedTuple

from fp8_format.errors import Fp8KitError

PIECES = "pieces"  # a message's key for its texts and images in order, if it has any image
IMAGE_TYPES = ("image", "image_url", "input_image")  # of content parts
_HOLDERS = ("image", "image_url", "source")
_TAG = "<image>"  # how LLaVA's data, and much after it, marks the place in a text


class Slot(NamedTuple):
    image: Any  # as it was given. None in a bare part, which a column fills


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_TYPES


def slot_of(part: dict[str, Any]) -> Slot:
    """Arrow gives each part every key that another in its column has, with a null."""
    for key in _HOLDERS:
        if _is_given(part.get(key)):
            return Slot(part[key])
    return Slot(part if any(_is_given(part.get(key)) for key in ("url", "path", "base64")) else None)


def slots(turns: list[dict[str, Any]]) -> list[Slot]:
    return [piece for turn in turns for piece in turn.get(PIECES, ()) if isinstance(piece, Slot)]


def with_images(turns: list[dict[str, Any]], images: list[Any]) -> list[dict[str, Any]]:
    """They go to the bare parts, or else to the tags in the users' texts, or else before the first of those."""
    if not slots(turns):
        turns = [_with_tags_as_slots(turn) if turn["role"] == "user" else turn for turn in turns]
    if not slots(turns):
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        opened = first | {PIECES: [*[Slot(None)] * len(images), first["content"]]}
        turns = [opened if turn is first else turn for turn in turns]
    if (places := sum(slot.image is None for slot in slots(turns))) != len(images):
        raise Fp8KitError(
            f"its images do not match their places: its column has {len(images)}, and its text wants {places}"
        )
    waiting = iter(images)

    def filled(piece: str | Slot) -> str | Slot:
        return Slot(next(waiting)) if isinstance(piece, Slot) and piece.image is None else piece

    return [turn | {PIECES: [*map(filled, turn[PIECES])]} if PIECES in turn else turn for turn in turns]


def _with_tags_as_slots(turn: dict[str, Any]) -> dict[str, Any]:
    first, *rest = (text.strip() for text in turn["content"].split(_TAG))
    if not rest:
        return turn
    return turn | {PIECES: [first, *itertools.chain.from_iterable((Slot(None), text) for text in rest)]}


def _is_given(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_given, value.values()))
    return value is not None and not (isinstance(value, str) and not value.strip())
