"""What happens to a request that has a body: it is let in, parsed and prepared, each in its lane."""

import hmac
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from fp8_format.errors import Fp8KitError

from ..chat.frontend import Frontend
from ..chat.messages import Request
from .bridge import Bridge
from .errors import ApiError, as_api_error, json_response
from .limits import Lanes, fitted
from .protocols.body import Body
from .protocols.exchange import Context, Exchange, Json
from .reply import Reply

Query = Callable[[Frontend, Any], Json]  # answers a body without the engine


class Handlers:
    def __init__(self, frontend: Frontend, bridge: Bridge, names: Sequence[str], keys: Sequence[str]) -> None:
        """Responses carry the first of the model's `names`."""
        self._frontend = frontend
        self._bridge = bridge
        self._names = names
        self._keys = [key.strip() for key in keys]
        self._lanes = Lanes()

    def authorise(self, http: HttpRequest) -> str | None:
        """Returns the client's key. Where none is needed, one that is given still tells clients apart."""
        scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
        given = [http.headers.get("x-api-key", "").strip()]
        if scheme.lower() == "bearer":
            given.insert(0, bearer.strip())
        given = [offer for offer in given if offer]  # or a blank key would let in whoever gives none
        if not self._keys:
            return next(iter(given), None)
        for key in self._keys:
            if any(hmac.compare_digest(offer.encode("latin-1"), key.encode()) for offer in given):
                return key
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def require_model(self, asked: str | None) -> None:
        if asked and all(asked.rstrip("/") != name.rstrip("/") for name in self._names):
            message = f"this server has the model {self._names[0]!r}, not {asked[:200]!r}"
            raise ApiError(404, message, "model", "model_not_found")

    async def generate(self, protocol: type[Exchange], http: HttpRequest) -> Response:
        key = self.authorise(http)

        def parse(raw: bytearray) -> Response | Callable[[], Response]:
            self._bridge.check_room(1)  # under overload, refuse before the cost of parsing and tokenizing
            body = self._read(protocol.body_type, raw)
            request = protocol.parse(body)
            # A key that nobody checks is most often a placeholder, such as "EMPTY", which strangers send too.
            named = bool(self._keys) or any(request.owner)
            request = replace(request, owner=(key, *request.owner), tell_cached=named)
            begin = partial(self._begin, protocol, body, request)
            return begin if _has_grammar(request) else begin()

        async with self._lanes.body(http) as raw:
            made = await self._lanes.prepare(len(raw), partial(_or_refusal, protocol, partial(parse, raw)))
            if isinstance(made, Response):
                return made
            return await self._lanes.compile(partial(_or_refusal, protocol, made))

    async def query(self, protocol: type[Exchange], kind: type[Body], answer: Query, http: HttpRequest) -> Response:
        self.authorise(http)

        def respond(raw: bytearray) -> Response:
            return json_response(answer(self._frontend, self._read(kind, raw)))

        async with self._lanes.body(http) as raw:
            return await self._lanes.prepare(len(raw), partial(_or_refusal, protocol, partial(respond, raw)))

    def _read(self, kind: type[Body], raw: bytearray) -> Body:
        body = kind.read(raw)
        self.require_model(body.model)
        return body

    def _begin(self, protocol: type[Exchange], body: Body, request: Request) -> Response:
        frontend = self._frontend
        sequences = max(len(request.prompts), 1) * request.params.n
        answers = []
        for ids, chat in frontend.prompts(request):
            params = fitted(request.params, body.asked_tokens, len(ids), sequences, frontend.max_length)
            self._bridge.check_room(sequences)  # this also ends a long batch's preparation when the server stops
            answers += frontend.answers(replace(request, params=params), ids, chat)
        exchange = protocol(body, Context(self._names[0], frontend.tokenizer, answers))
        return Reply(self._bridge, self._lanes, exchange, body.stream)


def error_response(protocol: type[Exchange], error: Exception) -> Response:
    refusal = as_api_error(error)
    return json_response(protocol.error(refusal), refusal.status, refusal.headers)


def _has_grammar(request: Request) -> bool:
    forced = request.conversation is not None and request.conversation.tool_choice == "required"
    return forced or request.params.structured_outputs is not None


def _or_refusal(protocol: type[Exchange], work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (ApiError, Fp8KitError) as error:  # raised through a future, it would keep the parsed body alive
        return error_response(protocol, error)
