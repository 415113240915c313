"""What transformers knows of a model. It is imported on first use, since that takes seconds."""

from typing import Any, NamedTuple

from ..errors import NotNative
from ..files.source import Source
from .architecture import parse_architecture
from .inventory import Inventory


class Limits(NamedTuple):
    vocab: int
    context: int
    longest: int = 0  # the most that a user may ask for: RoPE scaling may reach past the stated context


_NO_LIMIT = 1 << 20  # the context of a recurrent model, whose config states none


def why_not_native(config: dict[str, Any]) -> str | None:
    """None if a family row describes the model whole. Raises if the config is damaged."""
    try:
        parse_architecture(config)
    except NotNative as error:
        return str(error).removeprefix("config.json: ")
    return None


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


def _stretched(text: Any, context: int) -> int:
    """What RoPE's scaling reaches. Dynamic scaling reaches nothing: it would rotate cached keys otherwise."""
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "yarn", "llama3", "longrope"):
        return 0
    key = "original_max_position_embeddings"
    original = getattr(text, key, None) or rope.get(key) or context
    return int((rope.get("factor") or 1) * original)
