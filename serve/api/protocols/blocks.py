"""What the Responses and Messages APIs share: a turn comes as typed blocks, perhaps spread over several messages."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any

from ...chat.events import Text
from ...chat.messages import Base64, Image, Media, Message, Shown
from ..errors import ApiError
from ..limits import MAX_MESSAGES
from .exchange import Json

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


def read_blocks(content: Any, field: str) -> list[Json]:
    """A string stands for one block of text. `field` is the one of the body to blame."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ApiError(400, f"content in {field} must be a string or a list of objects", field)
    return content


def read_string(block: Json, key: str, field: str) -> str:
    value = block.get(key)
    if not isinstance(value, str):
        raise ApiError(400, f"each {str(block.get('type'))[:40]!r} in {field} needs a string as its {key}", field)
    return value


def read_part(block: Json, field: str, place: str) -> Shown:
    """`place` is the block's in the body, such as input[0].content[1]."""
    if block.get("type") in _TEXT_TYPES:
        return Text(read_string(block, "text", field))
    match block:
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return Image(url, place)
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return Image(url, place)
        case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
            return Image(Base64(data), place)
        case {"type": "input_image"}:
            raise ApiError(400, f"the 'input_image' at {place} needs an image_url: no files are stored here", field)
        case {"type": "image"}:
            raise ApiError(400, f"the 'image' at {place} needs a source with base64 data or a url", field)
    return Media(str(block.get("type")))


def read_parts(content: Any, field: str, place: str) -> tuple[Shown, ...]:
    blocks = read_blocks(content, field)
    return tuple(read_part(block, field, f"{place}[{index}]") for index, block in enumerate(blocks))


def as_turns(messages: Iterable[Message], joined_roles: tuple[str, ...], field: str) -> tuple[Message, ...]:
    """Neighbours with one of the `joined_roles` become one message."""
    turns: list[Message] = []
    for role, run in groupby(messages, attrgetter("role")):
        if role in joined_roles:
            turns.append(Message(role, tuple(part for message in run for part in message.parts)))
        else:
            turns += run
    if not 0 < len(turns) <= MAX_MESSAGES:
        raise ApiError(400, f"{field} must hold 1 to {MAX_MESSAGES} messages", field)
    return tuple(turns)
