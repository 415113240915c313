"""What transformers knows of a model. It is imported on first use, since that takes seconds."""

from typing import Any, NamedTuple

from ..files.source import Source
from .config import text_config
from .inventory import Inventory


class Limits(NamedTuple):
    vocab: int
    context: int
    longest: int = 0  # the most that a user may ask for: RoPE scaling may reach past the stated context


_NO_LIMIT = 1 << 20  # the context of a recurrent model, whose config states none


def take_inventory(source: Source) -> Inventory:
    from ..discovery.inventory import inventory_from_transformers

    return inventory_from_transformers(source)


def read_limits(config: dict[str, Any]) -> Limits:
    """Refuses, before any weight is fetched, a model that transformers does not know."""
    from ..discovery.blank import resolve

    text = resolve(config)[1].get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    context = stated if stated and stated > 0 else _NO_LIMIT
    return Limits(getattr(text, "vocab_size", None) or _NO_LIMIT, context, max(context, _stretched(text, context)))


def unused_windows(config: dict[str, Any]) -> list[str]:
    """Keys that the model's class lacks. Its forward pass ignores them, but the cache for `generate` does not."""
    from ..discovery.structure import structure_of

    structure, raw, context = structure_of(config), text_config(config), read_limits(config).context
    config_class = type(structure.model.config.get_text_config())
    lacking = [key for key in ("sliding_window", "attention_chunk_size") if not hasattr(config_class, key)]
    windows = [key for key in lacking if isinstance(raw.get(key), int) and 0 < raw[key] < context]
    if windows and structure.mixing.calls and not any(call.window for call in structure.mixing.calls):
        return windows
    return []


def _stretched(text: Any, context: int) -> int:
    """What RoPE's scaling reaches. Dynamic scaling reaches nothing: it would rotate cached keys otherwise."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn", "llama3", "longrope"):
        return 0
    key = "original_max_position_embeddings"
    original = getattr(text, key, None) or rope.get(key) or context
    return int((rope.get("factor") or 1) * original)
