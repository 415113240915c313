"""Lets a killed run go on from its last finished layer."""

import hashlib
import json
import os
import time
from dataclasses import asdict

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp8_format.checkpoint.validation import FORMAT_VERSION
from fp8_format.errors import Fp8KitError, first_line

from .inputs.data.vision import identity
from .job import Job
from .output import staging
from .output.writer import Writer
from .report.pages import Measurement


def work_key(job: Job, device: torch.device) -> str:
    """Changes with the source's files, the recipe, the tokens, the images and the kind of device."""
    source = job.plan.checkpoint.source
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in source.files]
    work = [
        FORMAT_VERSION,
        source.config,
        stamps,
        job.recipe.as_file(),
        sorted(job.plan.ignored),
        [*map(identity, job.samples + job.drawn)],
        device.type,
    ]
    return _digest(json.dumps(work))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class Progress:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._path = writer, writer.record
        self._not_before = 0.0
        self.layers_done = 0
        self.measurements: list[Measurement] = []

    def restore(self, like: list[Tensor]) -> list[Tensor]:
        """Takes up an interrupted run, if there is one. Returns its hidden states, which are shaped `like` these."""
        if not self._path.exists():
            return []
        try:
            with safe_open(self._path, "pt") as saved:
                metadata = saved.metadata()
                if _digest(metadata["state"]) != metadata["digest"]:
                    raise ValueError("the state is not as it was saved")
                state = json.loads(metadata["state"])
                hidden = [torch.empty_like(batch).copy_(saved.get_tensor(str(at))) for at, batch in enumerate(like)]
            self.layers_done, self._writer.shards.unwritten = state["layers_done"], state["unwritten"]
            self.measurements = [Measurement(**fields) for fields in state["measurements"]]
        except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError):
            raise Fp8KitError(
                "the record of the interrupted run is damaged, so its work is deleted: run the same command again"
            ) from None
        return hidden

    def finish_layer(self, measurements: list[Measurement], hidden: list[Tensor]) -> None:
        """Saves as often as takes about a twentieth of the time."""
        self.layers_done += 1
        self.measurements += measurements
        if time.monotonic() < self._not_before:
            return
        started = time.monotonic()
        state = {"layers_done": self.layers_done, "unwritten": self._writer.shards.unwritten}
        state["measurements"] = [asdict(measurement) for measurement in self.measurements]
        draft, text = self._path.with_suffix(".draft"), json.dumps(state)
        tensors = {str(index): batch.contiguous() for index, batch in enumerate(hidden)}
        try:
            save_file(tensors, draft, {"state": text, "digest": _digest(text)})
        except SafetensorError as error:  # how the library reports a failed write
            raise OSError(first_line(error)) from None
        staging.sync(self._writer.folder)  # the record must never be ahead of the shards
        os.replace(draft, self._path)
        self._not_before = started + 20 * (time.monotonic() - started)
