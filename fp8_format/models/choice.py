"""Which of the two sources gives a model's inventory."""

from typing import Any, NamedTuple

from ..errors import NotNative
from ..files.source import Source
from .architecture import parse_architecture
from .inventory import Inventory
from .layout import inventory_from_row


class Limits(NamedTuple):
    vocab: int
    context: int


_NO_LIMIT = 1 << 20  # the context of a recurrent model, whose config states none


def why_not_native(config: dict[str, Any]) -> str | None:
    """None if a family row describes the model whole. Raises if the config is damaged."""
    try:
        parse_architecture(config)
    except NotNative as error:
        return str(error).removeprefix("config.json: ")
    return None


def take_inventory(source: Source) -> Inventory:
    if why_not_native(source.config) is None:
        return inventory_from_row(source)
    from ..discovery.inventory import inventory_from_transformers  # its imports take seconds

    return inventory_from_transformers(source)


def read_limits(config: dict[str, Any]) -> Limits:
    """Refuses, before any weight is fetched, a model that neither source knows."""
    if why_not_native(config) is None:
        architecture = parse_architecture(config)
        return Limits(architecture.vocab, architecture.context)
    from ..discovery.blank import resolve

    text = resolve(config)[1].get_text_config()
    stated = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return Limits(getattr(text, "vocab_size", None) or _NO_LIMIT, stated if stated and stated > 0 else _NO_LIMIT)
