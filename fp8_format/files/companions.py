"""Which of a source's other files a copy needs. A training folder holds much that must not be published."""

import hashlib
import os
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .source import MANIFEST, PROCESSOR_FILES, VOCABULARIES, Source
from .text_files import read_json_object, write_json

CARD, SPARE_CARD = "README.md", "fp8kit-card.md"
_CONFIGS = ("tokenizer_config.json", "generation_config.json", "*processor_config.json", "*extractor_config.json")
_TOKENIZER = (
    *VOCABULARIES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "*.model",
    "*.tiktoken",
    "tokenizer.model.v*",
)
_LEGAL = ("licen[cs]e*", "notice*", "use_policy*", "copying*")
_NEEDED = (*_CONFIGS, *_TOKENIZER, *_LEGAL, *PROCESSOR_FILES, "*.jinja")
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")


def needed_files(source: Source) -> dict[str, Path]:
    """fp8kit runs no code of a model, but other engines may want what its configs name."""
    files, patterns = source.companion_files(), [*_NEEDED]
    configs = [source.config, *(read_json_object(path) for name, path in files.items() if _matches(name, _CONFIGS))]
    if named := " ".join(str(config.get("auto_map", "")) for config in configs).strip():
        patterns += [*_CODE, *(name.lower() for name in files if name.endswith(".py") and f"{name[:-3]}." in named)]
    return {name: path for name, path in files.items() if _matches(name, patterns)}


def left_behind(source: Source) -> list[str]:
    """Weights and the model card go without saying."""
    return sorted(source.companion_files().keys() - needed_files(source).keys() - {CARD})


def public_name(source: Source) -> str:
    return source.name if source.on_hub else os.path.basename(source.name)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def edited_card(out: Path, source: Source) -> Path | None:
    """The card in an old output, if it is not as it was written. The first release copied the source's."""
    card, original = out / CARD, source.find(CARD)
    if not card.is_file():
        return None
    written = read_json_object(out / MANIFEST).get("card") or (original and digest(original.read_bytes()))
    return None if digest(card.read_bytes()) == written else card


def copy(path: Path, into: Path) -> None:
    into.parent.mkdir(exist_ok=True)
    if _matches(into.name, _CONFIGS) and (plain := without_paths(config := read_json_object(path))) != config:
        write_json(into, plain)
    else:
        shutil.copyfile(path, into)


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """transformers notes where it found a model or a file. That is of no use elsewhere."""

    def is_path(key: str, value: Any) -> bool:
        return key.endswith(("name_or_path", "_file")) and isinstance(value, str) and os.path.isabs(value)

    kept = ((key, value) for key, value in config.items() if not is_path(key, value))
    return {key: without_paths(value) if isinstance(value, dict) else value for key, value in kept}


def _matches(name: str, patterns: "tuple[str, ...] | list[str]") -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
