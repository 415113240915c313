"""The public function. Its imports wait for the call, so that `quantize.check` starts at once."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fp8_format.errors import Fp8KitError, file_errors

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_DATASETS = ("Dataset", "IterableDataset", "Column")  # by name: importing `datasets` takes seconds


@file_errors()
def quantize(
    model: "str | os.PathLike[str] | PreTrainedModel",
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] = "dynamic",
    *,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    ignore: Sequence[str] | None = None,
    calibration: str | os.PathLike[str] | Iterable[Any] | None = None,
    calibration_split: str | None = None,
    calibration_config: str | None = None,
    samples: int | None = None,
    max_length: int | None = None,
    text_column: str | None = None,
    keep_worst: int | None = None,
    kv_cache: bool | None = None,
    max_kl: float | None = None,
    verify: bool | None = None,
    format: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Write an FP8 checkpoint of `model`, and return its folder.

    `model` is a hub id or a folder, of a model or a LoRA adapter; or a loaded model, with its `tokenizer`.
    `calibration` names a file or a dataset, or is a list of rows or a `datasets.Dataset`.
    `config` names a recipe or a recipe file; an argument that is not None overrides its value.
    Bad input or a failed write raises `fp8_format.Fp8KitError` and leaves `out` as it was.
    """
    from .inputs.adapters.loaded import saved_beside
    from .job import prepare
    from .output.staging import resolve_destination
    from .pipeline import run
    from .recipe import load_recipe

    rows = None if isinstance(calibration, str | os.PathLike) else calibration
    if rows is not None and not (isinstance(rows, list | tuple) or type(rows).__name__ in _DATASETS):
        raise Fp8KitError(
            f"calibration cannot be a {type(rows).__name__}: "
            "give a file, a dataset's id, a list of rows, or one split as a datasets.Dataset"
        )
    recipe = load_recipe(
        config,
        ignore=ignore,
        calibration=calibration if rows is None else None,
        rows=rows,
        calibration_split=calibration_split,
        calibration_config=calibration_config,
        samples=samples,
        max_length=max_length,
        text_column=text_column,
        keep_worst=keep_worst,
        kv_cache=kv_cache,
        max_kl=max_kl,
        verify=verify,
        format=format,
    )
    if rows is not None:
        if not (recipe.calibrates or recipe.verifies):
            raise Fp8KitError(
                "calibration would not be used, because the recipe needs no data: "
                'drop it, or use config="static" or "accurate", or verify=True'
            )
        recipe = replace(recipe, calibration=None)  # a recipe file may name other data
    destination = resolve_destination(out)
    with contextlib.ExitStack() as stack:
        source: Any = model
        if not isinstance(model, str | os.PathLike):
            if revision:
                raise Fp8KitError("a revision applies to hub models, not to a loaded one: drop it")
            source = stack.enter_context(saved_beside(destination, model, tokenizer))
        elif tokenizer is not None:
            raise Fp8KitError("tokenizer= goes with a loaded model: a folder or a hub id brings its own")
        job = prepare(source, destination, recipe, revision, device, overwrite, adapter=adapter)
        run(job)
    return job.out
