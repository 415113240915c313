"""The processes that share one model, and all that passes between them."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from subprocess import Popen

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fp8_format.errors import Fp8KitError, first_line

from .step import StepInput
from .watchdog import Watchdog

_NEVER = timedelta(days=3650)  # a worker waits for the next step however long; the watchdog keeps time
_FAREWELL = timedelta(seconds=3)


class RankError(Fp8KitError, RuntimeError):
    """The ranks are out of step, or one is gone. Nothing more can be computed."""


class Ranks:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        local_size: int,
        gpu: int | None,
        workers: Sequence["Popen[bytes]"] = (),
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        """`workers` are the processes that this one started, and must end."""
        self.rank, self.size, self.local_size, self._workers = rank, size, local_size, workers
        self.failure: str | None = None
        self.on_failure: Callable[[str], None] = lambda _reason: None
        self._on_close = on_close
        self._failed, self._on_gpu = threading.Event(), gpu is not None
        if gpu is not None:
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo", store=store, rank=rank, world_size=size, timeout=timedelta(hours=1)
        )
        self._control = dist.new_group(backend="gloo", timeout=_NEVER)
        own = store.clone()  # type: ignore[attr-defined]  # a connection that no collective blocks
        self.watchdog = Watchdog(own, rank, [0] if rank else range(1, size), self._exited, self._fail)

    def sum(self, partial: Tensor) -> Tensor:
        if not partial.numel():
            return partial
        if self._on_gpu or self.size == 2:
            dist.all_reduce(partial)
            return partial
        # A ring adds in an order that depends on the row, so one request's numbers would depend on the others.
        parts = [torch.empty_like(partial) for _ in range(self.size)]
        dist.all_gather(parts, partial)
        return partial.copy_(functools.reduce(torch.add, parts))

    def least(self, value: int) -> int:
        """For decisions that every rank must take alike."""
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, self._control)
        return int(values)

    def agree(self, digest: bytes) -> bool:
        number = int.from_bytes(digest[:7])
        return self.least(number) == -self.least(-number)

    def share(self, tensor: Tensor) -> None:
        """Every rank's copy becomes the leader's, from device to device."""
        dist.broadcast(tensor, 0)

    def announce(self, step: StepInput | None) -> None:
        """The leader's next step. None sends the workers home."""
        sizes = [len(array) for array in step] if step else [0] * len(StepInput._fields)
        dist.broadcast(torch.tensor(sizes), 0, self._control)
        if step:
            dist.broadcast(torch.from_numpy(np.concatenate(step)), 0, self._control)

    def next_step(self) -> StepInput | None:
        sizes = torch.zeros(len(StepInput._fields), dtype=torch.long)
        dist.broadcast(sizes, 0, self._control)
        if not sizes.any():
            return None
        message = torch.empty(int(sizes.sum()), dtype=torch.int32)
        dist.broadcast(message, 0, self._control)
        return StepInput(*(part.numpy() for part in message.split(sizes.tolist())))

    @contextlib.contextmanager
    def together(self, timed: bool = True) -> Iterator[None]:
        """Work in which every rank takes part. Any interruption leaves them out of step, and so ends them all."""
        if self.failure:
            raise RankError(self.failure)
        self.watchdog.step_started = time.monotonic() if timed else math.inf
        try:
            yield
            if self.failure:  # an aborted collective returns, with whatever its buffer held
                raise RankError(self.failure)
        except BaseException as error:
            reason = _reason(error)
            if self.rank:
                self.watchdog.report(reason)
            elif isinstance(error.__cause__ or error, RuntimeError):
                self._failed.wait(1.5)  # a broken connection says less than the watchdog will
            self._fail(reason)
            if isinstance(error, Exception):
                raise RankError(self.failure) from error
            raise
        finally:
            self.watchdog.step_started = math.inf

    def close(self) -> None:
        self.watchdog.stop()
        healthy, self.failure = not self.failure, self.failure or "the model has been closed"
        if healthy and not self.rank:
            try:
                self._control.set_timeout(_FAREWELL)
                self.announce(None)
            except RuntimeError:  # a worker has stalled or gone since the last step
                healthy = False
        if not healthy:
            self._end_workers()
        if healthy or not self._on_gpu:  # NCCL would wait for lost peers
            dist.destroy_process_group()
        self._end_workers()
        self._on_close()

    def _exited(self) -> str | None:
        codes = ((rank, worker.poll()) for rank, worker in enumerate(self._workers, 1))
        return next((f"rank {rank} exited with status {code}" for rank, code in codes if code is not None), None)

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = reason
            self._failed.set()
            self.on_failure(reason)
            self._end_workers()  # which frees this rank from a gloo collective that waits for them
            # NCCL notices no lost peer on the same machine, and would wait for its timeout. The abort frees a
            # collective at once, but returns only when the graphs that hold one are gone, so it gets a thread.
            if self._on_gpu and (world := dist.group.WORLD):
                threading.Thread(target=world.abort, daemon=True).start()

    def _end_workers(self) -> None:
        for worker in self._workers:
            worker.kill()
            worker.wait()


def _reason(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "an interrupt left the ranks out of step: load the model again"
    if isinstance(error, RuntimeError) and "/gloo/" in str(error):  # its text is source paths and private addresses
        return "the connection to another rank was lost"
    return first_line(error)
