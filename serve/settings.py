"""How the engine is set up: the flags of `python -m serve`, and the keywords of `LLM`."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import read_json_object

from .chat.formats import REASONING_PARSERS, TOOL_PARSERS
from .params import SamplingParams, with_defaults

CHOICES = {
    "backend": ("auto", "triton", "cpu", "reference"),
    "model_impl": ("auto", "native", "transformers"),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "kv_cache_dtype": ("auto", "fp8", "float32", "bfloat16", "float16"),
    "quantization": ("fp8", "compressed-tensors", "fbgemm_fp8", "modelopt"),
    "tool_call_parser": TOOL_PARSERS,
    "reasoning_parser": REASONING_PARSERS,
}
ALIASES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}  # vLLM's
_UNSET = ("quantization", "tool_call_parser", "reasoning_parser")  # these may be None
_COUNTS = ("kv_cache_memory_bytes", "tensor_parallel_size", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
_MOST_SPECULATED = 64
_OVERRIDABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Speculation:
    """The keys of `speculative_config`, named as in vLLM."""

    num_speculative_tokens: int = 15  # at most, for one sequence in one step
    prompt_lookup_min: int = 1  # the shortest and the longest run of last tokens that is looked up
    prompt_lookup_max: int = 6


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    revision: str | None = None
    backend: str = "auto"
    model_impl: str = "auto"
    dtype: str = "auto"
    weight_only: bool = False
    kv_cache_dtype: str = "auto"
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] | str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    seed: int | None = None
    enable_prefix_caching: bool = True
    quantization: str | None = None
    speculative_config: dict[str, Any] | str | None = "auto"
    generation_config: str = "auto"  # or "vllm", or a folder
    override_generation_config: dict[str, Any] | str | None = None

    def __post_init__(self) -> None:
        if self.max_model_len == -1:  # vLLM's word for as much as fits
            object.__setattr__(self, "max_model_len", None)
        for name, choices in CHOICES.items():
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, ALIASES.get(given, given))
            if getattr(self, name) not in choices and not (given is None and name in _UNSET):
                raise Fp8KitError(f"{name} cannot be {getattr(self, name)!r}: choose from {', '.join(choices)}")
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and (not isinstance(value, int) or value < 1):
                raise Fp8KitError(f"{name} must be a whole number of at least 1, not {value!r}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise Fp8KitError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}"
            )
        self.speculation()
        self.sampling_defaults({})
        self.template_variables()

    def template_variables(self) -> dict[str, Any]:
        return self._json_object("default_chat_template_kwargs", '{"enable_thinking": false}')

    def sampling_defaults(self, own: dict[str, Any]) -> dict[str, Any]:
        """`own` is the model's generation_config.json."""
        defaults = own if self.generation_config == "auto" else {}
        if self.generation_config not in ("auto", "vllm"):
            path = Path(os.path.expanduser(self.generation_config), "generation_config.json")
            if not path.is_file():
                raise Fp8KitError(f"generation_config must be auto, vllm or a folder, and there is no {path}")
            defaults = read_json_object(path)
        overrides = self._overrides()
        if "temperature" in overrides:
            overrides = overrides | {"do_sample": True}
        try:
            with_defaults(SamplingParams(), defaults | overrides)
        except Fp8KitError as error:
            raise Fp8KitError(f"in generation_config.json or its override, {error}") from None
        return defaults | overrides

    def _json_object(self, name: str, example: str) -> dict[str, Any]:
        given = getattr(self, name)
        try:
            value = json.loads(given) if isinstance(given, str) else given or {}
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise Fp8KitError(f"{name} must be a JSON object, such as {example}")
        return value

    def _overrides(self) -> dict[str, Any]:
        overrides = self._json_object("override_generation_config", '{"temperature": 0.6}')
        for key in overrides:
            if key not in _OVERRIDABLE:
                raise Fp8KitError(f"override_generation_config takes no {key!r}: only {', '.join(_OVERRIDABLE)}")
        return overrides

    def speculation(self) -> Speculation | None:
        """None if it is turned off. With "auto", the engine decides whether to use it."""
        config = self.speculative_config
        try:
            config = (
                {"method": "ngram"} if config == "auto" else json.loads(config) if isinstance(config, str) else config
            )
        except (ValueError, RecursionError) as error:
            raise Fp8KitError(f'speculative_config is not JSON ({error}): give null or {{"method": "ngram"}}') from None
        if config is None:
            return None
        kinds = [config[key] for key in ("method", "model") if config.get(key)] if isinstance(config, dict) else []
        if not kinds or any(kind not in ("ngram", "[ngram]") for kind in kinds):  # vLLM takes it as either
            reason = ": there are no draft models" * bool(kinds)
            raise Fp8KitError(f'speculative_config must be null or have "method": "ngram"{reason}')
        given = {key: value for key, value in config.items() if key not in ("method", "model") and value is not None}
        for key, value in given.items():
            if key not in (keys := asdict(Speculation())):
                raise Fp8KitError(f"speculative_config has no key {key!r}: choose from method, {', '.join(keys)}")
            if type(value) is not int or not 1 <= value <= _MOST_SPECULATED:
                raise Fp8KitError(f"{key} must be a whole number from 1 to {_MOST_SPECULATED}, not {value!r}")
        given.setdefault("prompt_lookup_max", max(given.get("prompt_lookup_min", 1), Speculation.prompt_lookup_max))
        if given.get("prompt_lookup_min", 1) > given["prompt_lookup_max"]:
            raise Fp8KitError("prompt_lookup_min cannot be above prompt_lookup_max")
        return Speculation(**given)
