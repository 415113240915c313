"""Reads the settings for images, in vLLM's spellings."""

import json
import re
from typing import Any

from fp8_format.errors import Fp8KitError

MOST_IMAGES = 100  # in a request, by default. An agent sends all its earlier screenshots in each

_KINDS = ("image", "video", "audio")  # the last two are refused in any number
_OLD_FORM = re.compile(r"\w+=\d+(,\w+=\d+)*")  # image=2,video=0
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f.]*(:[0-9a-f.]*){2,}")  # a name, or an address of either version


def read_image_limit(given: Any) -> int:
    fault = Fp8KitError(f'limit_mm_per_prompt must give a count for {", ".join(_KINDS)}, as in {{"image": 4}}')
    limits = {} if given is None else given
    try:
        if isinstance(given, str) and _OLD_FORM.fullmatch(given):
            limits = {kind: int(count) for kind, count in (pair.split("=") for pair in given.split(","))}
        elif isinstance(given, str):
            limits = json.loads(given)
    except (ValueError, RecursionError):
        raise fault from None
    if not isinstance(limits, dict) or not limits.keys() <= set(_KINDS):
        raise fault
    count = limits.get("image", MOST_IMAGES)
    if isinstance(count, dict):  # its other keys only size vLLM's trial picture
        count = count.get("count", MOST_IMAGES)
    if type(count) is not int or count < 0:
        raise fault
    return count


def read_hosts(given: Any) -> frozenset[str]:
    """In lower case."""
    names = [given] if isinstance(given, str) else given or []
    for name in names:
        if not isinstance(name, str) or not _HOST.fullmatch(name.lower()):
            raise Fp8KitError(
                f"allowed_media_domains takes whole host names, such as upload.wikimedia.org, not {name!r}"
            )
    return frozenset(name.lower() for name in names)
