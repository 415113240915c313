"""Makes an output folder appear whole or not at all, and never at the cost of a user's files."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from .checkpoint import MANIFEST
from .errors import Fp8KitError
from .source import Source
from .text_files import read_json_object

logger = logging.getLogger(__name__)


def check_destination(out: Path, source: Source, overwrite: bool) -> None:
    """Only an empty folder or one of our own outputs, with nothing added to it, is ever replaced."""
    for each in filter(None, (source, source.text_model)):
        if each.folder.resolve().is_relative_to(out):
            raise Fp8KitError(f"{out} holds the source model: choose another output folder")
    if Path.cwd().is_relative_to(out):
        raise Fp8KitError(f"{out} holds the working directory, and cannot be replaced: choose another output folder")
    if os.path.ismount(out):
        raise Fp8KitError(f"{out} is a mount point, which cannot be replaced in one step: choose a folder inside it")
    if not out.exists():
        return
    if not out.is_dir():
        raise Fp8KitError(f"{out} is a file: choose another output folder")
    manifest = read_json_object(out / MANIFEST) if (out / MANIFEST).is_file() else {}
    ours = {*manifest.get("files", ()), MANIFEST, ".DS_Store"}
    if foreign := next((name for name in _files(out) if name not in ours), None):
        raise Fp8KitError(
            f"{out} holds files that fp8kit did not write, such as {foreign}: choose another output folder"
        )
    if manifest and manifest.get("source") != source.name and not overwrite:
        raise Fp8KitError(
            f"{out} holds another model, {manifest.get('source')}: --overwrite (make: OVERWRITE=1) replaces it"
        )


def check_room(out: Path, needed_bytes: int) -> None:
    """What interrupted runs left counts as free: it is either resumed or deleted."""
    folder = next(parent for parent in out.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Fp8KitError(f"could not write {out}: {folder} is not a folder that can be written")
    taken = sum((each / name).stat().st_blocks * 512 for each in _partials(out) for name in _files(each))
    if (free := shutil.disk_usage(folder).free + taken) < needed_bytes:
        raise Fp8KitError(f"{folder} has {free / 1e9:.2f} GB free, and {needed_bytes / 1e9:.2f} GB are needed")


@contextlib.contextmanager
def staged(out: Path, key: str, needed_bytes: int) -> Iterator[Path]:
    """A locked folder beside `out`. It outlives a kill or Ctrl-C, for a run with the same key to resume."""
    partial = out.with_name(f".{out.name}.partial-{key}")
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with _locked(partial, out), _discarded_on_error(partial):
            for other in _partials(out):
                if other != partial:
                    with _locked(other, out):
                        shutil.rmtree(other)
            check_room(out, needed_bytes)
            yield partial
    except OSError as error:
        raise Fp8KitError(f"could not write {out}, which is unchanged: {error}") from None


@contextlib.contextmanager
def _discarded_on_error(partial: Path) -> Iterator[None]:
    try:
        yield
    except (Fp8KitError, OSError):  # it would only fail again; and a full disk gets its space back
        shutil.rmtree(partial, ignore_errors=True)
        raise
    except BaseException:
        logger.warning("the work so far is in %s: run the same command to go on, or delete it", partial)
        raise


def sync(folder: Path) -> None:
    for path in (*(folder / name for name in _files(folder)), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(partial: Path, out: Path) -> None:
    sync(partial)
    if not out.exists():
        partial.rename(out)
    elif _exchange(partial, out):
        shutil.rmtree(partial)
    else:  # for a moment there is no output, but never half of one
        old = out.rename(partial.with_name(partial.name[:-16] + "0" * 16))
        try:
            partial.rename(out)
        except BaseException:
            old.rename(out)
            raise
        shutil.rmtree(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where Linux and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return renameat2 is not None and renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0


def _partials(out: Path) -> list[Path]:
    return list(out.parent.glob(f".{glob.escape(out.name)}.partial-" + "[0-9a-f]" * 16))


def _files(folder: Path) -> Iterator[str]:
    return (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


@contextlib.contextmanager
def _locked(folder: Path, out: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # other errors mean that this file system has no locks
                raise Fp8KitError(
                    f"another run is writing {out}: wait for it, or choose another output folder"
                ) from None
        yield
    finally:
        os.close(descriptor)
