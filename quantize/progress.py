"""Lets a killed run go on from its last finished layer."""

import hashlib
import json
import os
import time
from dataclasses import asdict

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from fp8_format import staging
from fp8_format.checkpoint import FORMAT_VERSION
from fp8_format.writer import Writer

from .job import Job
from .report import Measurement


def work_key(job: Job, device: torch.device) -> str:
    """Changes with the source's files, the recipe, the tokens and the kind of device."""
    source = job.plan.checkpoint.source
    files = sorted({entry.path for entry in source.entries.values() if entry.path})
    stamps = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    work = [
        FORMAT_VERSION,
        source.config,
        stamps,
        asdict(job.recipe),
        sorted(job.plan.ignored),
        job.samples,
        device.type,
    ]
    return hashlib.sha256(json.dumps(work).encode()).hexdigest()[:16]


class Progress:
    def __init__(self, writer: Writer, hidden: list[Tensor]) -> None:
        """`hidden` are the calibrator's states. They are restored in place if there is a run to resume."""
        self._writer, self._hidden, self._path = writer, hidden, writer.folder / "progress"
        self._not_before = 0.0
        self.layers_done = 0
        self.measurements: list[Measurement] = []
        if self._path.exists():
            with safe_open(self._path, "pt") as saved:
                state = json.loads(saved.metadata()["state"])
                for index, batch in enumerate(hidden):
                    batch.copy_(saved.get_tensor(str(index)))
            self.layers_done, writer.shards.unwritten = state["layers_done"], state["unwritten"]
            self.measurements = [Measurement(**each) for each in state["measurements"]]

    def finish_layer(self, measurements: list[Measurement]) -> None:
        """Saves as often as takes about a twentieth of the time."""
        self.layers_done += 1
        self.measurements += measurements
        if time.monotonic() < self._not_before:
            return
        started = time.monotonic()
        state = {"layers_done": self.layers_done, "unwritten": self._writer.shards.unwritten}
        state["measurements"] = [asdict(each) for each in self.measurements]
        draft = self._path.with_suffix(".draft")
        save_file({str(index): batch for index, batch in enumerate(self._hidden)}, draft, {"state": json.dumps(state)})
        staging.sync(self._writer.folder)  # the record must never be ahead of the shards
        os.replace(draft, self._path)
        self._not_before = started + 20 * (time.monotonic() - started)

    def discard(self) -> None:
        for path in (self._path, self._path.with_suffix(".draft"), *self._writer.folder.glob(".tmp*")):
            path.unlink(missing_ok=True)
