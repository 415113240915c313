"""/tokenize and /detokenize, in vLLM's shapes."""

from functools import partial
from typing import Any

from pydantic import Field

from ...chat.frontend import Frontend
from ..errors import ApiError
from ..limits import MAX_TOKENIZED
from .body import Body
from .chat import ChatFields
from .choices import UNIMPLEMENTED
from .exchange import FromPrompt, Json

_CHANGE_TOKENS = ("chat_template", "documents", "mm_processor_kwargs", "media_io_kwargs")


class TokenizeBody(Body, ChatFields):
    """With a prompt, or with messages."""

    unimplemented = {name: UNIMPLEMENTED[name] for name in _CHANGE_TOKENS}  # noqa: RUF012

    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default, only for a prompt
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: list[Any] = Field(max_length=MAX_TOKENIZED)


def tokenize(frontend: Frontend, body: TokenizeBody) -> Json | FromPrompt:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give a prompt or messages", "prompt")
    if body.prompt is None:
        return FromPrompt(body.conversation(), partial(_tokens, frontend, body))
    return _tokens(frontend, body, body.prompt)


def _tokens(frontend: Frontend, body: TokenizeBody, text: str) -> Json:
    if len(text) > MAX_TOKENIZED:
        raise ApiError(400, f"up to {MAX_TOKENIZED} characters can be tokenized at once", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = frontend.tokenizer.encode(text, special)
    names = frontend.tokenizer.backend.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": frontend.max_length, "tokens": tokens, "token_strs": names}


def detokenize(frontend: Frontend, body: DetokenizeBody) -> Json:
    return {"prompt": frontend.tokenizer.decode(frontend.token_ids(body.tokens, "tokens"), skip_special=False)}
