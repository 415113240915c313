"""From calibration data to token ids. Samples are cut, never padded."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.models.choice import Limits
from fp8_format.models.tokenizer import Tokenizer

from ..recipe import Recipe
from .columns import KNOWN, content, named_rows
from .rows import READERS, dataset_rows, file_rows, text_pieces

CORPUS = Path(__file__).with_name("corpus.jsonl")  # model-written for this project

_CHARACTERS_PER_TOKEN = 32  # more than any tokenizer averages: longer text is cut before tokenizing
_PATIENCE = 1000  # bad rows before the first good one: beyond it, the fault is the file's


def load_samples(recipe: Recipe, tokenizer: Tokenizer, limits: Limits) -> tuple[list[list[int]], list[str]]:
    """The first `recipe.samples` samples, and notes if rows were skipped or the data ran out."""
    name, length = recipe.calibration or str(CORPUS), min(recipe.max_length, limits.context)
    path, column = Path(os.path.expanduser(name)), recipe.text_column and recipe.text_column.strip().lower()
    if path.is_file() and (recipe.calibration_split or recipe.calibration_config):
        raise Fp8KitError("--calibration-split and --calibration-config apply to a dataset, not to a file")
    if not path.exists() and (path.suffix.lower() in (".txt", *READERS) or name.startswith((".", "/", "~"))):
        raise Fp8KitError(f"the calibration file {name} does not exist")
    skipped: list[str] = []
    if path.is_file() and path.suffix.lower() in (".txt", ".md", ".raw"):
        if column:
            raise Fp8KitError(f"--text-column does not apply to {name}, which is plain text")
        encoded = _windows(text_pieces(path), tokenizer, length, recipe.samples)
    else:
        known = {column} if column else KNOWN
        if path.is_file():
            rows = file_rows(path, known)
        else:
            dataset = str(path) if path.is_dir() else name
            rows = dataset_rows(dataset, recipe.calibration_config, recipe.calibration_split, known)
        encoded = _encode_rows(named_rows(rows, known, _PATIENCE), column, tokenizer, length, skipped)
    samples = list(itertools.islice(encoded, recipe.samples))
    if not samples:
        raise Fp8KitError(f"{name}, {skipped[0]}" if skipped else f"the calibration data {name} holds no text")
    if max(map(max, samples)) >= limits.vocab:
        raise Fp8KitError(f"the tokenizer gives ids beyond the model's vocabulary of {limits.vocab}")
    notes = [f"skipped {len(skipped)} of the calibration rows; the first is {skipped[0]}"] if skipped else []
    if len(samples) < recipe.samples:
        notes.append(f"the calibration data gave {len(samples)} of the {recipe.samples} samples asked for")
    return samples, notes


def _windows(pieces: Iterator[str], tokenizer: Tokenizer, length: int, count: int) -> Iterator[list[int]]:
    """Running text, cut into windows that each start as a prompt would."""
    bos = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.backend.bos_token_id]
    room = length - len(bos)
    ids = tokenizer.encode_start(pieces, room * count)
    return (bos + ids[start : start + room] for start in range(0, len(ids), room))


def _encode_rows(
    rows: Iterator[Any], column: str | None, tokenizer: Tokenizer, length: int, skipped: list[str]
) -> Iterator[list[int]]:
    """A sample for each row that has one. The others are added to `skipped`, with the reason."""
    most = length * _CHARACTERS_PER_TOKEN
    for number, row in enumerate(rows, 1):
        try:
            found = content(row, column)
            if not found:
                raise Fp8KitError("it holds no text")
            if isinstance(found, list) and tokenizer.has_chat_template:
                turns = [turn | {"content": turn["content"][:most]} for turn in found]
                ids = tokenizer.encode_chat(turns, reply=turns[-1]["role"] == "user")
            else:
                text = found if isinstance(found, str) else "\n\n".join(turn["content"] for turn in found)
                ids = tokenizer.encode(text[:most])
            yield from filter(None, [ids[:length]])
        except Fp8KitError as error:
            skipped.append(f"row {number}: {error}")
            if len(skipped) == number == _PATIENCE:
                return
