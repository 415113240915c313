"""Text from a model or a user, made safe for a Markdown page."""

import html
import re

from fp8_format.errors import printable


def plain(text: str) -> str:
    return re.sub(r"([|\[\]*`\\])", r"\\\1", html.escape(printable(text), quote=False))
