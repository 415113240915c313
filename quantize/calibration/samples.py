"""A recipe's calibration data, as token ids."""

from pathlib import Path

from fp8_format.errors import Fp8KitError
from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer

from ..inputs.data.reader import Reader
from ..inputs.data.vision import Vision, identity, without_images
from ..recipe import Recipe
from .drawn import drawn_pictures

CORPUS = Path(__file__).with_name("corpus.jsonl")  # model-written for this project
_QUESTION, _LENGTH = "Describe this picture.", 256


def load_samples(
    recipe: Recipe, tokenizer: Tokenizer, limits: Limits, exact: bool = True, vision: Vision | None = None
) -> tuple[list[list[int]], list[str]]:
    """The first `recipe.samples` samples, and notes if rows were skipped, look alike, or (if `exact`) ran out."""
    name = (recipe.calibration or str(CORPUS)) if recipe.rows is None else "given from Python"
    reader = Reader(
        "calibration",
        name,
        recipe.text_column,
        recipe.calibration_split,
        recipe.calibration_config,
        recipe.rows,
        vision=vision,
    )
    length = min(recipe.max_length, limits.context)
    samples = reader.samples(tokenizer, recipe.samples, length)
    texts = [*map(without_images, samples)]  # an image's own ids are never looked up
    if max(max(text, default=0) for text in texts) >= limits.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {limits.vocab}")
    notes = reader.notes
    if exact and len(samples) < recipe.samples:
        notes.append(f"the calibration data gave {len(samples)} of the {recipe.samples} samples asked for")
    pairs = zip(samples, texts, strict=True)
    cut = [tuple(identity(sample)) for sample, text in pairs if len(text) == length and not reader.is_running_text]
    if 4 * (repeats := len(cut) - len({*cut})) >= len(samples):
        remedy = "raise --max-length, or shorten" if length < limits.context else "shorten"
        notes.append(
            f"{repeats} of the {len(samples)} calibration samples repeat an earlier one once cut to {length} tokens: "
            f"{remedy} the system prompt or tools that they share"
        )
    return samples, notes


def drawn_samples(tokenizer: Tokenizer, vision: Vision) -> list[list[int]]:
    """For a model that takes images. Raises Fp8KitError with the reason, if one that was made for them cannot."""
    if vision.obstacle:
        raise Fp8KitError(vision.obstacle)
    if not vision.takes_images:
        return []
    rows = [{"image": picture, "question": _QUESTION, "answer": answer} for picture, answer in drawn_pictures()]
    return Reader("calibration", "the drawn pictures", rows=rows, vision=vision).samples(tokenizer, len(rows), _LENGTH)


def without_drawn(reason: object) -> str:
    return f"the static scales were not calibrated on drawn pictures, and may clip images: {reason}"
