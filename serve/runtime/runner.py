"""Starts the leader's runner, and with it any workers. They run the same code, but start none of their own."""

from dataclasses import replace

from fp8_format.checkpoint.validation import Checkpoint

from ..model.model import check_ranks
from ..parallel.launch import start_workers
from ..parallel.ranks import Ranks
from ..settings import Settings
from . import worker
from .loading import asked_length
from .model_runner import ModelRunner


def start_runner(checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None = None) -> ModelRunner:
    """With a tensor-parallel size above 1 and no `ranks` to join, it starts workers of its own."""
    if ranks is None and settings.tensor_parallel_size > 1:
        asked_length(checkpoint, settings)  # a bad length or size is refused before any process starts
        check_ranks(checkpoint, settings.tensor_parallel_size)
        pinned = replace(settings, model=checkpoint.source.name, revision=checkpoint.source.revision)
        ranks = start_workers(pinned, worker.__name__)
    return ModelRunner(checkpoint, settings, ranks)
