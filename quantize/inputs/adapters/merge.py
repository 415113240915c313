"""Presents a base model and its LoRA as one model. Nothing is merged until a tensor is read."""

import contextlib
import logging
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from fp8_format.checkpoint.validation import Checkpoint
from fp8_format.errors import Fp8KitError, file_errors, some
from fp8_format.files.source import ADAPTER, Source, inherited, is_legal, linked, locate, open_located, open_source
from fp8_format.files.storage import Entry, holds_weights
from fp8_format.files.text_files import read_json_object
from fp8_format.models.choice import read_limits

from .lora import Lora
from .tensors import RESIZED, Merger

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Merged(Source):
    """Its folder links to the small files of both, as a copy of the model would hold them."""

    links: tempfile.TemporaryDirectory[str]
    tensors: dict[str, Entry]
    made_from: list[Path]

    @property
    def entries(self) -> dict[str, Entry]:
        return self.tensors

    @property
    def files(self) -> list[Path]:
        return self.made_from


@file_errors()
def open_fine_tune(
    model: str | os.PathLike[str] | Source,
    adapter: str | os.PathLike[str] | None,
    revision: str | None,
    headers_only: bool,
) -> tuple[Source, Lora | None]:
    """The base model, and the adapter that is given or that `model` is. No weights are fetched yet."""
    found = model if isinstance(model, Source) else locate(os.fspath(model), revision, headers_only)
    if adapter is not None:
        lora = Lora(_adapter(locate(os.fspath(adapter), None, headers_only)))
        base = open_located(found, beside_adapter=found.folder == lora.source.folder)
        trained_on = str(lora.source.config.get("base_model_name_or_path") or base.name)
        if Path(trained_on).name.lower() != Path(base.name).name.lower():
            logger.warning("the adapter was trained on %s: check that %s is that model", trained_on, base.name)
    elif ADAPTER in found.names and not holds_weights(found.names):
        lora = Lora(_adapter(found))
        base = _named_base(lora, headers_only)
    else:
        return open_located(found), None
    base.adapter = lora.source
    return base, lora


def _adapter(found: Source) -> Source:
    if ADAPTER not in found.names:
        raise Fp8KitError(f"{found.name} has no {ADAPTER}: give the folder that peft's save_pretrained wrote")
    return replace(found, config=read_json_object(found.folder / ADAPTER))


def _named_base(lora: Lora, headers_only: bool) -> Source:
    name, revision = (lora.source.config.get(key) for key in ("base_model_name_or_path", "revision"))
    remedy = f"give the base as the model, with --adapter {lora.source.name}"
    if not name or not isinstance(name, str):
        raise lora.refusal("does not name its base model", remedy)
    try:
        return open_source(name, str(revision) if revision and not os.path.isdir(name) else None, headers_only)
    except Fp8KitError as error:
        raise lora.refusal(f"names a base model that cannot be opened ({error})", remedy) from None


@file_errors()
def merge(base: Source, lora: Lora) -> Source:
    own = {entry.path for entry in lora.tensors.values() if entry.path}  # first: its faults need no download
    merger = Merger(Checkpoint(base), lora)
    _check_added_tokens(base, lora.source, read_limits(merger.config).vocab)
    links = linked(_small_files(base, lora.source) | {"config.json": base.parts[0].folder / "config.json"})
    return Merged(
        base.name,
        Path(links.name),
        base.snapshot,
        base.headers_only,
        merger.config,
        adapter=base.adapter,
        fingerprint=base.fingerprint,
        links=links,
        tensors=merger.entries,
        made_from=[*base.files, *own, lora.source.folder / ADAPTER],
    )


def _check_added_tokens(base: Source, adapter: Source, vocabulary: int) -> None:
    def beyond(source: Source) -> set[str]:
        added = read_json_object(path).get("added_tokens") if (path := source.find("tokenizer.json")) else None
        with contextlib.suppress(LookupError, TypeError):  # loading the tokenizer names the fault
            return {token["content"] for token in added or () if token["id"] >= vocabulary}
        return set()

    if lacking := sorted(beyond(adapter) - beyond(base)):
        logger.warning("%s adds tokens with no embedding (%s): %s", adapter.name, some(lacking), RESIZED)


def _small_files(base: Source, adapter: Source) -> dict[str, Path]:
    """The adapter's win, except that the base keeps its card and its licence."""
    if "config.json" in adapter.names and adapter.folder != base.folder:
        logger.warning("%s holds a config.json: as in peft, the base model's is used", adapter.name)
    inner, outer = base.companion_files(), adapter.companion_files()
    outer.pop("README.md", None)
    for name in [name for name in outer if is_legal(name) and adapter.folder != base.folder]:
        outer[f"{name}.adapter"] = outer.pop(name)
    return inherited(inner, outer) | outer
