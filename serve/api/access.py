"""Around every request: its id, its line in the log, and the count of errors. None of its text is logged."""

import logging
import re
import time
import uuid
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .metrics import Metrics

_QUIET = ("/health", "/metrics")  # probed all day
_GONE = 499  # as nginx logs a client that left before the response

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """An answer fills in its part, under the scope's key `record`."""

    status: int = _GONE
    prompt_tokens: int = 0
    tokens: int = 0
    first_token: float | None = None  # on the monotonic clock


class AccessLog:
    def __init__(self, app: ASGIApp, metrics: Metrics, paths: set[str], log: bool) -> None:
        """Only the `paths` of routes are logged, since any other is the client's text."""
        self._app, self._metrics, self._paths, self._log = app, metrics, paths, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope["headers"]).get(b"x-request-id", b"")
        name = given if re.fullmatch(rb"[\w.:-]{1,128}", given) else uuid.uuid4().hex.encode()
        scope["record"], started = (record := Record()), time.monotonic()

        async def labelled(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", name)]
            await send(message)

        try:
            await self._app(scope, receive, labelled)
        finally:
            if record.status >= 400:
                self._metrics.http_errors.labels(record.status).inc()
            if self._log and scope["path"] not in _QUIET:
                route = f"{scope['method']} {scope['path']}" if scope["path"] in self._paths else "other"
                first = f" first_token={record.first_token - started:.3f}s" if record.first_token else ""
                counts = f"prompt_tokens={record.prompt_tokens} tokens={record.tokens}{first}"
                seconds = time.monotonic() - started
                logger.info("%s id=%s status=%d %s total=%.3fs", route, name.decode(), record.status, counts, seconds)
