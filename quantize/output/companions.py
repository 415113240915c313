"""Which of a source's other files a copy needs. A training folder holds much that must not be published."""

import ast
import os
import shutil
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from fp8_format.files.source import CARD, MODULE_FILE, PROCESSOR_FILES, VOCABULARIES, Source, is_legal
from fp8_format.files.text_files import read_json, read_json_object, write_json

from .privacy import public_code, public_json, public_text, without_tokens

_MODULES = "modules.json"  # sentence-transformers' list of what follows the model, each in a folder of its own
_CONFIGS = (
    "tokenizer_config.json",
    "generation_config.json",
    "audio_tokenizer_config.json",
    "*processor_config.json",
    "*extractor_config.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
)
# Every string in these is a token or a rule for making tokens, whatever it looks like.
_VOCABULARY = (
    *(name for name in VOCABULARIES if name != "tokenizer.json"),
    "merges.txt",
    "added_tokens.json",
    "normalizer.json",
    "emoji.json",
    "bpe.codes",
    "*.tiktoken",
    "tiktoken.model",
    "*tokenizer*.model",
    "tokenizer.model.v*",
    "sentencepiece*.model",
    "spm*.model",
)
_TOKENIZER_PARTS = ("model", "added_tokens", "normalizer", "pre_tokenizer", "post_processor", "decoder", "padding")
_NEEDED = (
    *_CONFIGS,
    *_VOCABULARY,
    *PROCESSOR_FILES,
    _MODULES,
    "tokenizer.json",
    "special_tokens_map.json",
    "*template*.jinja",
)
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_READ_BY_CODE = ("*.model", "*.jinja", "*vocab*.txt", "*vocab*.json")  # kept if the model's own code names them
_TRAINING_STATE = ("optimizer*", "scheduler*", "rng_state*", "scaler*", "training_args*")


def needed_files(source: Source) -> dict[str, Path]:
    """fp8kit runs no code of a model, but other engines may want what its configs name."""
    files = source.companion_files()
    modules = read_json(files[_MODULES]) if _MODULES in files else []
    modules = [module for module in modules if isinstance(module, dict)] if isinstance(modules, list) else []
    folders = [module.get("path") for module in modules]
    names = []
    for name in files:
        if MODULE_FILE.fullmatch(name):
            if name.partition("/")[0] in folders:
                names.append(name)
        elif _matches(name, _NEEDED) or is_legal(name):
            names.append(name)

    configs = [source.config, *(read_json_object(files[name]) for name in names if _matches(name, _CONFIGS))]
    classes = [str(config["auto_map"]) for config in configs if config.get("auto_map")]
    if classes:
        names += [name for name in files if _matches(name, _CODE)]
    named = " ".join([*classes, *(str(module.get("type")) for module in modules)])
    names += [name for name in files if name.endswith(".py") and f"{name[:-3]}." in named]
    for name in names:  # which grows by what the code uses
        if name.endswith(".py"):
            names += sorted(_used_by(files[name]) & files.keys() - {*names})
    return {name: files[name] for name in names}


def _used_by(code: Path) -> set[str]:
    try:
        tree = ast.parse(code.read_bytes())
    except (SyntaxError, ValueError, RecursionError):  # then no engine can import it either
        return set()
    used = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            used |= {f"{node.module or alias.name}.py" for alias in node.names}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _matches(node.value, _READ_BY_CODE):
            used.add(node.value.removeprefix("./"))
    return used


def left_behind(source: Source) -> list[str]:
    """The model's weights and its card go without saying."""
    needed, behind = needed_files(source), {*source.companion_files()}
    for part in (source, source.adapter):
        if part and not part.on_hub and os.path.isdir(part.name):
            behind |= {f"{path.name}/" for path in Path(part.name).glob("[!.]*") if path.is_dir()}
            behind |= {name for name in os.listdir(part.name) if _matches(name, _TRAINING_STATE)}
    return sorted(behind - needed.keys() - {CARD, *(name.partition("/")[0] + "/" for name in needed)})


def public_name(source: Source) -> str:
    return source.name if source.on_hub else os.path.basename(source.name)


def copy(path: Path, into: Path) -> None:
    """Byte for byte, unless it holds something private."""
    into.parent.mkdir(exist_ok=True)
    if into.suffix == ".json" and not _is_vocabulary(into.name):
        read_json(path)  # so that a fault is named in the source, where it can be mended
    shutil.copyfile(path, into)
    make_public(into)


def make_public(path: Path) -> None:
    """Rewrites a file without credentials and local paths, if it has any."""
    if _is_vocabulary(path.name) or path.suffix in (".safetensors", ".bin", ".pdf"):
        return
    if path.suffix == ".json":
        value = read_json(path)
        if path.name == "tokenizer.json" and isinstance(value, dict):
            value_parts = {key: part for key, part in value.items() if key in _TOKENIZER_PARTS}
            public = public_json({key: part for key, part in value.items() if key not in value_parts}) | value_parts
        else:
            public = public_json(value)
        if public != value:
            write_json(path, public)
        return
    text = path.read_bytes().decode(errors="surrogateescape")
    if path.suffix == ".jinja" or is_legal(path.name):
        cleaned = without_tokens(text)
    elif path.suffix == ".py":
        cleaned = public_code(text)
    else:
        cleaned = public_text(text)
    if cleaned != text:
        path.write_bytes(cleaned.encode(errors="surrogateescape"))


def _is_vocabulary(name: str) -> bool:
    return _matches(name, (*_VOCABULARY, "*.model", "*vocab*.txt", "*vocab*.json"))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)
