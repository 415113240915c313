"""What the server asks of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fp8_format.models.tokenizer import Tokenizer

from ...chat.answers import Answer, Whole
from ...chat.events import Event
from ...chat.messages import Conversation, Request
from ..errors import ApiError
from .body import Body

Json = dict[str, Any]
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Frame(NamedTuple):
    """One server-sent event."""

    data: Json | str  # a string is sent as it is
    name: str = ""


class FromPrompt(NamedTuple):
    """What a route that needs no engine returns, if its answer is made from a conversation's rendered prompt."""

    conversation: Conversation
    answer: Callable[[str], Json]
    owner: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Context:
    model: str  # the name to answer under
    tokenizer: Tokenizer
    answers: Sequence[Answer]


class Exchange(ABC):
    """One request and its response. A stream calls `chunk` and then `closing`, and any other `whole`."""

    body_type: ClassVar[type[Body]]

    def __init__(self, body: Any, context: Context) -> None:
        self.context = context

    @staticmethod
    @abstractmethod
    def parse(body: Any) -> Request:
        """The server puts the API key before its `owner`."""

    @abstractmethod
    def chunk(self, index: int, events: list[Event]) -> list[Frame]:
        """What one answer has gained. Its last events end in `Done`."""

    @abstractmethod
    def closing(self, error: ApiError | None) -> list[Frame]:
        """After every answer is done, or after a failure."""

    @abstractmethod
    def whole(self, answers: list[Whole]) -> Json:
        """The response that is not streamed."""

    @staticmethod
    def error(error: ApiError) -> Json:
        """OpenAI's shape, unless a protocol has its own."""
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
