"""The routes."""

import hmac
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from fp8_format import __version__
from fp8_format.errors import ContextOverflow, Fp8KitError

from ..chat.requests import Chat
from ..engine.generation import Generation
from .access import AccessLog
from .answer import Answer
from .bridge import Bridge
from .choices import ChatChoice, Choice, TextChoice
from .errors import ApiError, json_response
from .limits import Lanes, Turnstile, fitted
from .protocol import ChatBody, CompletionBody, DetokenizeBody, Parsed, TokenizeBody
from .responses import ResponsesAnswer, ResponsesBody
from .tokens import detokenize, tokenize

B = TypeVar("B", bound=Parsed)


def create_app(bridge: Bridge, name: str, api_key: str | None, origins: Sequence[str], log_requests: bool) -> ASGIApp:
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

    def generations(
        ids: Sequence[int], body: CompletionBody | ChatBody, sequences: int, chat: Chat | None = None
    ) -> list[Generation]:
        params = fitted(body.params, body.asked_tokens, len(ids), sequences, prompts.max_length)
        bridge.check_room(sequences)  # this also ends a long batch's preparation when the server stops
        return prompts.generations(ids, params, chat)

    def complete(body: CompletionBody) -> Response:
        batch, choices = body.prompts(), list[Choice]()
        for prompt in batch:
            ids, echo = prompts.encode(prompt, body.params), None
            made = generations(ids, body, len(batch) * body.n)
            if body.echo:
                whole = isinstance(prompt, str) and not body.truncate_prompt_tokens
                echo = str(prompt) if whole else prompts.tokenizer.decode([*ids], body.skip_special_tokens)
            choices += [TextChoice(len(choices) + each.index, each, prompts.tokenizer, echo) for each in made]
        return Answer(bridge, lanes, body, choices, name)

    def chat_choices(body: ChatBody) -> list[Choice]:
        chat = prompts.render(body.turns(), body.options, body.params.structured_outputs is not None)
        made = generations(prompts.encode(chat.text, body.params, special_tokens=False), body, body.n, chat)
        return [ChatChoice(each.index, each, prompts.tokenizer) for each in made]

    def chat(body: ChatBody) -> Response:
        return Answer(bridge, lanes, body, chat_choices(body), name)

    def respond(body: ResponsesBody) -> Response:
        return ResponsesAnswer(bridge, lanes, body.chat, chat_choices(body.chat), name).begin(body)

    def handler(kind: type[B], act: Callable[[B], Response]) -> Callable[[Request], Awaitable[Response]]:
        def parse(raw: bytearray) -> "Response | B":
            if kind not in (TokenizeBody, DetokenizeBody):
                bridge.check_room(1)  # under overload, refuse before the cost of parsing and tokenizing
            body = kind.parse(raw)
            require_model(body.model)
            return body if body.has_grammar else act(body)

        async def handle(request: Request) -> Response:
            async with lanes.body(request) as raw:
                made = await lanes.prepare(len(raw), partial(_or_refusal, parse, raw))
                return made if isinstance(made, Response) else await lanes.compile(partial(_or_refusal, act, made))

        return handle

    app = FastAPI(title="fp8kit", version=__version__, docs_url=None, redoc_url=None)
    guarded = APIRouter(dependencies=[Depends(authorise)])
    routes: dict[str, tuple[Any, Any]] = {
        "/v1/completions": (CompletionBody, complete),
        "/v1/chat/completions": (ChatBody, chat),
        "/v1/responses": (ResponsesBody, respond),
        "/tokenize": (TokenizeBody, partial(tokenize, prompts)),
        "/detokenize": (DetokenizeBody, partial(detokenize, prompts)),
    }
    for path, (kind, act) in routes.items():
        guarded.add_api_route(path, handler(kind, act), methods=["POST"], name=path, openapi_extra=_described(kind))

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def model(model: str) -> Response:
        require_model(model)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return ApiError(503, bridge.failure).response() if bridge.failure else json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(bridge.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    app.include_router(guarded)
    app.add_middleware(Turnstile)
    for kind in (ApiError, Fp8KitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _as_error)
    shared = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "expose_headers": ["X-Request-Id"]}
    paths = {*routes, "/v1/models", "/version", "/openapi.json"}
    return AccessLog(CORSMiddleware(app, origins, **shared) if origins else app, bridge.metrics, paths, log_requests)  # type: ignore[arg-type]


def _described(kind: type[Parsed]) -> dict[str, Any]:
    """Its body for /openapi.json. FastAPI cannot tell, since the handlers parse it themselves."""
    schema = kind.model_json_schema()
    for field in schema["properties"].values():
        field |= schema["$defs"][field.pop("$ref").rpartition("/")[2]] if "$ref" in field else {}
    schema.pop("$defs", None)
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _or_refusal(work: Callable[[Any], Any], given: object) -> Any:
    try:
        return work(given)
    except (ApiError, Fp8KitError) as error:  # raised through a future, it would keep the parsed body alive
        return _error_response(error)


async def _as_error(_request: Request, error: Exception) -> Response:
    return _error_response(error)


def _error_response(error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, error.detail)
    elif isinstance(error, ContextOverflow):
        error = ApiError(
            400, str(error), "max_tokens" if "for the prompt" in str(error) else None, "context_length_exceeded"
        )
    elif isinstance(error, Fp8KitError | ClientDisconnect):
        error = ApiError(400, str(error))
    return (error if isinstance(error, ApiError) else ApiError(500, "the server failed")).response()
