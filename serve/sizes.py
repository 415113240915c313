"""Sizes on the command line, as vLLM spells them."""

import argparse
import re
from decimal import Decimal


def parse_size(text: str) -> int:
    """1k is 1,000 and 1K is 1,024."""
    for pattern, base in ((r"(\d+(?:\.\d+)?)([kmgt])", 1000), (r"(\d+)([KMGT])", 1024)):
        if found := re.fullmatch(pattern, text.strip()):
            power = "kmgt".index(found[2].lower()) + 1
            return int(Decimal(found[1]) * base**power)
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 4096, 25.6k (k, m, g: powers of 1000) or 32K (whole, in powers of 1024)"
        ) from None


def parse_length(text: str) -> int:
    return -1 if text.strip().lower() == "auto" else parse_size(text)
