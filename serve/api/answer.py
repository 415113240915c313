"""The response to a generation request. It always ends in a whole answer or an explicit error."""

import asyncio
import json
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..engine.generation import Generation, Update
from .access import Record
from .bridge import Bridge, Inbox
from .choices import Choice
from .errors import ApiError
from .limits import Lanes
from .protocol import Body

_PART_BYTES = 1 << 20

logger = logging.getLogger(__name__)

Updates = dict[Generation, list[Update]]


class Answer(Response):
    def __init__(self, bridge: Bridge, lanes: Lanes, body: Body, choices: Sequence[Choice], model: str) -> None:
        super().__init__()
        self._bridge, self._lanes = bridge, lanes
        self._streamed, self._with_usage = body.stream, body.stream_options.include_usage
        self._running_usage = self._with_usage and body.stream_options.continuous_usage_stats
        self._record = Record()
        self._choices = {choice.generation: choice for choice in choices}
        self._prompt_tokens = sum(len(generation.prompt) for generation in self._choices if generation.index == 0)
        kind = choices[0]
        self._envelope = {
            "id": f"{kind.id_prefix}-{uuid.uuid4().hex}",
            "object": kind.chunk if body.stream else kind.whole,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._record = scope["record"]
        self._record.prompt_tokens = self._prompt_tokens
        with self._bridge.submit(list(self._choices)) as inbox:
            answering = asyncio.create_task((self._stream if self._streamed else self._whole)(inbox, send))
            leaving = asyncio.create_task(_disconnect(receive))
            try:
                done, _ = await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
        if answering in done:
            answering.result()

    async def _whole(self, inbox: Inbox, send: Send) -> None:
        cost = 0
        async for updates in self._updates(inbox):
            cost += (new_cost := self._cost(updates))
            await self._lanes.spell(new_cost, partial(self._add, updates))
        pieces = await self._lanes.spell(cost, self._document)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_pieces(send, pieces, last=True)

    async def _stream(self, inbox: Inbox, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        fault = None
        try:
            async for updates in self._updates(inbox):
                events = await self._lanes.spell(self._cost(updates), partial(self._events, updates))
                await _send_pieces(send, events, last=False)
        except ApiError as error:
            fault = error
        except asyncio.CancelledError:
            self._record.status = Record.status
            raise
        except Exception:
            logger.exception("a stream failed")
            fault = ApiError(500, "the server failed while streaming")
        self._record.status = fault.status if fault else 200
        await send({"type": "http.response.body", "body": self._closing(fault)})

    def _closing(self, error: ApiError | None) -> bytes:
        usage = self._with_usage and self._envelope | {"choices": [], "usage": self._usage()}
        return (_event(error.body if error else usage) if error or usage else b"") + b"data: [DONE]\n\n"

    async def _updates(self, inbox: Inbox) -> AsyncIterator[Updates]:
        """Everything that has arrived since the last time, so that a slow reader gets fewer, longer chunks."""
        unfinished = len(self._choices)
        while unfinished:
            arrived = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            updates: Updates = defaultdict(list)
            self._record.first_token = self._record.first_token or time.monotonic()
            for update in arrived:
                if not update.error:
                    updates[update.generation].append(update)
                    self._record.tokens += update.token is not None
                    unfinished -= update.last
            if updates:
                yield updates
            if error := next((update.error for update in arrived if update.error), None):
                raise ApiError(503 if self._bridge.failure else 500, error)

    def _cost(self, updates: Updates) -> int:
        return sum(self._choices[generation].cost(new) for generation, new in updates.items())

    def _add(self, updates: Updates) -> None:
        for generation, new in updates.items():
            self._choices[generation].add(new)

    def _events(self, updates: Updates) -> list[bytes]:
        self._add(updates)
        usage = {"usage": self._usage() if self._running_usage else None} if self._with_usage else {}
        opening = _opening(self._envelope | usage)
        return [f"data: {opening}{self._choices[each].take(True)}]}}\n\n".encode() for each in updates]

    def _document(self) -> list[bytes]:
        opening = _opening(self._envelope | {"usage": self._usage()})
        choices = enumerate(self._choices.values())
        return [*(f"{', ' if at else opening}{choice.take(False)}".encode() for at, choice in choices), b"]}"]

    def _usage(self) -> dict[str, int]:
        prompt, generated = self._prompt_tokens, self._record.tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def _opening(envelope: Mapping[str, object]) -> str:
    """An object's JSON up to its first choice."""
    return f'{json.dumps(envelope)[:-1]}, "choices": ['


async def _send_pieces(send: Send, pieces: list[bytes], last: bool) -> None:
    """Large ones go a part at a time, so that a slow reader makes the socket hold no copy of them."""
    if sum(map(len, pieces)) <= _PART_BYTES:
        return await send({"type": "http.response.body", "body": b"".join(pieces), "more_body": not last})
    for piece in pieces:
        for start in range(0, len(piece), _PART_BYTES):
            await send({"type": "http.response.body", "body": piece[start : start + _PART_BYTES], "more_body": True})
            await asyncio.sleep(0)  # to a fast reader, sending never yields
    await send({"type": "http.response.body", "more_body": not last})


def _event(data: object) -> bytes:
    return b"data: " + json.dumps(data).encode() + b"\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
