"""Sends a request's answers as the engine makes them. It always ends in a whole response or an explicit error."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..chat.answers import Whole
from ..engine.generation import Update
from .access import Record
from .bridge import Bridge, Inbox
from .errors import ApiError, encode_json
from .limits import Lanes
from .protocols.exchange import Exchange, Frame

_PART_BYTES = 1 << 20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)

Updates = dict[int, list[Update]]  # by the answer's index


class Reply(Response):
    def __init__(self, bridge: Bridge, lanes: Lanes, exchange: Exchange, streamed: bool) -> None:
        super().__init__()
        self._bridge = bridge
        self._lanes = lanes
        self._exchange = exchange
        self._streamed = streamed
        self._answers = exchange.context.answers
        self._indices = {answer.generation: index for index, answer in enumerate(self._answers)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record: Record = scope["record"]
        record.prompt_tokens = sum(len(generation.prompt) for generation in self._indices if generation.index == 0)
        respond = self._stream if self._streamed else self._whole
        with self._bridge.submit(list(self._indices), self._answers[0].tells_cached) as inbox:
            answering = asyncio.create_task(respond(self._updates(inbox, record), record, send))
            leaving = asyncio.create_task(disconnect(receive))
            try:
                done, _ = await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
        if answering in done:
            answering.result()

    async def _whole(self, arrivals: AsyncIterator[Updates], _record: Record, send: Send) -> None:
        wholes = [Whole() for _ in self._answers]
        async for updates in arrivals:
            for index, new in updates.items():
                wholes[index].add(self._answers[index].read(new))
        cost = sum(self._cost(index, len(whole.logprobs)) for index, whole in enumerate(wholes))
        document = await self._lanes.spell(cost, lambda: encode_json(self._exchange.whole(wholes)))
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(document))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_body(send, document, last=True)

    async def _stream(self, arrivals: AsyncIterator[Updates], record: Record, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        fault = None
        try:
            async for updates in arrivals:
                cost = sum(self._cost(index, len(new)) for index, new in updates.items())
                await _send_body(send, await self._lanes.spell(cost, partial(self._chunks, updates)), last=False)
        except ApiError as error:
            fault = error
        except asyncio.CancelledError:
            record.status = Record.status
            raise
        except Exception:
            logger.exception("a stream failed")
            fault = ApiError(500, "the server failed while streaming")
        record.status = fault.status if fault else 200
        await _send_body(send, _encode(self._exchange.closing(fault)), last=True)

    async def _updates(self, inbox: Inbox, record: Record) -> AsyncIterator[Updates]:
        """Everything that has arrived since the last time, so that a slow reader gets fewer, longer chunks."""
        unfinished = len(self._answers)
        while unfinished:
            arrived = [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
            record.first_token = record.first_token or time.monotonic()
            updates: Updates = defaultdict(list)
            error = None
            for update in arrived:
                if update.error:
                    error = update.error
                    continue
                updates[self._indices[update.generation]].append(update)
                record.tokens += update.token is not None
                unfinished -= update.last
            if updates:
                yield updates
            if error:
                raise ApiError(503 if self._bridge.failure else 500, error)

    def _chunks(self, updates: Updates) -> bytes:
        frames = []
        for index, new in updates.items():
            frames += self._exchange.chunk(index, self._answers[index].read(new))
        return _encode(frames)

    def _cost(self, index: int, tokens: int) -> int:
        """The logprobs that are spelled with so many tokens of an answer."""
        generation = self._answers[index].generation
        if generation.params.logprobs is None:
            return 0
        return (tokens + len(generation.prompt_logprobs)) * (1 + generation.params.logprobs)


def _encode(frames: Iterable[Frame]) -> bytes:
    lines = []
    for data, name in frames:
        if name:
            lines.append(b"event: %s\n" % name.encode())
        lines.append(b"data: %s\n\n" % (data.encode() if isinstance(data, str) else encode_json(data)))
    return b"".join(lines)


async def _send_body(send: Send, body: bytes, last: bool) -> None:
    """A large one goes a part at a time, so that a slow reader makes the socket hold no copy of it."""
    start = 0
    while len(body) - start > _PART_BYTES:
        await send({"type": "http.response.body", "body": body[start : start + _PART_BYTES], "more_body": True})
        await asyncio.sleep(0)  # to a fast reader, sending never yields
        start += _PART_BYTES
    await send({"type": "http.response.body", "body": body[start:], "more_body": not last})


async def disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
