"""The text on which a checkpoint is judged. Neither calibration nor the ranking has seen it."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer

from ..calibration.samples import load_samples
from ..recipe import Recipe

HELD_OUT = Path(__file__).with_name("held_out.jsonl")  # model-written for this project
_TOKENS, _BUDGET_TOKENS, _RANKING_TOKENS = 4096, 8192, 2048
_MOST_SAMPLES, _LEAST_SAMPLES = 64, 4


class Texts(NamedTuple):
    held_out: list[list[int]]
    origin: str  # of those, in words
    ranking: list[list[int]]


def choose_texts(recipe: Recipe, tokenizer: Tokenizer, limits: Limits) -> Texts:
    """The samples that follow the calibration's, or the built-in held-out text if there are too few."""
    count = recipe.samples if recipe.calibrates else min(recipe.samples, 8) if recipe.max_kl else 0
    samples = load_samples(replace(recipe, samples=count + _MOST_SAMPLES), tokenizer, limits)[0]
    seen, origin = samples[:count], recipe.data_name
    unseen = [sample for sample in samples[count:] if len(sample) > 1 and sample not in seen]
    if len(unseen) < (_LEAST_SAMPLES if count else 1):
        own = Recipe(calibration=str(HELD_OUT), max_length=recipe.max_length)
        unseen, origin = load_samples(own, tokenizer, limits)[0], "the built-in held-out text"
    ranking = _first([sample[:256] for sample in seen], _RANKING_TOKENS)
    return Texts(_first(unseen, _BUDGET_TOKENS if recipe.max_kl else _TOKENS), origin, ranking)


def _first(samples: list[list[int]], tokens: int) -> list[list[int]]:
    before = itertools.accumulate(map(len, samples), initial=0)
    return [sample for sample, count in zip(samples, before, strict=False) if count < tokens]
