"""What happens to a request that has a body: it is let in, parsed and prepared, each in its lane."""

import hmac
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from fp8_format.errors import Fp8KitError

from ..chat.answers import Answer
from ..chat.frontend import Frontend, scope_of
from ..chat.images.reader import Measured
from ..chat.messages import Base64, Conversation, Image, Request
from .bridge import Bridge
from .errors import ApiError, as_api_error, json_response
from .images import AfterImages, Holding, ImageLanes
from .limits import MAX_TOKENIZED, Lanes, check_bytes_beside_images, fitted
from .protocols.body import Body
from .protocols.exchange import Context, Exchange, FromPrompt, Json
from .reply import Reply

Query = Callable[[Frontend, Any], Json | FromPrompt]  # answers a body without the engine


class Handlers:
    def __init__(self, frontend: Frontend, bridge: Bridge, names: Sequence[str], keys: Sequence[str]) -> None:
        """Responses carry the first of the model's `names`."""
        self._frontend = frontend
        self._bridge = bridge
        self._names = names
        self._keys = [key.strip() for key in keys]
        self._lanes = Lanes(frontend.images.enabled)
        self._image_lanes = ImageLanes(frontend.images, bridge)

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
            if images := self._images_of(request.conversation, len(raw)):
                return self._later(
                    protocol, len(raw), partial(self._begin_with_images, protocol, body, request, images)
                )
            begin = partial(self._begin, protocol, body, request)
            return begin if _has_grammar(request) else begin()

        async with self._lanes.body(http) as raw:
            made = await self._lanes.prepare(len(raw), partial(_or_refusal, protocol, partial(parse, raw)))
            if isinstance(made, Response):
                return made
            return await self._lanes.compile(partial(_or_refusal, protocol, made))

    async def query(self, protocol: type[Exchange], kind: type[Body], answer: Query, http: HttpRequest) -> Response:
        key = self.authorise(http)

        def respond(raw: bytearray) -> Response:
            answered = answer(self._frontend, self._read(kind, raw))
            if not isinstance(answered, FromPrompt):
                return json_response(answered)
            if images := self._images_of(answered.conversation, len(raw)):
                scope = scope_of((key, *answered.owner))
                return self._later(protocol, len(raw), partial(self._count_with_images, answered, scope, images))
            return self._from_prompt(answered, ())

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
        return self._reply(protocol, body, answers)

    def _reply(self, protocol: type[Exchange], body: Body, answers: list[Answer]) -> Response:
        exchange = protocol(body, Context(self._names[0], self._frontend.tokenizer, answers))
        return Reply(self._bridge, self._lanes, exchange, body.stream)

    def _from_prompt(self, query: FromPrompt, images: Sequence[Measured]) -> Response:
        return json_response(query.answer(self._frontend.render(query.conversation, images=images).text))

    # With images.

    def _images_of(self, conversation: Conversation | None, body_bytes: int) -> list[Image]:
        images = self._frontend.images.accept(conversation)
        check_bytes_beside_images(body_bytes - sum(map(_inline_bytes, images)))
        return images

    def _later(
        self, protocol: type[Exchange], body_bytes: int, make: Callable[[Holding], Awaitable[Response]]
    ) -> Response:
        """The request leaves the lanes and the memory that it shares with text requests."""
        return AfterImages(self._image_lanes, body_bytes, make, partial(error_response, protocol))

    async def _begin_with_images(
        self, protocol: type[Exchange], body: Body, request: Request, parts: list[Image], holding: Holding
    ) -> Response:
        frontend, lanes, images = self._frontend, self._image_lanes, list[Measured]()
        for part in parts:
            images.append(await lanes.measure(holding, part, scope_of(request.owner), for_tower=True))
            frontend.check_images_fit(images)
        ((ids, chat),) = await lanes.prepare(lambda: list(frontend.prompts(request, images)))
        params = fitted(request.params, body.asked_tokens, len(ids), request.params.n, frontend.max_length)
        self._bridge.check_room(params.n)
        encoded = await lanes.encode(holding, images)
        answers = partial(frontend.answers, replace(request, params=params), ids, chat, images, encoded)
        run = self._lanes.compile if _has_grammar(request) else lanes.prepare
        return await run(lambda: self._reply(protocol, body, answers()))

    async def _count_with_images(
        self, query: FromPrompt, scope: bytes, parts: list[Image], holding: Holding
    ) -> Response:
        images: list[Measured] = []
        for part in parts:
            images.append(await self._image_lanes.measure(holding, part, scope, for_tower=False))
            if sum(len(image.text) for image in images) > MAX_TOKENIZED:
                raise ApiError(400, f"up to {MAX_TOKENIZED} characters can be tokenized at once, with the images' own")
        return await self._image_lanes.prepare(partial(self._from_prompt, query, images))


def error_response(protocol: type[Exchange], error: Exception) -> Response:
    refusal = as_api_error(error)
    return json_response(protocol.error(refusal), refusal.status, refusal.headers)


def _inline_bytes(image: Image) -> int:
    text = image.source.text if isinstance(image.source, Base64) else image.source
    return len(text) if isinstance(text, str) else 0


def _has_grammar(request: Request) -> bool:
    forced = request.conversation is not None and request.conversation.tool_choice == "required"
    return forced or request.params.structured_outputs is not None


def _or_refusal(protocol: type[Exchange], work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (ApiError, Fp8KitError) as error:  # raised through a future, it would keep the parsed body alive
        return error_response(protocol, error)
