"""Finds what the user changed in an earlier output, by the digests in its manifest, and saves it from a rerun."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fp8_format.errors import some
from fp8_format.files.source import CARD, MANIFEST
from fp8_format.files.text_files import read_json_object, write_json

from . import staging

SPARE_CARD = "fp8kit-card.md"

logger = logging.getLogger(__name__)


def digests(folder: Path) -> dict[str, str]:
    """SHA-256, by name. The weights go first: they can take minutes, in which a small file may yet be edited."""

    def digest(name: str) -> str:
        if (folder / name).is_symlink() or not (folder / name).is_file():
            return "not a plain file"
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    names = sorted(name for name in staging.files_in(folder) if not name.startswith("."))
    weights = [name for name in names if name.endswith(".safetensors")]
    pool = ThreadPoolExecutor(4)
    try:
        found = dict(zip(weights, pool.map(digest, weights), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C does not wait for a shard
    return {name: found.get(name) or digest(name) for name in names}


def write_manifest(folder: Path, facts: dict[str, Any], written: dict[str, str]) -> None:
    """`written` has the digests of our own versions, so a file that stayed counts as edited the next time too."""
    listed = sorted(name for name in staging.files_in(folder) if not name.startswith("."))
    manifest = facts | {"files": listed, "sha256": written}
    write_json(folder / MANIFEST, manifest | {"seal": _seal(manifest)})


def save_edits(out: Path, new: Path, written: dict[str, str], copied: Collection[str]) -> None:
    """Before `new` replaces `out`, each file that is not known to be ours goes into `new`, or to a folder beside it.

    A card stays in its place. So does a file that is `copied` from the source, if the source's is as it was: the edit
    then still fits. Any other must match the new weights, so it is set aside.
    """
    if not (out / MANIFEST).is_file():
        return
    manifest = read_json_object(out / MANIFEST)
    recorded = manifest.get("sha256")
    if not isinstance(recorded, dict):  # an earlier release recorded only this one
        recorded = dict.fromkeys((CARD, SPARE_CARD), manifest.get("card"))
    found = digests(out)
    edited = [name for name in found if name != MANIFEST and found[name] not in (recorded.get(name), written.get(name))]
    cards = (CARD, SPARE_CARD)
    staying = [name for name in edited if name in cards or (name in copied and recorded.get(name) == written[name])]
    aside = [name for name in edited if name not in staying]
    seal = manifest.pop("seal", None)
    if seal != _seal(manifest):
        aside.append(MANIFEST)

    if CARD in staying and CARD in written:
        (new / CARD).rename(new / SPARE_CARD)
        written[SPARE_CARD] = written[CARD]
        if SPARE_CARD not in staying:
            logger.warning("the new card is %s", SPARE_CARD)
    for name in staying:
        (new / name).unlink(missing_ok=True)
        shutil.copy2(out / name, new / name, follow_symlinks=False)
        logger.warning("kept your edited %s: to have it written anew, delete it and run again", out / name)
    if aside:
        folder = _set_aside(out, aside)
        reason = "you edited" if seal else "an earlier release wrote, and you may have edited"
        logger.warning("files that %s are replaced (%s): yours are in %s", reason, some(aside, 8), folder)


def _set_aside(out: Path, names: list[str]) -> Path:
    """Beside the output and not in it, where they would be published."""
    folder = staging.free_name(out, "kept")
    folder.mkdir()
    staging.copy_access(out, folder, extra=0o700)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(out / name, folder / name, follow_symlinks=False)  # a shard takes no time and no more room
        except OSError:
            shutil.copy2(out / name, folder / name, follow_symlinks=False)
    staging.sync(folder)
    return folder


def _seal(manifest: dict[str, Any]) -> str:
    """The manifest's digest of itself."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
