"""Finds a model, in a folder or on the hub, and fetches only what is needed."""

import contextlib
import fnmatch
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .errors import Fp8KitError, first_line
from .storage import WEIGHT_FILES, Entry, read_entries, shard_names
from .text_files import read_json_object

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "LICENSE*", "NOTICE*", "USE_POLICY*"]
_TEMPLATES = "additional_chat_templates"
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
_QUANTIZATION_FILES = ("hf_quant_config.json", "recipe.yaml")


class HubError(Fp8KitError):
    """The hub could not be reached, or gave no usable answer."""


@dataclass
class Source:
    """A model's files. The config is read at once; the weights are fetched on first use of `entries`."""

    name: str  # a hub id, or an absolute path
    folder: Path
    on_hub: bool
    headers_only: bool  # leave a hub model's weights where they are
    config: dict[str, Any]
    text_model: "Source | None" = None  # Ultravox keeps its language model elsewhere

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.on_hub else None  # the hub cache names a snapshot by its commit

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries = self._hub_entries() if self.on_hub else read_entries(self.folder)
        if self.text_model:
            entries |= {f"language_model.{name}": entry for name, entry in self.text_model.entries.items()}
        return entries

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries.values())

    def find(self, filename: str) -> Path | None:
        if (self.folder / filename).is_file():
            return self.folder / filename
        return self.text_model.find(filename) if self.text_model else None

    def companion_files(self) -> dict[str, Path]:
        """Everything but weights, their index and the config: what a copy of the model also needs."""
        files = self.text_model.companion_files() if self.text_model else {}
        for path in sorted([*self.folder.iterdir(), *self.folder.glob(f"{_TEMPLATES}/*")]):
            weights = path.suffix in _WEIGHT_SUFFIXES or path.name.endswith(".index.json")
            described = path.name in ("config.json", *_QUANTIZATION_FILES) or path.name.startswith((".", "fp8kit"))
            if path.is_file() and not weights and not described:
                files[str(path.relative_to(self.folder))] = path
        return files

    def _hub_entries(self) -> dict[str, Entry]:
        import huggingface_hub as hub

        with contextlib.suppress(Fp8KitError):  # already in the cache
            return read_entries(self.folder)
        with _hub_errors(self.name):
            if self.headers_only:
                files = hub.get_safetensors_metadata(self.name, revision=self.revision).files_metadata.values()
                return {
                    name: Entry(name, info.dtype, tuple(info.shape))
                    for file in files
                    for name, info in file.tensors.items()
                }
            for stem in WEIGHT_FILES:
                wanted = sorted(set((shard_names(self.folder, stem) or {"": stem}).values()))
                if not all((self.folder / name).exists() for name in wanted):
                    _fetch(self.name, self.folder, wanted.__contains__)
                if (self.folder / wanted[0]).exists():
                    break
        return read_entries(self.folder)


def open_source(model: str | os.PathLike[str], revision: str | None = None, headers_only: bool = False) -> Source:
    source = _locate(os.fspath(model), revision, headers_only)
    elsewhere = source.config.get("text_model_id")
    if source.config.get("model_type") == "ultravox" and elsewhere:
        beside = source.folder / str(elsewhere)
        source.text_model = _locate(str(beside if beside.is_dir() else elsewhere), None, headers_only)
        source.config = source.config | {"text_config": source.text_model.config, "text_model_id": None}
    return source


def _locate(model: str, revision: str | None, headers_only: bool) -> Source:
    path = Path(os.path.expanduser(model))
    on_hub = not path.is_dir()
    if on_hub and path.exists():
        raise Fp8KitError(f"{model} is a file: give the folder that holds config.json and the weights")
    if on_hub and (model.startswith((".", "/", "~")) or model.endswith("/") or model.count("/") > 1):
        raise Fp8KitError(f"there is no folder {model}")
    if revision and not on_hub:
        raise Fp8KitError(f"a revision applies to hub models, and {model} is a folder")
    folder = _fetch_small_files(model, revision) if on_hub else path.resolve()
    if not (folder / "config.json").is_file():
        raise Fp8KitError(f"{model} has no config.json, so it is not a Hugging Face model")
    return Source(
        model if on_hub else str(folder), folder, on_hub, headers_only, read_json_object(folder / "config.json")
    )


def _fetch_small_files(model: str, revision: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    was_quiet = are_progress_bars_disabled()
    with _hub_errors(model), contextlib.ExitStack() as restore:
        if not was_quiet:  # bars are for the weights
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        folder = Path(hub.hf_hub_download(model, "config.json", revision=revision)).parent
        with contextlib.suppress(HubError), _hub_errors(model):  # offline, the cache may hold all that is needed
            _fetch(model, folder, _is_small_file)
    return folder


def _is_small_file(name: str) -> bool:
    if "/" in name:
        return name.startswith(f"{_TEMPLATES}/")
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _SMALL_FILES)


def _fetch(model: str, snapshot: Path, wanted: Callable[[str], bool]) -> None:
    import huggingface_hub as hub

    names = hub.list_repo_files(model, revision=snapshot.name)
    if missing := [name for name in names if wanted(name) and not (snapshot / name).exists()]:
        hub.snapshot_download(model, revision=snapshot.name, allow_patterns=missing)


@contextlib.contextmanager
def _hub_errors(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Fp8KitError:
        raise
    except errors.GatedRepoError:
        raise Fp8KitError(f"{model} is gated: accept its terms on huggingface.co, then run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise Fp8KitError(f"{model} has no such revision on the hub") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Fp8KitError(
            f"{model} is neither a folder nor a model on the hub: check the name; a private one needs `hf auth login`"
        ) from None
    except Exception as error:  # the hub client's transport errors have no common base
        reason = first_line(error.__cause__ or error)
        raise HubError(
            f"{model} is not a folder or in the cache, and could not be fetched from the hub: {reason}"
        ) from None
