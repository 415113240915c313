"""Generation from Python."""

import contextlib
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fp8_format.errors import Fp8KitError

from .outputs import CompletionOutput, RequestOutput
from .params import SamplingParams
from .settings import Settings

if TYPE_CHECKING:
    from .engine.generation import Generation, Update

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. The keywords are the engine flags of `python -m serve`, as in `weight_only=True`.

    Bad input raises `fp8_format.Fp8KitError`; a failure while generating raises RuntimeError.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        checked = Settings(model=os.fspath(model), **settings)
        from .engine.core import Engine  # imports torch, which `--help` should not wait for

        self._engine = Engine(checked)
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
        return self._run(many, self._engine.prompts.complete, sampling_params, use_tqdm)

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
        `add_generation_prompt` and `continue_final_message`.
        """
        from .chat.requests import ChatOptions

        many: list[Any] = list(messages) if messages and isinstance(messages[0], list | tuple) else [messages]
        return self._run(
            many, partial(self._engine.prompts.chat, options=ChatOptions(**options)), sampling_params, use_tqdm
        )

    def close(self) -> None:
        """End the tensor-parallel workers now, rather than when this object or the program ends."""
        self._engine.runner.close()

    def _run(
        self, prompts: list[Any], prepare: "Callable[..., list[Generation]]", params: Params, show: bool
    ) -> list[RequestOutput]:
        from rich.console import Console
        from rich.progress import Progress

        paired = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(paired) != len(prompts):
            raise Fp8KitError(f"there are {len(prompts)} prompts and {len(paired)} sampling params")
        requests = list(map(prepare, prompts, paired))
        outputs = {
            generation: CompletionOutput(generation.index, logprobs=None if generation.params.logprobs is None else [])
            for request in requests
            for generation in request
        }
        console = Console(stderr=True)
        progress = Progress(
            console=console, transient=True, refresh_per_second=2, disable=not (show and console.is_terminal)
        )
        bar = progress.add_task("Generating", total=len(outputs))
        with self._lock, contextlib.nullcontext() if progress.disable else progress:
            try:
                for generation in outputs:
                    self._engine.add(generation)
                while self._engine.busy:
                    for update in self._engine.step():
                        if update.error:
                            raise RuntimeError(update.error)
                        _record(update, outputs[update.generation])
                        if update.last:
                            progress.advance(bar)
            finally:  # after an error or Ctrl-C, the next call starts clean
                for generation in outputs:
                    self._engine.abort(generation)
        return [
            RequestOutput(
                prompt if isinstance(prompt, str) else None,
                request[0].prompt,
                [outputs[generation] for generation in request],
                None if request[0].params.prompt_logprobs is None else request[0].prompt_logprobs,
            )
            for prompt, request in zip(prompts, requests, strict=True)
        ]


def _record(update: "Update", output: CompletionOutput) -> None:
    piece = update.generation.read(update.text, update.finish_reason)
    output.text += piece.content
    output.reasoning += piece.reasoning
    output.tool_calls += piece.calls
    output.token_ids += [] if update.token is None else [update.token]
    output.finish_reason = "tool_calls" if piece.calls else update.finish_reason
    if output.logprobs is not None and update.logprobs:
        output.logprobs.append(update.logprobs)
