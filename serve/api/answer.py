"""The response to a generation request. It always ends in a whole answer or an explicit error."""

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..generation import Generation, Update
from .bridge import Bridge, Inbox
from .choices import ChatChoice, TextChoice
from .errors import ApiError, json_response
from .protocol import Body

logger = logging.getLogger(__name__)

Updates = dict[Generation, list[Update]]


class Answer(Response):
    def __init__(self, bridge: Bridge, body: Body, choices: Sequence[ChatChoice | TextChoice], model: str) -> None:
        super().__init__()
        self._bridge, self._request = bridge, body
        self._choices = {choice.generation: choice for choice in choices}
        self._generated = 0
        kind = choices[0]
        self._envelope = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._bridge.submit(list(self._choices)) as inbox:
            answering = asyncio.create_task(self._stream(inbox, send) if self._request.stream else self._whole(inbox))
            leaving = asyncio.create_task(_disconnect(receive))
            try:
                done, _ = await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
        if answering in done and (response := answering.result()):
            await response(scope, receive, send)

    async def _whole(self, inbox: Inbox) -> Response:
        collected: Updates = {generation: [] for generation in self._choices}
        async for updates in self._updates(inbox):
            for generation, new in updates.items():
                collected[generation] += new
        choices = await self._render(collected)
        return json_response(self._envelope | {"choices": choices, "usage": self._usage()})

    async def _stream(self, inbox: Inbox, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with_usage = self._request.stream_options.include_usage
        envelope = self._envelope | ({"usage": None} if with_usage else {})
        try:
            async for updates in self._updates(inbox):
                events = b"".join(_event(envelope | {"choices": [choice]}) for choice in await self._render(updates))
                await send({"type": "http.response.body", "body": events, "more_body": True})
            closing = _event(envelope | {"choices": [], "usage": self._usage()}) if with_usage else b""
        except ApiError as error:
            closing = _event(error.body)
        except Exception:
            logger.exception("a stream failed")
            closing = _event(ApiError(500, "the server failed while streaming").body)
        await send({"type": "http.response.body", "body": closing + b"data: [DONE]\n\n"})

    async def _updates(self, inbox: Inbox) -> AsyncIterator[Updates]:
        """Everything that has arrived since the last time, so that a slow reader gets fewer, longer chunks."""
        unfinished = len(self._choices)
        while unfinished:
            arrived = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            updates: Updates = defaultdict(list)
            for update in arrived:
                if not update.error:
                    updates[update.generation].append(update)
                    self._generated += update.token is not None
                    unfinished -= update.last
            if updates:
                yield updates
            if error := next((update.error for update in arrived if update.error), None):
                raise ApiError(503 if self._bridge.failure else 500, error)

    async def _render(self, updates: Updates) -> list[dict[str, Any]]:
        def render() -> list[dict[str, Any]]:
            return [self._choices[generation].render(new, self._request.stream) for generation, new in updates.items()]

        # Spelling out thousands of logprobs would hold up every other stream.
        return render() if next(iter(updates)).params.logprobs is None else await run_in_threadpool(render)

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(generation.prompt) for generation in self._choices if generation.index == 0)
        return {"prompt_tokens": prompt, "completion_tokens": self._generated, "total_tokens": prompt + self._generated}


def _event(data: object) -> bytes:
    return b"data: " + json.dumps(data).encode() + b"\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
