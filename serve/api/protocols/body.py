"""Request bodies. An unknown field is ignored, unless it is known to ask for what this server does not do."""

import json
import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ...params import MAX_LISTED_TOKENS
from ..errors import ApiError
from ..limits import check_values

_LONG_LISTS = ("prompt", "messages", "input", "tokens")  # these have limits of their own
_MOST_LOGGED = 256  # names, since a client could make up any number

logger = logging.getLogger(__name__)
_logged: set[str] = set()


class Fields(BaseModel):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


class Body(Fields):
    # Fields that would change the answer, each with the values that ask for nothing.
    unimplemented: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str | None = None
    stream: bool = False

    @property
    def asked_tokens(self) -> int | None:
        """A length that must fit the context, or be refused. With None, the request's own is cut to fit."""
        return None

    @classmethod
    def read(cls, raw: bytearray) -> Self:
        check_values(raw)
        try:
            given = json.loads(raw)
        except (ValueError, RecursionError):
            raise ApiError(400, "the body is not valid JSON") from None
        if not isinstance(given, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        for name, value in fields.items():
            cls._check_field(name, value)
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(next(iter(first["loc"]), "body"))
            raise ApiError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}", name) from None

    @classmethod
    def _check_field(cls, name: str, value: Any) -> None:
        if name in cls.model_fields:  # validation makes a record of every item that is wrong
            if name not in _LONG_LISTS and isinstance(value, list | dict) and len(value) > MAX_LISTED_TOKENS:
                raise ApiError(400, f"{name} takes up to {MAX_LISTED_TOKENS} items, and has {len(value)}", name)
        elif name not in cls.unimplemented:
            _log_once(name[:100])
        elif value not in cls.unimplemented[name]:
            raise ApiError(400, f"{name!r} is not supported by this server", name, "unsupported_parameter")


def _log_once(name: str) -> None:
    if name not in _logged and len(_logged) < _MOST_LOGGED:
        _logged.add(name)
        logger.warning("the request field %a is ignored", name)


class OpenAIBody(Body):
    """The sampling fields of completions, chat and Responses alike. They are passed to SamplingParams as they are."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | list[Any] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    ignore_eos: bool = False
