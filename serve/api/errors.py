"""A refusal or a failure. Each protocol gives it its own shape."""

import json
import operator
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from fp8_format.errors import ContextOverflow, Fp8KitError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:1000])
        self.status = status
        self.param = param and param[:100]
        self.code = code

    @property
    def headers(self) -> dict[str, str] | None:
        return _HEADERS.get(self.status)


class Overflow(ApiError):
    """It keeps the numbers, since each protocol's clients look for them in other words."""

    def __init__(self, error: ContextOverflow) -> None:
        super().__init__(400, str(error), error.parameter, "context_length_exceeded")
        self.prompt = error.prompt
        self.longest_prompt = error.context - 1  # an answer needs a token


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, ContextOverflow):
        return Overflow(error)
    if isinstance(error, Fp8KitError | ClientDisconnect):
        return ApiError(400, str(error))
    return ApiError(500, "the server failed")


def encode_json(value: Any) -> bytes:
    """Escaped to ASCII, so that no text can fail to encode.

    A function stands for its result. A long list is best made of those: its items then never exist all at once,
    and other threads get the interpreter between them.
    """
    return _ENCODER.encode(value).encode()


_ENCODER = json.JSONEncoder(default=operator.call, check_circular=False)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_json(body), status, headers, "application/json")
