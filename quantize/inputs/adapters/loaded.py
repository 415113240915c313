"""Gives a model in memory a folder, so that it is read as any other is."""

import contextlib
import copy
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fp8_format.errors import Fp8KitError, first_line
from fp8_format.files.hub import cached_commit
from fp8_format.files.source import Source, is_legal, locate


@contextlib.contextmanager
def saved_beside(out: Path, model: Any, tokenizer: Any) -> Iterator[Source]:
    """Its folder lies where the output will, since /tmp is often small."""
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)  # from torch.compile
    if hasattr(model, "modules") and any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise Fp8KitError(
            "the model is a PeftModel, or has peft's layers: give the folder that its save_pretrained writes, "
            "or the result of merge_and_unload()"
        )
    if not isinstance(model, PreTrainedModel):
        raise Fp8KitError(f"the model must be a hub id, a folder or a transformers model, not a {type(model).__name__}")
    if not hasattr(tokenizer, "save_pretrained"):
        raise Fp8KitError(
            "a loaded model needs its loaded tokenizer: pass tokenizer=AutoTokenizer.from_pretrained(...)"
        )
    name = Path(model.name_or_path).name.strip(".") or model.config.model_type
    parent = next(parent for parent in out.parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".fp8kit-source-", dir=parent) as scratch:
        twin = copy.copy(model)  # shares the weights. Saving edits the configs
        for key in ("config", "generation_config"):
            if hasattr(model, key):
                setattr(twin, key, copy.deepcopy(getattr(model, key)))
        try:
            twin.save_pretrained(scratch, max_shard_size="2GB")
            tokenizer.save_pretrained(scratch)
        except (ValueError, RuntimeError, SafetensorError) as error:
            raise Fp8KitError(f"transformers cannot save the model in {parent}: {first_line(error)}") from None
        _copy_licence(model, Path(scratch))
        yield replace(locate(scratch, None, False), name=name, fingerprint=_fingerprint(Path(scratch)))


def _copy_licence(model: Any, folder: Path) -> None:
    """With the card, from where the model was loaded, if that is still there."""
    commit = None if os.path.isdir(model.name_or_path) else cached_commit(model.name_or_path)
    if commit or os.path.isdir(model.name_or_path):
        with contextlib.suppress(Fp8KitError, OSError):  # the card then says that none was found
            origin = locate(model.name_or_path, commit, True)
            for path in filter(
                None, [*(origin.folder / name for name in origin.names if is_legal(name)), origin.card()]
            ):
                if path.is_file():
                    shutil.copyfile(path, folder / path.name)


def _fingerprint(folder: Path) -> str:
    parts = []
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            parts.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(parts)
