"""Which of a source's other files a copy needs. A training folder holds much that must not be published."""

import hashlib
import os
import re
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .source import CARD, MANIFEST, PROCESSOR_FILES, VOCABULARIES, Source, is_legal
from .text_files import read_json_object, write_json

SPARE_CARD = "fp8kit-card.md"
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
_NEEDED = (*_CONFIGS, *_TOKENIZER, *PROCESSOR_FILES, "*.jinja")
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_TRAINING_STATE = ("optimizer*", "scheduler*", "rng_state*", "scaler*", "training_args*")
_RELATIVE_IMPORT = re.compile(rb"^\s*from \.(?:(\w+)| import (\([^)]*|.*))", re.MULTILINE)
_PATH = re.compile(r"/[\w.@+-]+/[^\n<>{}]*")


def needed_files(source: Source) -> dict[str, Path]:
    """fp8kit runs no code of a model, but other engines may want what its configs name."""
    files, patterns = source.companion_files(), [*_NEEDED]
    configs = [source.config, *(read_json_object(path) for name, path in files.items() if _matches(name, _CONFIGS))]
    if named := " ".join(str(config.get("auto_map", "")) for config in configs).strip():
        patterns += [*_CODE, *(name.lower() for name in files if name.endswith(".py") and f"{name[:-3]}." in named)]
    names = [name for name in files if _matches(name, patterns) or is_legal(name)]
    for name in names:  # which grows by what the code imports
        for found in _RELATIVE_IMPORT.finditer(files[name].read_bytes()) if name.endswith(".py") else ():
            modules = {f"{word.decode()}.py" for word in re.findall(rb"\w+", found[1] or found[2])}
            names += sorted(modules & files.keys() - {*names})
    return {name: files[name] for name in names}


def left_behind(source: Source) -> list[str]:
    """The model's weights and its card go without saying."""
    needed, behind = needed_files(source), {*source.companion_files()}
    for each in (source, source.adapter):
        if each and not each.on_hub and os.path.isdir(each.name):
            behind |= {f"{path.name}/" for path in Path(each.name).glob("[!.]*") if path.is_dir()}
            behind |= {name for name in os.listdir(each.name) if _matches(name, _TRAINING_STATE)}
    return sorted(behind - needed.keys() - {CARD, *(name.partition("/")[0] + "/" for name in needed)})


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


def edited_spare_card(out: Path) -> Path | None:
    if (card := out / SPARE_CARD).is_file() and digest(card.read_bytes()) != read_json_object(out / MANIFEST).get(
        "card"
    ):
        return card
    return None


def copy(path: Path, into: Path) -> None:
    into.parent.mkdir(exist_ok=True)
    if _matches(into.name, _CONFIGS) and (plain := without_paths(config := read_json_object(path))) != config:
        write_json(into, plain)
    else:
        shutil.copyfile(path, into)


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """transformers' notes of where it found a file are dropped. Any other path goes by its last name."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = without_paths(value)
        elif isinstance(value, str) and key.endswith(("name_or_path", "_file")) and os.path.isabs(value):
            continue
        elif isinstance(value, str) and _PATH.fullmatch(value) and not key.endswith(("content", "token", "template")):
            value = Path(value).name
        kept[key] = value
    return kept


def _matches(name: str, patterns: "tuple[str, ...] | list[str]") -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
