"""/v1/chat/completions"""

from functools import partial
from typing import Any

from pydantic import Field

from fp8_format.models.conversation import REASONING_FIELDS

from ...chat.answers import Whole
from ...chat.dicts import read_conversation, spell_call
from ...chat.events import CallArguments, CallStart, Done, Event, Reasoning, Text
from ...chat.messages import Conversation, Request
from ...outputs import TokenLogprobs, ToolCall
from ..errors import ApiError
from ..limits import MAX_MESSAGES
from .body import Fields
from .choices import LEAST_LOGPROB, UNIMPLEMENTED, Choices, SampledBody, spelling
from .exchange import Context, Json

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


class ChatFields(Fields):
    messages: Any = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None

    def conversation(self) -> Conversation:
        if not isinstance(self.messages, list) or not 0 < len(self.messages) <= MAX_MESSAGES:
            raise ApiError(400, f"messages must be a list of 1 to {MAX_MESSAGES} messages", "messages")
        return read_conversation(
            [_checked(message) for message in self.messages],
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            chat_template_kwargs=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
        )


def effort_variables(effort: str | None) -> dict[str, Any]:
    """As chat templates call them."""
    if effort == "none":
        return {"reasoning_effort": effort, "enable_thinking": False}
    return {"reasoning_effort": effort} if effort else {}


def _checked(message: Any) -> Json:
    if not isinstance(message, dict):
        raise ApiError(400, "each message must be an object with a role and content", "messages")
    role = str(message.get("role"))
    if role not in _ROLES:
        raise ApiError(400, f"the role {role[:40]!r} is not supported: use system, user, assistant or tool", "messages")
    for feature in ("function_call", "audio"):
        if message.get(feature):
            raise ApiError(400, f"{feature!r} is not supported by this server", "messages", "unsupported_parameter")
    texts = {
        key: message[key] for key in ("name", "tool_call_id", *REASONING_FIELDS) if isinstance(message.get(key), str)
    }
    return {"role": _ROLES[role], "content": message.get("content"), "tool_calls": message.get("tool_calls"), **texts}


class ChatBody(SampledBody, ChatFields):
    unimplemented = UNIMPLEMENTED | {"add_special_tokens": (False,)}

    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True


class ChatCompletions(Choices):
    body_type = ChatBody
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        super().__init__(body, context)
        self._scored = body.logprobs
        self._calls: dict[int, int] = {}  # for each answer that has had a chunk, the calls that it has begun

    @staticmethod
    def parse(body: ChatBody) -> Request:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        alternatives = (body.top_logprobs or 0) if body.logprobs else None
        return Request(
            params=body.params(None, logprobs=alternatives),
            conversation=body.conversation(),
            owner=body.owner,
            keep_stop_string=body.include_stop_str_in_output,
            hide_reasoning=not body.include_reasoning,
        )

    def streamed_choice(self, index: int, events: list[Event]) -> Json:
        delta: Json = {"content": ""}
        if index not in self._calls:
            delta["role"] = "assistant"
            self._calls[index] = 0
        calls: list[Json] = []
        scores, reason = [], None
        for event in events:
            match event:
                case Text(text):
                    delta["content"] += text
                case Reasoning(text):
                    delta["reasoning"] = delta.get("reasoning", "") + text
                case CallStart(call_id, name):
                    calls.append({"index": self._calls[index], **spell_call(ToolCall(call_id, name, ""))})
                    self._calls[index] += 1
                case CallArguments(text) if calls:
                    calls[-1]["function"]["arguments"] += text
                case CallArguments(text):
                    calls.append({"index": self._calls[index] - 1, "function": {"arguments": text}})
                case TokenLogprobs():
                    scores.append(event)
                case Done():
                    reason = event.reason
        delta = _with_calls(delta, calls)
        return {"index": index, "delta": delta, "logprobs": self._logprobs(scores), "finish_reason": reason}

    def whole_choice(self, index: int, answer: Whole) -> Json:
        assert answer.done is not None
        message: Json = {"role": "assistant", "content": answer.text}
        if answer.reasoning:
            message["reasoning"] = answer.reasoning
        return {
            "index": index,
            "message": _with_calls(message, [spell_call(call) for call in answer.calls]),
            "logprobs": self._logprobs(answer.logprobs),
            "finish_reason": answer.done.reason,
        }

    def _logprobs(self, scores: list[TokenLogprobs]) -> Json | None:
        if not self._scored:
            return None
        scores.reverse()
        return {"content": [partial(self._take_token, scores)] * len(scores)}

    def _take_token(self, scores: list[TokenLogprobs]) -> Json:
        """From the end. Each is freed as it is spelled, since it takes more memory than its text."""
        score = scores.pop()
        top = [self._token(token, logprob) for token, logprob in score.top.items()]
        return {**self._token(score.token_id, score.logprob), "top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        text, raw = spelling(self.context.tokenizer, token)
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": raw}


def _with_calls(message: Json, calls: list[Json]) -> Json:
    """Beside calls or reasoning, empty content is null."""
    if calls:
        message["tool_calls"] = calls
    if not message["content"] and (calls or "reasoning" in message):
        message["content"] = None
    return message
