"""The leader's runner. Its workers run the same code, but start none of their own."""

from dataclasses import replace

from fp8_format.checkpoint.validation import Checkpoint

from ..model.model import check_ranks
from ..parallel.launch import start_workers
from ..parallel.ranks import Ranks
from ..settings import Settings
from . import worker
from .rank_runner import RankRunner, asked_length


class Runner(RankRunner):
    def __init__(self, checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None = None) -> None:
        """With a tensor-parallel size above 1 and no `ranks` to join, it starts workers of its own."""
        if ranks is None and settings.tensor_parallel_size > 1:
            asked_length(checkpoint, settings)  # a bad length or size is refused before any process starts
            check_ranks(checkpoint, settings.tensor_parallel_size)
            pinned = replace(settings, model=checkpoint.source.name, revision=checkpoint.source.revision)
            ranks = start_workers(pinned, worker.__name__)
        super().__init__(checkpoint, settings, ranks)
