"""/v1/completions, which takes a prompt raw: special tokens that it spells are those tokens."""

from functools import partial
from typing import Any

from fp8_format.models.tokenizer import Tokenizer

from ...chat.answers import Whole
from ...chat.events import Event
from ...chat.messages import Prompt, Request
from ...engine.generation import Generation
from ...engine.text import TextStream, token_bytes
from ...outputs import TokenLogprobs
from ..errors import ApiError
from ..limits import MAX_SEQUENCES
from .choices import LEAST_LOGPROB, UNIMPLEMENTED, Choices, SampledBody, spelling
from .exchange import Context, Json

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(SampledBody):
    unimplemented = UNIMPLEMENTED | {"add_special_tokens": (True,)}

    prompt: Any
    echo: bool = False
    logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        one = not isinstance(self.prompt, list) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if one else self.prompt
        if len(prompts) * self.n > MAX_SEQUENCES:
            raise ApiError(400, f"a request may ask for {MAX_SEQUENCES} completions at most, prompts times n", "prompt")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of either", "prompt")
        return prompts


class Completions(Choices):
    body_type = CompletionBody
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        super().__init__(body, context)
        self._echoes: dict[int, str] = {}  # until each has been sent
        self._scores: dict[int, _Scores] = {}
        prompts = body.prompts()
        for index, answer in enumerate(context.answers):
            generation = answer.generation
            if body.echo and generation.index == 0:
                prompt = prompts[index // body.n]
                if not isinstance(prompt, str) or body.truncate_prompt_tokens:
                    prompt = context.tokenizer.decode(generation.prompt, body.skip_special_tokens)
                self._echoes |= dict.fromkeys(range(index, index + body.n), prompt)
            if body.logprobs is not None:
                self._scores[index] = _Scores(context.tokenizer, generation, body.echo)

    @staticmethod
    def parse(body: CompletionBody) -> Request:
        echoed = body.logprobs if body.echo else None
        return Request(
            params=body.params(_DEFAULT_MAX_TOKENS, logprobs=body.logprobs, prompt_logprobs=echoed),
            prompts=body.prompts(),
            owner=body.owner,
            keep_stop_string=body.include_stop_str_in_output,
        )

    def streamed_choice(self, index: int, events: list[Event]) -> Json:
        gained = Whole()
        gained.add(events)
        return self.whole_choice(index, gained)

    def whole_choice(self, index: int, answer: Whole) -> Json:
        echo = self._echoes.pop(index, None)
        scores = self._scores.get(index)
        return {
            "index": index,
            "text": (echo or "") + answer.text,
            "logprobs": partial(scores.spell, echo, answer.logprobs) if scores else None,
            "finish_reason": answer.done.reason if answer.done else None,
        }


class _Scores:
    """One answer's logprobs, with each token's place in the text."""

    def __init__(self, tokenizer: Tokenizer, generation: Generation, echoed: bool) -> None:
        self._tokenizer = tokenizer
        self._generation = generation
        self._offset = 0  # of the next token
        context = [] if echoed else generation.prompt
        self._text = TextStream(tokenizer, context, [], generation.params.skip_special_tokens)

    def spell(self, echo: str | None, scores: list[TokenLogprobs]) -> Json:
        """The next `scores`, after those of the prompt if it is to be echoed now."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        generation = self._generation
        if echo is not None:
            for token, score in zip(generation.prompt, generation.prompt_logprobs, strict=True):
                if not self._add(columns, token, score):
                    self._pass_special_token(echo, token)
            generation.prompt_logprobs = []
        for score in scores:
            self._add(columns, score.token_id, score)
        scores.clear()  # they take more memory than their text
        return columns

    def _add(self, columns: Json, token: int, score: TokenLogprobs | None) -> int:
        """Returns the characters that the token adds. Nothing scores a prompt's first."""
        columns["tokens"].append(spelling(self._tokenizer, token)[0])
        columns["token_logprobs"].append(max(score.logprob, LEAST_LOGPROB) if score else None)
        columns["top_logprobs"].append(partial(self._alternatives, score) if score else None)
        columns["text_offset"].append(self._offset)
        length = len(self._text.push(token, last=False))
        self._offset += length
        return length

    def _pass_special_token(self, echo: str, token: int) -> None:
        """It is skipped when decoded, but the prompt may have spelled it out."""
        typed = token_bytes(self._tokenizer, token).decode(errors="replace")
        if echo.startswith(typed, self._offset) and "\ufffd" not in typed:
            self._offset += len(typed)

    def _alternatives(self, chosen: TokenLogprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that read alike, the likelier stays."""
        alternatives: dict[str, float] = {}
        for token, logprob in (chosen.top | {chosen.token_id: chosen.logprob}).items():
            alternatives.setdefault(spelling(self._tokenizer, token)[0], max(logprob, LEAST_LOGPROB))
        return alternatives
