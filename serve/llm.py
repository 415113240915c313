"""Generation from Python."""

import numbers
import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fp8_format.errors import Fp8KitError

from .outputs import CompletionOutput, RequestOutput
from .params import SamplingParams
from .settings import Settings

if TYPE_CHECKING:
    from .engine.generation import Generation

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
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Continue one prompt or many, given as text or as token ids. One output per prompt, in order."""
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], numbers.Integral))
        many: list[Any] = [prompts] if single else list(prompts)
        return self._run(many, self._engine.prompts.complete, sampling_params)

    def chat(
        self, messages: Sequence[dict[str, Any]] | Sequence[Sequence[dict[str, Any]]], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Answer one conversation or many, through the model's chat template."""
        many: list[Any] = list(messages) if messages and isinstance(messages[0], list | tuple) else [messages]
        return self._run(many, self._engine.prompts.chat, sampling_params)

    def close(self) -> None:
        """End the tensor-parallel workers now, rather than when this object or the program ends."""
        self._engine.runner.close()

    def _run(
        self, prompts: list[Any], prepare: "Callable[..., list[Generation]]", params: Params
    ) -> list[RequestOutput]:
        paired = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(paired) != len(prompts):
            raise Fp8KitError(f"there are {len(prompts)} prompts and {len(paired)} sampling params")
        requests = list(map(prepare, prompts, paired))
        outputs = {
            generation: CompletionOutput(generation.index, logprobs=None if generation.params.logprobs is None else [])
            for request in requests
            for generation in request
        }
        with self._lock:
            try:
                for generation in outputs:
                    self._engine.add(generation)
                while self._engine.busy:
                    for update in self._engine.step():
                        if update.error:
                            raise RuntimeError(update.error)
                        output = outputs[update.generation]
                        output.text += update.text
                        output.token_ids += [] if update.token is None else [update.token]
                        output.finish_reason = update.finish_reason
                        if output.logprobs is not None and update.logprobs:
                            output.logprobs.append(update.logprobs)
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
