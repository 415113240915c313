"""Generation from Python."""

import contextlib
import numbers
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fp8_format.errors import Fp8KitError

from .chat.messages import Request
from .outputs import CompletionOutput, RequestOutput
from .params import SamplingParams
from .settings import Settings

if TYPE_CHECKING:
    from .chat.answers import Answer, Whole

    Batch = list[tuple[Request, list[Answer]]]

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. The keywords are the engine flags of `python -m serve`, as in `weight_only=True`.

    Bad input raises `fp8_format.Fp8KitError`; a failure while generating raises RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        checked = Settings(model=os.fspath(model), **settings)
        import torch  # only now, since `--help` should not wait for it

        with torch.inference_mode(False):  # a tensor that is made in that mode cannot be written outside it
            from .chat.frontend import open_model

            self._frontend, self._engine = open_model(checked)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: str | Sequence[int] | Sequence[str | Sequence[int]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, given as text or as token ids. One output per prompt, in order.

        On a terminal there is a progress bar, unless `use_tqdm` is false.
        """
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], numbers.Integral))
        many: list[Any] = [prompts] if single else list(prompts)
        paired = zip(many, _for_each(sampling_params, len(many)), strict=True)
        return self._run([Request(params=params, prompts=[prompt]) for prompt, params in paired], use_tqdm)

    def chat(
        self,
        messages: Sequence[dict[str, Any]] | Sequence[Sequence[dict[str, Any]]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template.

        The options are as in the HTTP API: `tools`, `tool_choice`, `parallel_tool_calls`, `chat_template_kwargs`,
        `add_generation_prompt` and `continue_final_message`. A message's parts may be images, as in the HTTP API or as
        `{"type": "image", "image": ...}` with a path, bytes or a Pillow image.
        """
        from .chat.dicts import read_conversation

        named: dict[str, Any] = {"messages": messages}
        if messages and isinstance(messages[0], list | tuple):
            named = {f"messages[{index}]": turns for index, turns in enumerate(messages)}
        conversations = [read_conversation(turns, name, True, **options) for name, turns in named.items()]
        paired = zip(conversations, _for_each(sampling_params, len(named)), strict=True)
        return self._run([Request(params=params, conversation=asked) for asked, params in paired], use_tqdm)

    def close(self) -> None:
        """End the tensor-parallel workers now, rather than when this object or the program ends."""
        self._engine.runner.close()

    def _run(self, requests: list[Request], show: bool) -> list[RequestOutput]:
        outputs = []
        for batch in self._batches(requests):
            outputs += self._outputs(batch, show)
            batch.clear()  # before the next one's images are encoded
        return outputs

    def _batches(self, requests: list[Request]) -> "Iterator[Batch]":
        """One, unless the images' rows would take too much memory. All prompts and images are checked first."""
        from .chat.images.reader import MAX_HELD_ROW_BYTES, row_bytes

        frontend, checked = self._frontend, []
        for request in requests:
            images = frontend.measure(request)
            ((ids, chat),) = frontend.prompts(request, images)
            checked.append((request, ids, chat, images))
        batch: Batch = []
        held = 0
        for request, ids, chat, images in checked:
            if held > MAX_HELD_ROW_BYTES:
                yield batch
                batch, held = [], 0
            encoded = [frontend.images.encode(image) for image in images]
            batch.append((request, frontend.answers(request, ids, chat, images, encoded)))
            held += row_bytes(encoded)
        yield batch

    def _outputs(self, batch: "Batch", show: bool) -> list[RequestOutput]:
        wholes = iter(self._generate([answer for _, answers in batch for answer in answers], show))
        outputs = []
        for request, answers in batch:
            first = answers[0].generation
            text = next((prompt for prompt in request.prompts if isinstance(prompt, str)), None)
            scores = None if first.params.prompt_logprobs is None else first.prompt_logprobs
            completions = [_completion(answer, next(wholes)) for answer in answers]
            outputs.append(RequestOutput(text, first.prompt, completions, scores))
        return outputs

    def _generate(self, answers: "list[Answer]", show: bool) -> "list[Whole]":
        from rich.console import Console
        from rich.progress import Progress

        from .chat.answers import Whole

        running = {answer.generation: (answer, Whole()) for answer in answers}
        console = Console(stderr=True)
        hidden = not (show and console.is_terminal)
        progress = Progress(console=console, transient=True, refresh_per_second=2, disable=hidden)
        bar = progress.add_task("Generating", total=len(answers))
        with self._lock, contextlib.nullcontext() if hidden else progress:
            try:
                for generation in running:
                    self._engine.add(generation)
                while self._engine.busy:
                    for update in self._engine.step():
                        if update.error:
                            raise RuntimeError(update.error)
                        answer, whole = running[update.generation]
                        whole.add(answer.read([update]))
                        if update.last:
                            progress.advance(bar)
            finally:  # after an error or Ctrl-C, the next call starts clean
                for generation in running:
                    self._engine.abort(generation)
        return [whole for _, whole in running.values()]


def _for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        return [params or SamplingParams()] * count
    if len(params) != count:
        raise Fp8KitError(f"there are {count} prompts and {len(params)} sampling params")
    return params


def _completion(answer: "Answer", whole: "Whole") -> CompletionOutput:
    generation = answer.generation
    return CompletionOutput(
        index=generation.index,
        text=whole.text,
        token_ids=generation.tokens[len(generation.prompt) :],
        logprobs=None if generation.params.logprobs is None else whole.logprobs,
        finish_reason=whole.done.reason if whole.done else None,
        reasoning=whole.reasoning,
        tool_calls=whole.calls,
    )
