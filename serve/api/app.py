"""The routes."""

import hmac
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from fp8_format.errors import Fp8KitError

from ..engine.generation import Generation
from .answer import Answer
from .bridge import Bridge
from .choices import ChatChoice, Choice, TextChoice
from .errors import ApiError, json_response
from .limits import Lanes, Turnstile, fitted
from .protocol import Body, ChatBody, CompletionBody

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
    lanes = Lanes()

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

    def generations(ids: Sequence[int], body: CompletionBody | ChatBody, sequences: int) -> list[Generation]:
        params = fitted(body.params, body.asked_tokens, len(ids), sequences, prompts.max_length)
        bridge.check_room(sequences)  # this also ends a long batch's preparation when the server stops
        return prompts.generations(ids, params, continues=isinstance(body, CompletionBody))

    def text_choices(body: CompletionBody) -> list[Choice]:
        batch, choices = body.prompts(), list[Choice]()
        for prompt in batch:
            made, echo = generations(prompts.encode(prompt), body, len(batch) * body.n), None
            if body.echo:
                echo = prompt if isinstance(prompt, str) else prompts.tokenizer.decode(prompt, body.skip_special_tokens)
            choices += [TextChoice(len(choices) + each.index, each, prompts.tokenizer, echo) for each in made]
        return choices

    def chat_choices(body: ChatBody) -> list[Choice]:
        made = generations(prompts.encode_chat(body.turns(), **body.chat_template_kwargs), body, body.n)
        return [ChatChoice(each.index, each, prompts.tokenizer) for each in made]

    async def answer(request: Request, kind: type[B], choices: Callable[[B], list[Choice]]) -> Response:
        def prepare(raw: bytearray) -> Response:
            try:
                bridge.check_room(1)  # under overload, refuse before the cost of parsing and tokenizing
                body = kind.parse(raw)
                require_model(body.model)
                return Answer(bridge, lanes, body, choices(body), name)
            except (ApiError, Fp8KitError) as error:  # raised through a future, it would keep the parsed body alive
                return _error_response(error)

        async with lanes.body(request) as raw:
            return await lanes.prepare(len(raw), partial(prepare, raw))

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
    app.add_middleware(Turnstile)
    for kind in (ApiError, Fp8KitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _as_error)
    return app


async def _as_error(_request: Request, error: Exception) -> Response:
    return _error_response(error)


def _error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, Fp8KitError | ClientDisconnect):
        error = ApiError(400, str(error))
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed")).response()
