"""Finds a model, in a folder or on the hub, and fetches only what is needed."""

import fnmatch
import logging
import os
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import Fp8KitError, file_errors, some
from ..models.config import tensor_prefix
from .hub import ADAPTER, Snapshot, open_snapshot
from .storage import Entry, choose_weights, holds_weights, read_entries, weight_files
from .text_files import read_json_object

logger = logging.getLogger(__name__)

MANIFEST, CARD = "fp8kit.json", "README.md"
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "tiktoken.model"),
    *("vocab.json", "vocab.txt", "tekken.json"),
)
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # may hold a chat template; the first wins
_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "tokenizer_config", "special_tokens_map", "added_tokens")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "tokenizer.model.v*", "bpe.codes"]
_LEGAL_WORD = r"(LICEN[CS]ES?|NOTICES?|COPYING|COPYRIGHT|(USE|USAGE)[-_]POLICY)"
_LEGAL_SUFFIX = r"(?i:\.(txt|md|rst|pdf|html?|mit|bsd|lesser|model|code|weights|(apache|l?gpl|llama)[\d.-]*))"
# In capitals the word may stand among others. `license_plates.txt`, `NOTICES.log` and `LICENSE_KEY` are no terms.
_LEGAL = re.compile(
    r"(?!(?i:.*(?<![a-z])(keys?|server|tokens?|secrets?|passwords?|credentials?|env)(?![a-z])))"
    rf"(([^/]*[-_. ])?{_LEGAL_WORD}([-_ ][^./]*)?(\.\d[^./]*)*{_LEGAL_SUFFIX}*"
    rf"|(?i:(model[-_])?{_LEGAL_WORD}(\.(txt|md|rst|pdf))?|licen[cs]es/[^/]+\.(txt|md)))(\.adapter)?"
)
# Of a module that sentence-transformers runs after the model, such as 1_Pooling or 2_Dense.
MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_TEMPLATES = "additional_chat_templates"
_TEMPLATE_FILES = ("chat_template.", f"{_TEMPLATES}/")
_WEIGHT_SUFFIXES = {
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".gguf",
    ".onnx",
    ".h5",
    ".msgpack",
    ".ot",
    ".tflite",
}
_NOT_COPIED = ("config.json", "hf_quant_config.json", "recipe.yaml", ADAPTER)


@dataclass
class Source:
    """A model's files. The config is read at once; the weights are fetched on first use of `entries`."""

    name: str  # a hub id, or an absolute path
    folder: Path
    snapshot: Snapshot | None  # of a hub model
    headers_only: bool  # leave a hub model's weights where they are
    config: dict[str, Any]
    named_weights: object = None  # the config's transformers_weights, which is untrue of any copy
    adapter: "Source | None" = None  # the LoRA that is merged into it
    fingerprint: str = ""  # of a loaded model's weights, which its name does not identify

    @property
    def on_hub(self) -> bool:
        return self.snapshot is not None

    @property
    def revision(self) -> str | None:
        return self.snapshot.folder.name if self.snapshot else None  # the hub cache names a snapshot by its commit

    @property
    def names(self) -> list[str]:
        return self.snapshot.names if self.snapshot else os.listdir(self.folder)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return self.read_weights(choose_weights(self.name, self.names, self.named_weights))

    @property
    def parts(self) -> tuple["Source", ...]:
        """The folders or repositories that it is made of. The last one has the language model."""
        return (self,)

    @property
    def files(self) -> list[Path]:
        """Those that the tensors' values depend on."""
        return sorted({entry.path for entry in self.entries.values() if entry.path})

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def find(self, filename: str) -> Path | None:
        return self.folder / filename if (self.folder / filename).is_file() else None

    def card(self) -> Path | None:
        if self.snapshot and CARD in self.snapshot.names:
            self.snapshot.fetch([CARD])
        return path if (path := (self.snapshot or self).folder / CARD).is_file() else None

    def companion_files(self) -> dict[str, Path]:
        """Everything but weights, their index and the config: what a copy of the model also needs."""
        files = {}
        for path in sorted(self.folder.iterdir()):
            weights = path.suffix in _WEIGHT_SUFFIXES or fnmatch.fnmatchcase(path.name, "*.index.*json")
            described = path.name in _NOT_COPIED or path.name.startswith((".", "fp8kit"))
            if path.is_file() and not weights and not described:
                files[path.name] = path
        for pattern in (f"{_TEMPLATES}/*", "[1-9]*_*/*", "[Ll][Ii][Cc][Ee][Nn]?[Ee][Ss]/*"):
            for path in sorted(self.folder.glob(pattern)):
                name = str(path.relative_to(self.folder))
                if path.is_file() and _is_small_file(name) and not path.name.startswith("."):
                    files[name] = path
        return files

    def read_weights(self, chosen: str) -> dict[str, Entry]:
        if self.snapshot:
            if chosen.endswith(".json"):
                self.snapshot.fetch([chosen])
            files = weight_files(self.folder, chosen)
            if self.headers_only and self.snapshot.missing(files):
                return self.snapshot.headers(files)
            self.snapshot.fetch(files)
        return read_entries(self.folder, chosen)


@dataclass(kw_only=True)
class Overlay(Source):
    """A wrapper whose language model lies elsewhere, as one model. Its folder links to the small files of both."""

    links: tempfile.TemporaryDirectory[str]
    wrapper: Source
    language_model: Source

    @cached_property
    def entries(self) -> dict[str, Entry]:
        prefix = tensor_prefix(self.config)
        return self.wrapper.entries | {prefix + name: entry for name, entry in self.language_model.entries.items()}

    @property
    def parts(self) -> tuple[Source, ...]:
        return self.wrapper, self.language_model

    def find(self, filename: str) -> Path | None:
        return self.wrapper.find(filename) or self.language_model.find(filename)

    def card(self) -> Path | None:
        return self.wrapper.card()

    def companion_files(self) -> dict[str, Path]:
        return _small_files_of_both(self.wrapper, self.language_model)


def linked(files: dict[str, Path]) -> tempfile.TemporaryDirectory[str]:
    """A folder with a link to each file, for as long as the result is kept."""
    links = tempfile.TemporaryDirectory(prefix="fp8kit-")
    for name, path in files.items():
        Path(links.name, name).parent.mkdir(exist_ok=True)
        Path(links.name, name).symlink_to(path)
    return links


def is_legal(name: str) -> bool:
    return _LEGAL.fullmatch(name) is not None


def template_in(path: Path | None) -> Any:
    """The chat template that a JSON file holds, if any."""
    return read_json_object(path).get("chat_template") if path else None


def inherited(inner: dict[str, Path], outer: dict[str, Path]) -> dict[str, Path]:
    """What a wrapper or an adapter takes from its model. A tokenizer or template comes whole from one of them."""

    def has_template_file(files: dict[str, Path]) -> bool:
        return any(name.startswith(_TEMPLATE_FILES) for name in files)

    config = "tokenizer_config.json"
    replaced: tuple[str, ...] = _TOKENIZER_FILES if any(name in outer for name in VOCABULARIES) else ()
    if has_template_file(outer) or any(template_in(outer.get(name)) for name in (config, *PROCESSOR_FILES)):
        replaced += _TEMPLATE_FILES
    elif (replaced or config in outer) and not has_template_file(inner) and template_in(inner.get(config)):
        inner = inner | {"chat_template.json": inner[config]}  # both keep it under the same key
    return {name: path for name, path in inner.items() if not name.startswith(replaced)}


@file_errors()
def open_source(model: str | os.PathLike[str], revision: str | None = None, headers_only: bool = False) -> Source:
    return open_located(locate(os.fspath(model), revision, headers_only))


def locate(model: str, revision: str | None, headers_only: bool) -> Source:
    """A model's or an adapter's small files. Its config is not read yet."""
    path = Path(os.path.expanduser(model))
    on_hub = not path.is_dir()
    if on_hub and path.exists():
        raise Fp8KitError(f"{model} is a file: give the folder that holds config.json and the weights")
    if on_hub and (model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1):
        raise Fp8KitError(f"there is no folder {model}")
    if revision and not on_hub:
        raise Fp8KitError(f"a revision applies to hub models, and {model} is a folder")
    snapshot = open_snapshot(model, revision, _is_small_file) if on_hub else None
    folder = snapshot.folder if snapshot else path.resolve()
    found = Source(model if on_hub else str(folder), folder, snapshot, headers_only, {})
    if broken := [name for name in found.names if _is_small_file(name) and not (folder / name).exists()]:
        raise Fp8KitError(f"{model} has a broken link in place of {some(broken)}: copy the files themselves (cp -L)")
    return found


def open_located(found: Source, beside_adapter: bool = False) -> Source:
    """`beside_adapter`: the caller applies the adapter that lies in the same folder."""
    source = _as_model(found, beside_adapter)
    elsewhere = source.config.get("text_model_id")
    return _overlay(source, str(elsewhere)) if elsewhere and tensor_prefix(source.config) else source


def _overlay(wrapper: Source, elsewhere: str) -> Overlay:
    beside = wrapper.folder / elsewhere
    inner = _as_model(locate(str(beside) if beside.is_dir() else elsewhere, None, wrapper.headers_only))
    config = wrapper.config | {"text_config": inner.config, "text_model_id": None}
    links = linked(_small_files_of_both(wrapper, inner) | {"config.json": wrapper.folder / "config.json"})
    found = (wrapper.name, Path(links.name), wrapper.snapshot, wrapper.headers_only)
    return Overlay(*found, config, links=links, wrapper=wrapper, language_model=inner)


def _small_files_of_both(wrapper: Source, inner: Source) -> dict[str, Path]:
    own = wrapper.companion_files()
    return inherited(inner.companion_files(), own) | own


def _as_model(found: Source, beside_adapter: bool = False) -> Source:
    ours = read_json_object(found.folder / MANIFEST).get("files", ()) if MANIFEST in found.names else ()
    if ADAPTER in found.names and not beside_adapter:
        _refuse_adapter(found.name, found.names, copied=ADAPTER in ours)
    if not (found.folder / "config.json").is_file():
        raise Fp8KitError(f"{found.name} has no config.json, so it is not a Hugging Face model")
    config = read_json_object(found.folder / "config.json")
    named = config.pop("transformers_weights", None)
    # Earlier releases copied that key from the source, though they wrote the usual file names.
    return replace(found, config=config, named_weights=None if ours else named)


def _refuse_adapter(model: str, names: Sequence[str], copied: bool) -> None:
    """`copied`: an earlier release put the adapter's config, though not its weights, in this checkpoint."""
    if copied and not any(name.startswith("adapter_model.") for name in names):
        logger.warning(
            "%s holds a stray %s: unless its source had that adapter merged, this is the base model", model, ADAPTER
        )
    elif holds_weights(names):
        raise Fp8KitError(
            f"{model} holds an adapter beside full weights: if they have it merged already, remove {ADAPTER}; "
            "if not, quantize with this folder as both the model and --adapter"
        )
    else:
        raise Fp8KitError(f"{model} is an adapter, not a whole model: `fp8kit quantize` merges it with its base")


def _is_small_file(name: str) -> bool:
    if "/" in name:
        return name.startswith(f"{_TEMPLATES}/") or is_legal(name) or bool(MODULE_FILE.fullmatch(name))
    return is_legal(name) or any(fnmatch.fnmatchcase(name, pattern) for pattern in _SMALL_FILES)
