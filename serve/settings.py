"""How the engine is set up. Each field is a keyword of `LLM` and a flag of `python -m serve`, declared here alone."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

from fp8_format.errors import Fp8KitError
from fp8_format.files.text_files import read_json_object

from .image_settings import MOST_IMAGES, read_hosts, read_image_limit
from .params import SamplingParams, with_defaults
from .sizes import parse_length, parse_size

ALIASES = {"half": "float16", "float": "float32", "fp8_e4m3": "fp8"}  # vLLM's
_FLOATS = ("float32", "bfloat16", "float16")
_MOST_SPECULATED = 64
_OVERRIDABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")

Json = dict[str, Any] | str | None


class Flag(NamedTuple):
    help: str
    metavar: str | None = None
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()
    short: str | None = None
    positive: bool = False  # a whole number of at least 1
    shared: bool = True  # every rank must have the same value
    several: bool = False  # it takes one or more words


def _count(help: str, parse: Callable[[str], int] = int, **more: Any) -> Flag:
    return Flag(help, "N", parse, positive=True, **more)


@dataclass(frozen=True)
class Speculation:
    """The keys of `speculative_config`, named as in vLLM."""

    num_speculative_tokens: int = 15  # at most, for one sequence in one step
    prompt_lookup_min: int = 1  # the shortest and the longest run of last tokens that is looked up
    prompt_lookup_max: int = 6


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: Annotated[str, Flag("an FP8 or 16-bit checkpoint", "ID_OR_DIR", shared=False)]
    revision: Annotated[str | None, Flag("of a hub model", shared=False)] = None

    # Arithmetic.
    backend: Annotated[
        str,
        Flag(
            "auto is Triton on a GPU, and the native kernels on a CPU", choices=("auto", "triton", "cpu", "reference")
        ),
    ] = "auto"
    model_impl: Annotated[
        str,
        Flag(
            "auto swaps a model's parts for our ops wherever they give the same values; "
            "native requires those swaps and replayed steps; transformers turns the swaps off",
            choices=("auto", "native", "transformers"),
        ),
    ] = "auto"
    weight_only: Annotated[bool, Flag("leave activations unquantized")] = False
    dtype: Annotated[
        str,
        Flag(
            "of activations; auto is the model's on a GPU, and on a CPU float32 with 16 bits where those are faster",
            choices=("auto", *_FLOATS),
        ),
    ] = "auto"
    quantization: Annotated[
        str | None,
        Flag(
            "only checks that the checkpoint is FP8",
            choices=("fp8", "compressed-tensors", "fbgemm_fp8", "modelopt"),
            short="-q",
        ),
    ] = None

    # Memory.
    kv_cache_dtype: Annotated[
        str,
        Flag(
            "auto is FP8 if the checkpoint asks for it, float16 on a CPU, or as the activations",
            choices=("auto", "fp8", *_FLOATS),
        ),
    ] = "auto"
    kv_cache_memory_bytes: Annotated[
        int | None, _count("per rank, such as 4G (default: sized from free memory)", parse_size, shared=False)
    ] = None
    gpu_memory_utilization: Annotated[float, Flag("of each GPU's memory", "SHARE", float, shared=False)] = 0.9
    max_model_len: Annotated[
        int | None,
        _count("such as 32k; auto, the default, is the model's context, or what the cache holds", parse_length),
    ] = None
    enable_prefix_caching: Annotated[bool, Flag("default: on")] = True

    # Steps.
    max_num_seqs: Annotated[int, _count("sequences in a step")] = 256
    max_num_batched_tokens: Annotated[
        int | None, _count("tokens in a step (default: 512 on a CPU, 4096 on a GPU)", parse_size)
    ] = None
    tensor_parallel_size: Annotated[int, _count("ranks to split the model over, or torchrun's", short="-tp")] = 1
    enforce_eager: Annotated[bool, Flag("do not replay steps as graphs")] = False
    speculative_config: Annotated[
        Json,
        Flag(
            '{"method": "ngram"} guesses tokens from the text so far, and null does not '
            "(default: on where a token's logits are the same bits in any batch, as for most models on one CPU rank)",
            "JSON",
            shared=False,
        ),
    ] = "auto"

    # Text.
    chat_template: Annotated[str | None, Flag("replaces the model's own", "FILE_OR_TEXT", shared=False)] = None
    default_chat_template_kwargs: Annotated[
        Json, Flag("the template's variables, unless a request sets them", "JSON", shared=False)
    ] = None
    tool_call_parser: Annotated[
        str | None, Flag("one of vLLM's names (default: found from the template)", "NAME", shared=False)
    ] = None
    reasoning_parser: Annotated[str | None, Flag("the same, or none", "NAME", shared=False)] = None

    # Images.
    language_model_only: Annotated[bool, Flag("take no images, and leave the model's tower unloaded")] = False
    limit_mm_per_prompt: Annotated[
        Json, Flag(f'images in a request, such as {{"image": 4}} (default: {MOST_IMAGES})', "JSON", shared=False)
    ] = None
    allowed_media_domains: Annotated[
        Sequence[str] | None,
        Flag("the hosts whose links to images are fetched (default: none)", "HOST", shared=False, several=True),
    ] = None
    mm_processor_cache_gb: Annotated[float, Flag("of encoded images, in GiB of RAM", "SIZE", float, shared=False)] = 1

    # Sampling.
    generation_config: Annotated[
        str, Flag("of sampling defaults: auto is the model's (default), vllm is neutral ones, or a folder", "FROM")
    ] = "auto"
    override_generation_config: Annotated[Json, Flag('on top of those, such as {"temperature": 0.6}', "JSON")] = None
    seed: Annotated[int | None, Flag("for requests that have none", parse=int, shared=False)] = None

    def __post_init__(self) -> None:
        if self.max_model_len == -1:  # vLLM's word for as much as fits
            object.__setattr__(self, "max_model_len", None)
        for name, flag in FLAGS.items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), flag))
        if not 0 < self.gpu_memory_utilization <= 1:
            raise Fp8KitError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}"
            )
        if not isinstance(self.mm_processor_cache_gb, int | float) or not 0 <= self.mm_processor_cache_gb < 2**20:
            raise Fp8KitError(f"mm_processor_cache_gb must be a size of 0 or more, not {self.mm_processor_cache_gb!r}")
        if not self.image_limit():
            object.__setattr__(self, "language_model_only", True)
        self.media_hosts()
        self.speculation()
        self.sampling_defaults({})
        self.template_variables()

    def image_limit(self) -> int:
        return read_image_limit(self.limit_mm_per_prompt)

    def media_hosts(self) -> frozenset[str]:
        return read_hosts(self.allowed_media_domains)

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
        if config == "auto":
            return Speculation()
        if isinstance(config, str):
            try:
                config = json.loads(config)
            except (ValueError, RecursionError) as error:
                remedy = 'give null or {"method": "ngram"}'
                raise Fp8KitError(f"speculative_config is not JSON ({error}): {remedy}") from None
        return None if config is None else _read_speculation(config)


FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Settings, include_extras=True).items()
}
CHOICES = {name: flag.choices for name, flag in FLAGS.items() if flag.choices}


def _checked(name: str, value: Any, flag: Flag) -> Any:
    if value is None and getattr(Settings, name, "required") is None:
        return None
    if flag.positive and (not isinstance(value, int) or value < 1):
        raise Fp8KitError(f"{name} must be a whole number of at least 1, not {value!r}")
    if flag.choices:
        if isinstance(value, str):
            value = ALIASES.get(value, value)
        if value not in flag.choices:
            raise Fp8KitError(f"{name} cannot be {value!r}: choose from {', '.join(flag.choices)}")
    return value


def _read_speculation(config: Any) -> Speculation:
    must = 'speculative_config must be null or have "method": "ngram"'
    if not isinstance(config, dict):
        raise Fp8KitError(must)
    kinds = [config[key] for key in ("method", "model") if config.get(key)]  # vLLM takes it as either
    if not kinds:
        raise Fp8KitError(must)
    if any(kind not in ("ngram", "[ngram]") for kind in kinds):
        raise Fp8KitError(f"{must}: there are no draft models")
    keys = asdict(Speculation())
    given = {key: value for key, value in config.items() if key not in ("method", "model") and value is not None}
    for key, value in given.items():
        if key not in keys:
            raise Fp8KitError(f"speculative_config has no key {key!r}: choose from method, {', '.join(keys)}")
        if type(value) is not int or not 1 <= value <= _MOST_SPECULATED:
            raise Fp8KitError(f"{key} must be a whole number from 1 to {_MOST_SPECULATED}, not {value!r}")
    shortest = given.get("prompt_lookup_min", Speculation.prompt_lookup_min)
    longest = given.setdefault("prompt_lookup_max", max(shortest, Speculation.prompt_lookup_max))
    if shortest > longest:
        raise Fp8KitError("prompt_lookup_min cannot be above prompt_lookup_max")
    return Speculation(**given)
