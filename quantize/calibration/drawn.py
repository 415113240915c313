"""Pictures made by code, which stand in for a user's own where the ranges of image tokens must be known."""

import numpy as np
from PIL import Image, ImageDraw

_WIDTH, _HEIGHT = 1024, 256  # wide, since processors that cut tiles make several times as many of a square
_LINES = (
    "Invoice 20417    Due 14 March    Total 1,286.40",
    "The quick brown fox jumps over the lazy dog, twice.",
    "def mean(values): return sum(values) / len(values)",
    "Platform 9    Departs 08:35    On time",
)


def drawn_pictures() -> list[tuple[Image.Image, str]]:
    """Always the same ones, each with what it shows."""
    random = np.random.RandomState(0)  # unlike a Generator's, its numbers are the same in every version
    return [
        (_page(), f"It is a page of black text. The first line reads: {_LINES[0]}"),
        (_shapes(random), "It shows discs, boxes and lines of many colours, on a gradient from dark to light."),
        (_clouds(random), "It shows soft, cloudy patches of colour, with a fine grain."),
        (_patterns(random), "It has four panels: plain black, plain white, a chequerboard and coloured noise."),
    ]


def _page() -> Image.Image:
    page = Image.new("RGB", (_WIDTH // 3, _HEIGHT // 3), "white")
    ImageDraw.Draw(page).multiline_text((8, 8), "\n".join(_LINES), fill="black", spacing=6)
    return page.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)


def _shapes(random: np.random.RandomState) -> Image.Image:
    picture = Image.linear_gradient("L").resize((_WIDTH, _HEIGHT)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    for draw in (pen.ellipse, pen.rectangle, pen.line) * 12:
        left, top = random.randint(_WIDTH), random.randint(_HEIGHT)
        right, bottom = left + random.randint(10, 160), top + random.randint(10, 160)
        draw((left, top, right, bottom), fill=tuple(random.randint(256, size=3).tolist()), width=4)
    return picture


def _clouds(random: np.random.RandomState) -> Image.Image:
    """Noise at every scale, the coarsest strongest, as in a photograph."""
    picture = _noise(random, _WIDTH, _HEIGHT)
    for step in (2, 4, 8, 16, 32, 64, 128):
        coarse = _noise(random, _WIDTH // step, _HEIGHT // step).resize(picture.size, Image.Resampling.BICUBIC)
        picture = Image.blend(picture, coarse, 0.3)
    return picture


def _patterns(random: np.random.RandomState) -> Image.Image:
    side = _HEIGHT
    squares = (np.indices((side, side)) // 16).sum(axis=0) % 2
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), "black")
    picture.paste("white", (side, 0, 2 * side, side))
    picture.paste(Image.fromarray(squares.astype(np.uint8) * 255), (2 * side, 0))
    picture.paste(_noise(random, side, side), (3 * side, 0))
    return picture


def _noise(random: np.random.RandomState, width: int, height: int) -> Image.Image:
    return Image.fromarray(random.randint(256, size=(height, width, 3), dtype=np.uint8))
