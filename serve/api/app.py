"""The routes."""

import asyncio
import hmac
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from fp8_format.errors import Fp8KitError

from ..generation import Generation
from .answer import Answer
from .bridge import Bridge
from .choices import ChatChoice, TextChoice
from .errors import ApiError, json_response
from .protocol import MAX_BODY_BYTES, MAX_PROMPT_TOKENS, Body, ChatBody, CompletionBody

B = TypeVar("B", bound=Body)


def create_app(bridge: Bridge, name: str, api_key: str | None = None) -> FastAPI:
    prompts = bridge.engine.prompts
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fp8kit",
        "max_model_len": prompts.max_length,
    }
    tokenizing = asyncio.Semaphore(4)  # threads: more would only take the GIL from the engine

    async def authorise(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            hmac.compare_digest(given.strip().encode("latin-1"), api_key.strip().encode())
            and scheme.lower() == "bearer"
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def require_model(asked: str | None) -> None:
        if asked and asked.rstrip("/") != name.rstrip("/"):
            raise ApiError(404, f"this server has the model {name!r}, not {asked[:200]!r}", "model", "model_not_found")

    def fitting(generations: list[Generation], body: Body, sequences: int) -> list[Generation]:
        """`sequences` are those of the whole request, which share its limit equally."""
        echoed = generations[0].params.prompt_logprobs
        if len(generations[0].prompt) * sequences * (1 if echoed is None else 2 + echoed) > MAX_PROMPT_TOKENS:
            raise ApiError(400, f"a request may hold {MAX_PROMPT_TOKENS} prompt tokens and logprobs in all: split it")
        if (body.asked_tokens or 0) > generations[0].limit:
            message = (
                f"the context holds {prompts.max_length} tokens, and the request needs {len(generations[0].prompt)} "
                f"for the prompt and {body.asked_tokens} for the answer"
            )
            raise ApiError(400, message, "max_tokens", "context_length_exceeded")
        return generations

    def text_choices(body: CompletionBody) -> list[TextChoice]:
        params, choices = body.params(), list[TextChoice]()
        batch = body.prompts()
        for prompt in batch:
            generations, echo = fitting(prompts.complete(prompt, params), body, len(batch) * body.n), None
            if body.echo:
                echo = (
                    prompt if isinstance(prompt, str) else prompts.tokenizer.decode(prompt, params.skip_special_tokens)
                )
            choices += [TextChoice(len(choices) + each.index, each, prompts.tokenizer, echo) for each in generations]
        return choices

    def chat_choices(body: ChatBody) -> list[ChatChoice]:
        generations = fitting(prompts.chat(body.turns(), body.params(), **body.chat_template_kwargs), body, body.n)
        return [ChatChoice(each.index, each, prompts.tokenizer) for each in generations]

    async def answer(
        request: Request, kind: type[B], choices: Callable[[B], list[TextChoice] | list[ChatChoice]]
    ) -> Answer:
        def prepare(raw: bytes) -> Answer:
            body = kind.parse(raw)
            require_model(body.model)
            return Answer(bridge, body, choices(body), name)

        raw = await _read_body(request)
        bridge.check_room(1)  # under overload, refuse before the cost of tokenizing
        async with tokenizing:
            return await run_in_threadpool(prepare, raw)

    app = FastAPI(title="fp8kit", openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionBody, text_choices)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatBody, chat_choices)

    @v1.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @v1.get("/models/{model:path}")
    async def model(model: str) -> Response:
        require_model(model)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return ApiError(503, bridge.failure).response() if bridge.failure else json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(bridge.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(v1)
    for kind in (ApiError, Fp8KitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _as_error)
    return app


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is over {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _as_error(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, Fp8KitError | ClientDisconnect):
        error = ApiError(400, str(error))
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed")).response()
