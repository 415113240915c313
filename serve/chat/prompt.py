"""From a conversation to the prompt's text, and from any prompt to tokens that fit the context."""

import itertools
from collections.abc import Sequence

from fp8_format.errors import ContextOverflow, Fp8KitError
from fp8_format.models.control import ChatText, last_characters
from fp8_format.models.tokenizer import Tokenizer

from ..params import SamplingParams
from .dicts import spell_message, spell_tool
from .messages import Conversation, Prompt

_SLICE = 1 << 14  # characters
_CUT_TOKENS = 32  # more than cutting a text in two can add
_LONGEST_TOKEN = 128  # characters, for cutting a text of which only the last tokens are wanted


def render(tokenizer: Tokenizer, conversation: Conversation, written_form: str, placeholder: str = "") -> ChatText:
    """`written_form` is how earlier calls go into the text, if the template shows none."""
    if conversation.reply and conversation.continues:
        raise Fp8KitError("continue_final_message needs add_generation_prompt to be false")
    if taken := conversation.variables.keys() & tokenizer.reserved_variables:
        raise Fp8KitError(f"chat_template_kwargs cannot set {min(taken)!r}")
    variables = dict(conversation.variables)
    if conversation.tools:
        variables["tools"] = [spell_tool(tool) for tool in conversation.tools]
    if conversation.continues:
        variables["continue_final_message"] = True
    image_numbers = itertools.count()
    turns = [spell_message(message, image_numbers) for message in conversation.messages]
    return tokenizer.conversations.render(turns, conversation.reply, variables, written_form, placeholder)


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._max_length = max_length

    def encode(self, prompt: Prompt, params: SamplingParams, rendered: bool = False) -> Sequence[int]:
        """A text that was `rendered` by the chat template has its special tokens already."""
        keep = params.truncate_prompt_tokens
        if keep and not 0 < keep < self._max_length:
            keep = max(self._max_length - (params.max_tokens or 1), 1)
        if not isinstance(prompt, str):
            return prompt[-keep:] if keep else prompt
        if keep:
            return self._last_tokens(prompt, keep, rendered)
        self._check_size(prompt)
        return self._tokenizer.encode(prompt, special_tokens=not rendered)

    def _last_tokens(self, text: str, keep: int, rendered: bool) -> list[int]:
        """BOS stays, and counts as one of them: many models write nonsense without it."""
        tokenizer = self._tokenizer
        start = tokenizer.leading_tokens
        if rendered and not text.startswith(tokenizer.decode(start, skip_special=False)):
            start = []  # the template writes none
        ids = tokenizer.encode(last_characters(text, (keep + _CUT_TOKENS) * _LONGEST_TOKEN), not rendered)
        if len(ids) <= keep or keep <= len(start):
            return ids[-keep:]
        return start + ids[len(start) - keep :]

    def _check_size(self, text: str) -> None:
        """Refuses what cannot fit, for no more than the cost of tokenizing one context."""
        if len(text) <= max(self._max_length // 2, _SLICE):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self._tokenizer.encode(text[start : start + _SLICE], special_tokens=False)) - _CUT_TOKENS
            if count > self._max_length:
                raise ContextOverflow(self._max_length, count, f"the prompt has over {count}")
