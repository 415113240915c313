"""The text on which a checkpoint is judged. Neither calibration nor a budget's ranking has seen it."""

import itertools
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer

from ..calibration.samples import load_samples
from ..inputs.data.reader import Reader, unseen_parts
from ..inputs.data.vision import ImageSample, Vision
from ..recipe import Recipe

HELD_OUT = Path(__file__).with_name("held_out.jsonl")  # model-written for this project
TOKENS, _BUDGET_TOKENS, _RANKING_TOKENS = 4096, 8192, 2048
_MOST_SAMPLES, _LEAST_SAMPLES, _LEAST_TOKENS = 64, 4, 500
_LEAST_LENGTH = 512  # the error grows with the position, so short calibration samples would flatter

Part = tuple[list[int], int]  # a window, and its first position to score


class Texts(NamedTuple):
    held_out: list[list[int]]
    firsts: list[int]  # the first position to score in each
    origin: str  # of those, in words
    ranking: list[list[int]]  # for finding where the error comes from
    notes: list[str]


def source_tokens(tokens: int) -> int:
    """How many of a verdict's tokens also show where its error comes from."""
    return min(tokens // 4, 512)


def choose_texts(
    recipe: Recipe, tokenizer: Tokenizer, limits: Limits, tokens: int = TOKENS, vision: Vision | None = None
) -> Texts:
    """The samples that follow the calibration's, or the built-in held-out text if they hold too little that is new."""
    count = recipe.samples if recipe.calibrates else min(recipe.samples, 8) if recipe.max_kl else 0
    length = max(recipe.max_length, _LEAST_LENGTH) if recipe.calibrates else recipe.max_length
    wanted = replace(recipe, samples=count + _MOST_SAMPLES, max_length=length)
    samples, notes = load_samples(wanted, tokenizer, limits, exact=False, vision=vision)
    notes = [] if recipe.calibrates else notes  # the calibration's own say the same
    if recipe.calibration and Reader("calibration", recipe.calibration).is_running_text:
        count = min(count, math.ceil(count * recipe.max_length / (min(length, limits.context) - 1)))  # longer windows
    seen, origin = samples[:count], recipe.data_name
    parts = unseen_parts(samples[count:], seen)
    if len(parts) < (_LEAST_SAMPLES if count else 1) or sum(_scored(parts)) < _LEAST_TOKENS:
        if recipe.calibration or recipe.rows is not None:
            notes.append(
                f"{origin} has only {sum(_scored(parts))} new tokens to spare, so the verdict is on built-in text: "
                "give more text that differs, or raise --max-length"
            )
        own = Recipe(calibration=str(HELD_OUT), max_length=max(length, _LEAST_TOKENS // 8))
        parts, origin = unseen_parts(load_samples(own, tokenizer, limits)[0]), "the built-in held-out text"
    parts = _first(parts, _BUDGET_TOKENS if recipe.max_kl else tokens)
    if recipe.max_kl:
        ranking = ranking_text(seen)
    else:
        ranking = _starts([window for window, _ in parts], 128, source_tokens(tokens))
    return Texts([window for window, _ in parts], [first for _, first in parts], origin, ranking, notes)


def ranking_text(samples: list[list[int]]) -> list[list[int]]:
    """The part of the calibration's samples on which groups are ranked, to choose which to spare."""
    return _starts(samples, 256, _RANKING_TOKENS)


def _starts(windows: list[list[int]], length: int, tokens: int) -> list[list[int]]:
    """A window with images stays whole, and counts as `length` tokens."""
    starts = []
    for window in windows:
        if tokens <= 0:
            break
        starts.append(window if isinstance(window, ImageSample) else window[:length])
        tokens -= min(len(window), length)
    return starts


def _scored(parts: list[Part]) -> list[int]:
    return [len(window) - first for window, first in parts]


def _first(parts: list[Part], tokens: int) -> list[Part]:
    before = itertools.accumulate(_scored(parts), initial=0)
    return [part for part, count in zip(parts, before, strict=False) if count < tokens]
