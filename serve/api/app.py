"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp

from fp8_format import __version__
from fp8_format.errors import Fp8KitError

from ..chat.frontend import Frontend
from .access import AccessLog
from .bridge import Bridge
from .errors import ApiError, json_response
from .handlers import Handlers, Query, error_response
from .limits import Turnstile
from .protocols.body import Body
from .protocols.chat import ChatCompletions
from .protocols.completions import Completions
from .protocols.exchange import Exchange
from .protocols.messages import Messages, count_tokens
from .protocols.messages_body import MessagesBody
from .protocols.responses import Responses
from .protocols.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize

PROTOCOLS: dict[str, type[Exchange]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
QUERIES: dict[str, tuple[type[Body], Query]] = {
    "/tokenize": (TokenizeBody, tokenize),
    "/detokenize": (DetokenizeBody, detokenize),
    "/v1/messages/count_tokens": (MessagesBody, count_tokens),
}


def create_app(
    frontend: Frontend,
    bridge: Bridge,
    names: Sequence[str],
    keys: Sequence[str],
    origins: Sequence[str],
    log_requests: bool,
) -> ASGIApp:
    handlers = Handlers(frontend, bridge, names, keys)
    app = FastAPI(title="fp8kit", version=__version__, docs_url=None, redoc_url=None)
    for path, protocol in PROTOCOLS.items():
        _post(app, path, protocol.body_type, partial(handlers.generate, protocol))
    for path, (kind, answer) in QUERIES.items():
        _post(app, path, kind, partial(handlers.query, _protocol_at(path), kind, answer))
    card = {"object": "model", "created": int(time.time()), "owned_by": "fp8kit", "max_model_len": frontend.max_length}

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        handlers.authorise(request)
        return json_response({"object": "list", "data": [{"id": name, **card} for name in names]})

    @app.get("/v1/models/{model:path}")
    async def model(request: Request, model: str) -> Response:
        handlers.authorise(request)
        handlers.require_model(model)
        return json_response({"id": model if model in names else names[0], **card})

    @app.get("/health")
    async def health() -> Response:
        if bridge.failure:
            raise ApiError(503, bridge.failure)
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(bridge.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    app.add_middleware(Turnstile)
    for failure in (ApiError, Fp8KitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _as_error)
    outer: ASGIApp = app
    if origins:
        outer = CORSMiddleware(app, origins, ["GET", "POST"], allow_headers=["*"], expose_headers=["X-Request-Id"])
    logged = {*PROTOCOLS, *QUERIES, "/v1/models", "/version", "/openapi.json"}
    return AccessLog(outer, bridge.metrics, logged, log_requests)


def _post(app: FastAPI, path: str, kind: type[Body], handle: Callable[[Request], Awaitable[Response]]) -> None:
    async def endpoint(request: Request) -> Response:
        return await handle(request)

    app.add_api_route(path, endpoint, methods=["POST"], name=path, openapi_extra=_described(kind))


def _described(kind: type[Body]) -> dict[str, Any]:
    """Its body for /openapi.json. FastAPI cannot tell, since the handlers parse it themselves."""
    schema = kind.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(value: Any) -> Any:
        if isinstance(value, list):
            return [inlined(item) for item in value]
        if not isinstance(value, dict):
            return value
        referred = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else {}
        return {key: inlined(item) for key, item in (referred | value).items() if key != "$ref"}

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inlined(schema)}}}}


def _protocol_at(path: str) -> type[Exchange]:
    """Whose shape an error takes."""
    return next((protocol for route, protocol in PROTOCOLS.items() if path.startswith(route)), ChatCompletions)


async def _as_error(request: Request, error: Exception) -> Response:
    return error_response(_protocol_at(request.scope["path"]), error)
