"""What one request may cost. Each limit is checked before its cost is paid, and costly work waits in its own lane."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from fp8_format.errors import ContextOverflow

from ..params import SamplingParams
from .errors import ApiError

MAX_BODY_BYTES = 8 << 20  # not counting its images
MAX_BODY_BYTES_WITH_IMAGES = 48 << 20
MAX_HELD_BYTES = 128 << 20  # of large bodies, over all requests that are being read or prepared
BODY_SECONDS = 300
MAX_VALUES = 1 << 17  # JSON arrays, objects and strings: each can take 25 times its text to hold
MAX_SEQUENCES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_TOKENIZED = 1 << 20  # characters for /tokenize, and tokens for /detokenize
# Over all of a request's sequences:
MAX_PROMPT_TOKENS = 1 << 22  # an echoed logprob counts as one more
MAX_ANSWER_TOKENS = 1 << 24
MAX_ANSWER_LOGPROBS = 1 << 21  # alternatives included

_SMALL_BYTES, _MEDIUM_BYTES = 32 << 10, 1 << 20
_INLINE_LOGPROBS = 256  # spelling these takes less than a hand-over to a thread
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)

T = TypeVar("T")


class Lanes:
    """Threads for the work around the engine. They are few, since each takes the interpreter from it."""

    def __init__(self, takes_images: bool) -> None:
        self._most_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
        self._held_scale = self._most_bytes // MAX_BODY_BYTES  # so that as many bodies fit
        self._small, self._medium, self._large, self._spelling = (ThreadPoolExecutor(count) for count in (2, 1, 1, 1))
        self._grammars = ThreadPoolExecutor(4)  # these leave the interpreter free
        self._held_bytes = 0

    @contextlib.asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        too_large = ApiError(413, f"the body is over {self._most_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > self._most_bytes:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for piece in request.stream():
                    body += piece
                    self._held_bytes += len(piece)
                    if len(body) > self._most_bytes:
                        raise too_large
                    if len(body) > _SMALL_BYTES and self._held_bytes > MAX_HELD_BYTES * self._held_scale:
                        raise ApiError(429, "too many large requests: try again shortly", code="rate_limit_exceeded")
            yield body
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s") from None
        finally:
            self._held_bytes -= len(body)

    async def prepare(self, size: int, work: Callable[[], T]) -> T:
        """A body waits only behind others of about its size."""
        lane = self._small if size <= _SMALL_BYTES else self._medium if size <= _MEDIUM_BYTES else self._large
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    async def compile(self, work: Callable[[], T]) -> T:
        """So that a slow grammar holds up no request that has none."""
        return await asyncio.get_running_loop().run_in_executor(self._grammars, work)

    async def spell(self, logprobs: int, work: Callable[[], T]) -> T:
        if logprobs <= _INLINE_LOGPROBS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._spelling, work)


class Turnstile:
    """Lets a burst in a few requests to each turn of the event loop, so that streams and /health go on between."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._places = app, asyncio.Semaphore(16)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            async with self._places:
                await asyncio.sleep(0)
        await self._app(scope, receive, send)


def check_values(raw: bytes | bytearray) -> None:
    """The parser holds the interpreter until it is done, so a body's values are counted first."""
    if len(raw) > MAX_BODY_BYTES:
        check_bytes_beside_images(2 * raw.count(b","))  # a number takes two with its comma, and base64 has no commas
    if raw.count(b"[") + raw.count(b"{") + raw.count(b'"') // 2 > MAX_VALUES:  # text may hold these too
        bare, strings = _JSON_STRING.subn(b"", raw, MAX_VALUES + 1)
        if strings + bare.count(b"[") + bare.count(b"{") > MAX_VALUES:
            raise ApiError(400, f"the body has over {MAX_VALUES} arrays, objects and strings, keys included")


def check_bytes_beside_images(count: int) -> None:
    if count > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes, not counting images")


def fitted(params: SamplingParams, asked: int | None, prompt: int, sequences: int, context: int) -> SamplingParams:
    """For one of a request's `sequences`, which share its limits equally.

    An answer length that was `asked` for is kept or refused. The default is cut to fit.
    """
    echoed = params.prompt_logprobs
    if prompt * sequences * (1 if echoed is None else 2 + echoed) > MAX_PROMPT_TOKENS:
        raise ApiError(400, f"a request may hold {MAX_PROMPT_TOKENS} prompt tokens and logprobs in all: split it")
    if asked and prompt < context < prompt + asked:
        need = f"the request needs {prompt} for the prompt and {asked} for the answer"
        raise ContextOverflow(context, prompt, need, "max_tokens")
    most, limit = MAX_ANSWER_TOKENS // sequences, f"{MAX_ANSWER_TOKENS} tokens"
    if params.logprobs is not None:
        most, limit = MAX_ANSWER_LOGPROBS // (sequences * (1 + params.logprobs)), f"{MAX_ANSWER_LOGPROBS} logprobs"
    if (asked or 0) > most:
        raise ApiError(
            400, f"a request's answers may hold {limit} in all: lower max_tokens to {most}, or split it", "max_tokens"
        )
    return params if params.max_tokens is not None else replace(params, max_tokens=most)
