"""The public function. Its imports wait for the call, so that `quantize.check` starts at once."""

import os
from collections.abc import Sequence
from pathlib import Path

from fp8_format.errors import file_errors


@file_errors()
def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    config: str | os.PathLike[str] = "dynamic",
    *,
    ignore: Sequence[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    calibration_split: str | None = None,
    calibration_config: str | None = None,
    samples: int | None = None,
    max_length: int | None = None,
    text_column: str | None = None,
    keep_worst: int | None = None,
    kv_cache: bool | None = None,
    format: str | None = None,
    revision: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Path:
    """Write an FP8 checkpoint of `model`, a hub id or a folder, and return its folder.

    `config` names a recipe or a recipe file; an argument that is not None overrides its value.
    Bad input or a failed write raises `fp8_format.Fp8KitError` and leaves `out` as it was.
    """
    from fp8_format.files.staging import resolve_destination

    from .job import prepare
    from .pipeline import run
    from .recipe import load_recipe

    recipe = load_recipe(
        config,
        ignore=ignore,
        calibration=calibration,
        calibration_split=calibration_split,
        calibration_config=calibration_config,
        samples=samples,
        max_length=max_length,
        text_column=text_column,
        keep_worst=keep_worst,
        kv_cache=kv_cache,
        format=format,
    )
    job = prepare(model, resolve_destination(out), recipe, revision, device, overwrite)
    run(job)
    return job.out
