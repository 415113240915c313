"""/tokenize and /detokenize, in vLLM's shapes."""

from starlette.responses import Response

from ..engine.prompts import Prompts
from .errors import ApiError, json_response
from .limits import MAX_TOKENIZED
from .protocol import DetokenizeBody, TokenizeBody


def tokenize(prompts: Prompts, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "give a prompt or messages", "prompt")
    text = prompts.render(body.turns(), body.options).text if body.prompt is None else body.prompt
    if len(text) > MAX_TOKENIZED:
        raise ApiError(400, f"up to {MAX_TOKENIZED} characters can be tokenized at once", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    tokens = prompts.tokenizer.encode(text, special)
    names = prompts.tokenizer.backend.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return json_response(
        {"count": len(tokens), "max_model_len": prompts.max_length, "tokens": tokens, "token_strs": names}
    )


def detokenize(prompts: Prompts, body: DetokenizeBody) -> Response:
    if not isinstance(body.tokens, list) or len(body.tokens) > MAX_TOKENIZED:
        raise ApiError(400, f"tokens must be a list of up to {MAX_TOKENIZED} token ids", "tokens")
    return json_response(
        {"prompt": prompts.tokenizer.decode(prompts.token_ids(body.tokens, "tokens"), skip_special=False)}
    )
