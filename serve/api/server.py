"""Runs the engine on the calling thread and HTTP on another, from start-up to drain."""

import contextlib
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence

import uvicorn

from fp8_format.errors import Fp8KitError

from ..chat.frontend import Frontend
from ..engine.core import Engine
from .app import create_app
from .bridge import Bridge

DRAIN_SECONDS = 25
_GRACE_SECONDS = 4  # for the last step. Together they are within the 30 that Kubernetes allows
LINGER_SECONDS = 3  # a dead engine's server says so for this long, then exits to be restarted

logger = logging.getLogger(__name__)


class Server:
    def __init__(
        self,
        frontend: Frontend,
        engine: Engine,
        listener: socket.socket,
        names: Sequence[str],
        max_queued: int,
        keys: Sequence[str],
        origins: Sequence[str] = (),
        log_requests: bool = True,
    ) -> None:
        self.bridge, self._listener, self._name = Bridge(engine, max_queued), listener, names[0]
        self._images = frontend.images.description
        app = create_app(frontend, self.bridge, names, keys, origins, log_requests)
        # Idle connections outlast clients' pools, which would otherwise reuse one just as it closes.
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", ws="none", backlog=4096, timeout_keep_alive=75
        )
        self._http = uvicorn.Server(config)
        self._deadline = float("inf")
        self._exit_by = float("inf")
        self._done = threading.Event()
        if engine.runner.ranks:
            engine.runner.ranks.on_failure = self._rank_failed
            self.bridge.failure = engine.runner.ranks.failure

    def stop(self) -> None:
        """Take no new connections, and let open requests finish. A second call ends them at once."""
        self._deadline = time.monotonic() + (0 if self._http.should_exit else DRAIN_SECONDS)
        self._exit_by = min(self._exit_by, self._deadline + _GRACE_SECONDS)
        self._http.should_exit = True

    def run(self) -> int:
        """Returns the exit status."""
        with contextlib.suppress(ValueError, OSError):  # a stream is a file descriptor, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: self.stop())
        host, port = self._listener.getsockname()[:2]
        try:
            self._listener.listen(4096)
        except OSError as error:
            raise Fp8KitError(f"cannot listen on port {port}: {error.strerror}; choose another with --port") from None
        if not self.bridge.engine.runner.graphs.buckets:  # it gives up the interpreter at each of its many torch calls
            sys.setswitchinterval(0.0005)
        http = threading.Thread(target=self._http.run, args=([self._listener],), name="http", daemon=True)
        http.start()
        threading.Thread(target=self._watch, daemon=True).start()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        description = "; ".join(filter(None, [self.bridge.engine.description, self._images]))
        logger.info("serving %s at http://%s with %s", self._name, address, description)

        self.bridge.run(lambda: http.is_alive() and not self.bridge.failure and time.monotonic() < self._deadline)
        died = self.bridge.failure is not None
        if died:
            time.sleep(LINGER_SECONDS)
        else:
            self.bridge.fail("the server is shutting down")
        self._http.should_exit = True
        http.join(timeout=2)
        self.bridge.engine.runner.close()
        self._done.set()
        return int(died)

    def _rank_failed(self, reason: str) -> None:
        logger.error("the engine has died: %s", reason)
        self.bridge.fail(f"the engine has died: {reason}")
        self._exit_by = time.monotonic() + LINGER_SECONDS + _GRACE_SECONDS

    def _watch(self) -> None:
        """The engine's thread may never return: from a kernel, or from a collective with a lost rank."""
        while not self._done.wait(0.2):
            self.bridge.metrics.report()
            if time.monotonic() > self._exit_by:
                self.bridge.fail(self.bridge.failure or "the server is shutting down")
                logger.error("the engine did not finish its step, so the server exits without it")
                time.sleep(0.5)  # for open requests to be told
                os._exit(1)
