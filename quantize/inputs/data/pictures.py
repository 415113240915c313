"""The images of a row, in the forms that people and `datasets` give them. No error names a file: notes are public."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from PIL.Image import Image

from fp8_format.errors import Fp8KitError
from fp8_format.models.pictures import (
    base64_bytes,
    data_url_bytes,
    decode_picture,
    file_bytes,
    is_data_url,
    upright_rgb,
)

_LINK = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/=\s]{256,}")  # longer than a file's name can be, and with no suffix


class Picture(NamedTuple):
    """Held as it was given, since a photograph's pixels take ten times the room of its file."""

    given: bytes | Image
    size: tuple[int, int]
    digest: str  # of its pixels

    def open(self) -> Image:
        return _opened(self.given)


def read_picture(value: Any, folder: Path | None) -> Picture:
    """Paths start from `folder`. Data with none is not the user's own, and may name no file.

    An error's message goes on from the image's name.
    """
    given = _content(value, folder)
    image = _opened(given)
    return Picture(given, image.size, hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest())


def _opened(given: bytes | Image) -> Image:
    return upright_rgb(given) if isinstance(given, Image) else decode_picture(given)


def _content(value: Any, folder: Path | None) -> bytes | Image:
    if isinstance(value, Image | bytes):
        return value
    if isinstance(value, Mapping):  # a struct of `datasets`, or what a part holds
        if isinstance(letters := value.get("base64") or value.get("data") or value.get("bytes"), str):
            return data_url_bytes(letters) if is_data_url(letters) else base64_bytes(letters)
        return _content(value.get("bytes") or value.get("url") or value.get("path"), folder)
    if not isinstance(value, str | os.PathLike):
        raise Fp8KitError("is not a path, a data URL, bytes or a Pillow image")
    name = os.fspath(value).strip()
    if is_data_url(name):
        return data_url_bytes(name)
    if _BASE64.fullmatch(name):
        return base64_bytes(name)
    if name.lower().startswith("file://"):
        name = unquote(urlsplit(name).path)
    elif _LINK.match(name):
        raise Fp8KitError("is a link, which is never fetched: download it, and give its path or a data URL")
    if folder is None:
        raise Fp8KitError("is a path, but a dataset from the hub must hold its images' bytes")
    try:
        return file_bytes(folder / os.path.expanduser(name.replace("\\", "/")))
    except Fp8KitError as error:
        raise Fp8KitError(f"{error} (a relative path starts from the data's folder)") from None
