"""From a config.json to transformers' model on the meta device, or to the reason why there is none."""

import contextlib
import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from ..errors import Fp8KitError, UnknownModel, some
from ..models.config import model_config, suspect_values
from .optional_kernels import guard_optional_kernels

_GENERATING = (  # in order of preference: a wrapper with its towers, then the language model alone
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,  # some audio wrappers are listed only here
)
_NOT_THE_MODEL = ("auto_map", "quantization_config", "compression_config")
_CACHES = ("cache", "past_key_values", "cache_params", "layer_past")
_DECODERS_ONLY = "fp8kit takes decoder-only models that generate text"


def resolve(raw: Mapping[str, Any]) -> tuple[Any, Any]:
    """The model's class, and its config as transformers reads it."""
    raw = model_config(raw)
    model_type = str(raw.get("model_type"))
    named = [str(name) for name in raw["architectures"]] if isinstance(raw.get("architectures"), list) else []
    listed = [table[model_type] for table in _GENERATING if model_type in table]
    # Some makers give their own model_type to a model that is, by its class, one of transformers'.
    borrowed = [name for name in named if any(name in table.values() for table in _GENERATING)]
    if "auto_map" in raw and named and not any(hasattr(transformers, name) for name in named):
        raise UnknownModel(_unknown(raw, model_type if model_type not in transformers.CONFIG_MAPPING else named[0]))
    if model_type in transformers.CONFIG_MAPPING:
        nested = isinstance(raw.get("text_config"), dict)  # then only the wrapper reads this config
        borrowed = [name for name in borrowed if name in listed[: 1 if nested else None]]
    elif not (borrowed and "auto_map" in raw and isinstance(raw.get("model_type"), str)):
        raise UnknownModel(_unknown(raw, model_type))
    if not (name := next(iter(borrowed + listed), None)):
        kind = "an encoder" if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES else "no language model"
        raise UnknownModel(f"the architecture {model_type!r} is {kind}: {_DECODERS_ONLY}")
    with refusing(model_type, "cannot read its config.json", raw):
        model_class = getattr(transformers, name)
        known = model_type if model_type in transformers.CONFIG_MAPPING else model_class.config_class.model_type
        config = model_class.config_class.from_dict(_plain(raw) | {"model_type": known})
    if getattr(config, "is_encoder_decoder", False):
        raise UnknownModel(f"the architecture {model_type!r} is an encoder-decoder: {_DECODERS_ONLY}")
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        raise UnknownModel(f"the architecture {model_type!r} is an encoder: {_DECODERS_ONLY}")
    return model_class, config


def blank_model(raw: Mapping[str, Any], dtype: torch.dtype = torch.float32, attention: str | None = "eager") -> Any:
    """Its parameters are on the meta device. Its buffers, such as RoPE's frequencies, are computed and real."""
    model_class, config = resolve(raw)
    with refusing(str(raw.get("model_type")), "cannot build it", raw):
        with torch.device("meta"):
            options = {"attn_implementation": attention, "experts_implementation": "eager"}
            model = model_class._from_config(config, dtype=dtype, **options).eval().requires_grad_(False)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()
    guard_optional_kernels(model)
    _expose_language_model(model)
    return model


def _expose_language_model(model: Any) -> None:
    """Some wrappers have no forward, or one that needs a picture. Text then goes to a child that generates."""
    taken = inspect.signature(model.forward).parameters
    needed = [
        name
        for name, given in taken.items()
        if given.default is given.empty and given.kind is given.POSITIONAL_OR_KEYWORD
    ]
    child = next((child for child in model.children() if isinstance(child, transformers.GenerationMixin)), None)
    if child is not None and ("input_ids" not in taken or {*needed} - {"input_ids"}):
        for name in ("forward", "get_input_embeddings", "get_output_embeddings"):
            setattr(model, name, getattr(child, name))


def cache_argument(module: Any) -> str | None:
    """What a module's forward calls its cache. That differs between models, and between versions of transformers."""
    taken = inspect.signature(module.forward).parameters
    return next((name for name in _CACHES if name in taken), None)


def use_attention(model: Any, name: str) -> None:
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = name


def fast_attention(raw: Mapping[str, Any]) -> str | None:
    """transformers' own choice, except that SDPA would drop soft-capping."""
    return "eager" if (raw.get("text_config") or raw).get("attn_logit_softcapping") else None


def lending_cache(model: Any, path: str, update: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    """Until this hook is removed, an attention module's keys and values pass through `update`, as through a cache."""

    def lend(module: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        cache = transformers.DynamicCache(config=model.config)
        cache.update = lambda keys, values, *_args, **_kwargs: update(keys, values)
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
        bound.arguments[str(cache_argument(module))] = cache
        return bound.args, bound.kwargs

    return model.get_submodule(path).register_forward_pre_hook(lend, with_kwargs=True)


@contextlib.contextmanager
def refusing(model_type: str, failure: str, config: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Around transformers' work on a user's config. Its errors have no common base, and its advice is not ours."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (Fp8KitError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        if suspects := suspect_values(config or {}):
            reason += f" (config.json has {some(suspects)})"
        version = transformers.__version__
        raise UnknownModel(f"the architecture {model_type!r}: transformers {version} {failure}: {reason}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _plain(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy, since transformers fills in nested dicts. It writes infinity as {"__float__": "Infinity"}."""

    def decode(fields: dict[str, Any]) -> Any:
        plain = {key: value for key, value in fields.items() if key not in _NOT_THE_MODEL}
        return float(fields["__float__"]) if "__float__" in fields else plain

    return json.loads(json.dumps(raw), object_hook=decode)


def _unknown(raw: Mapping[str, Any], model_type: str) -> str:
    unknown = f"config.json: the architecture {model_type!r} is not in transformers {transformers.__version__}"
    if "model_type" not in raw:
        return "config.json has no model_type, so it is not a transformers model"
    upgrade = "pip install --upgrade transformers"
    if "auto_map" in raw:
        remedy = f"use a version of the model for transformers' own classes, or try {upgrade}"
        return f"{unknown}, and needs remote code, which fp8kit never runs: {remedy}"
    return f"{unknown}: if it is newer than that, run {upgrade}"


@contextlib.contextmanager
def lending(method: str, stand_ins: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """For a while, each of these modules has its stand-in for the method."""
    with contextlib.ExitStack() as undoing:
        for module, stand_in in stand_ins.items():
            if method in vars(module):
                undoing.callback(setattr, module, method, getattr(module, method))
            else:
                undoing.callback(delattr, module, method)
            setattr(module, method, stand_in)
        yield
