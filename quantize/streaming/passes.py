"""A model's own forward pass, stopped before each layer for the caller to run that layer.

Each pass waits in a thread, so the model builds its own embeddings, masks and angles, and hands on whatever its
layers return. Only one thread runs at a time.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch


class Call(NamedTuple):
    """What the model gives a layer."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Abandoned(BaseException):
    """Unwinds a pass."""


class Pass(threading.Thread):
    def __init__(self, forward: Callable[[], object]) -> None:
        """Runs `forward` up to the first layer, which must call `hand_over`."""
        super().__init__(daemon=True)
        self._forward = forward
        self._calls, self._outputs = SimpleQueue[Call | Exception](), SimpleQueue[Any]()
        threads = torch.get_num_threads()
        try:
            self.start()
            self.call = self._next_call()
        finally:
            torch.set_num_threads(threads)

    def go_on(self, output: Any) -> None:
        """From a layer's output to the next layer's call."""
        self._outputs.put(output)
        self.call = self._next_call()

    def abandon(self) -> None:
        self._outputs.put(_Abandoned())
        self.join()

    def run(self) -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, and would undo the next line
        torch.set_num_threads(1)  # or each pass would keep a team of its own
        try:
            with torch.no_grad():
                self._forward()
            raise RuntimeError("it skips a layer")
        except Exception as error:
            self._calls.put(error)
        except _Abandoned:
            pass

    def _next_call(self) -> Call:
        if isinstance(call := self._calls.get(), Exception):
            raise call
        return call


def hand_over(call: Call) -> Any:
    own = threading.current_thread()
    assert isinstance(own, Pass)
    own._calls.put(call)
    if isinstance(output := own._outputs.get(), _Abandoned):
        raise output
    return output
