"""A recipe's calibration data, as token ids."""

from pathlib import Path

from fp8_format.errors import Fp8KitError
from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer

from ..inputs.data.reader import Reader
from ..recipe import Recipe

CORPUS = Path(__file__).with_name("corpus.jsonl")  # model-written for this project


def load_samples(
    recipe: Recipe, tokenizer: Tokenizer, limits: Limits, exact: bool = True
) -> tuple[list[list[int]], list[str]]:
    """The first `recipe.samples` samples, and notes if rows were skipped, look alike, or (if `exact`) ran out."""
    name = (recipe.calibration or str(CORPUS)) if recipe.rows is None else "given from Python"
    reader = Reader(
        "calibration", name, recipe.text_column, recipe.calibration_split, recipe.calibration_config, recipe.rows
    )
    length = min(recipe.max_length, limits.context)
    samples = reader.samples(tokenizer, recipe.samples, length)
    if max(map(max, samples)) >= limits.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {limits.vocab}")
    notes = reader.notes
    if exact and len(samples) < recipe.samples:
        notes.append(f"the calibration data gave {len(samples)} of the {recipe.samples} samples asked for")
    cut = [tuple(sample) for sample in samples if len(sample) == length and not reader.is_running_text]
    if 4 * (repeats := len(cut) - len({*cut})) >= len(samples):
        remedy = "raise --max-length, or shorten" if length < limits.context else "shorten"
        notes.append(
            f"{repeats} of the {len(samples)} calibration samples repeat an earlier one once cut to {length} tokens: "
            f"{remedy} the system prompt or tools that they share"
        )
    return samples, notes
