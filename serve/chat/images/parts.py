"""An image among a message's parts, as OpenAI, vLLM and transformers spell it."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from fp8_format.errors import Fp8KitError
from fp8_format.models.pictures import is_data_url

from ..messages import Base64, Image, ImageSource
from .links import is_link

# For each type of part, the keys that may hold the image.
_KEYS = {"image_url": ("image_url",), "image_pil": ("image_pil",), "image": ("image", "url", "path", "base64")}


def read_image(part: Any, place: str, local: bool) -> Image | None:
    """None for any other part. A `local` caller may also give its own files, bytes and Pillow's images."""
    if not isinstance(part, dict):
        return Image(part, place) if _is_picture(part) else None
    kind = str(part.get("type"))
    if kind not in _KEYS:
        return None
    key = next((key for key in _KEYS[kind] if part.get(key) is not None), None)
    given = part.get(key)
    if isinstance(given, dict):
        given = given.get("url")
    if isinstance(given, str) and key == "base64" and not is_data_url(given):
        return Image(Base64(given), place)
    if local and (isinstance(given, str | os.PathLike | bytes) or _is_picture(given)):
        return Image(_local_source(given), place)
    if isinstance(given, str):
        return Image(given, place)
    wanted = "a path, a URL, bytes or a Pillow image" if local else "a url"
    raise Fp8KitError(f"the part of type {kind!r} at {place} needs {wanted}")


def _local_source(given: Any) -> ImageSource:
    if isinstance(given, str) and given.startswith("file://"):
        return Path(unquote(urlsplit(given).path))
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not is_data_url(given) and not is_link(given)):
        return Path(os.path.expanduser(given))
    return given


def _is_picture(value: Any) -> bool:
    from PIL.Image import Image as Picture

    return isinstance(value, Picture)
