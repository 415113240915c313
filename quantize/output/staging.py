"""Makes an output folder appear whole or not at all, and never at the cost of a user's files."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import hashlib
import itertools
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from fp8_format.errors import Fp8KitError, os_reason, printable
from fp8_format.files.source import CARD, MANIFEST, Source
from fp8_format.files.text_files import read_json_object

RECORD = Path(".resume/record")  # in a partial folder, what a later run goes on from; its drafts lie beside it

logger = logging.getLogger(__name__)


def resolve_destination(out: str | os.PathLike[str]) -> Path:
    """The absolute path behind any links. It need not exist."""
    if printable(os.fspath(out)) != os.fspath(out):
        raise Fp8KitError(f"{out} has a control character or bad UTF-8 in its name: choose another output folder")
    try:
        path = Path(os.path.realpath(os.path.expanduser(out)))
        with contextlib.suppress(FileNotFoundError):
            path.stat()
    except OSError as error:
        raise Fp8KitError(f"cannot write {out} ({error.strerror}): choose another output folder") from None
    return path


def check_destination(out: Path, source: Source, overwrite: bool) -> None:
    """Only an empty folder or one of our own outputs, with nothing added to it, is ever replaced."""
    for part in source.parts:
        if part.folder.resolve().is_relative_to(out):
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
    listed = manifest.get("files")
    ours = [MANIFEST, ".DS_Store"]
    if isinstance(listed, list):
        ours += [*listed, CARD]  # a card that the user added stays, as an edited one does
    if foreign := next((name for name in files_in(out) if name not in ours), None):
        raise Fp8KitError(
            f"{out} holds files that fp8kit did not write, such as {foreign}: "
            "move them, or choose another output folder"
        )
    if manifest and manifest.get("source_key") != source_key(source) and not overwrite:
        raise Fp8KitError(
            f"{out} holds another model, {manifest.get('source')}: --overwrite (make: OVERWRITE=1) replaces it"
        )


def source_key(source: Source) -> str:
    """Tells two folders of one name apart, without publishing where they are."""
    adapter = source.adapter.name if source.adapter else ""
    return hashlib.sha256(os.fsencode(f"{source.name}\n{adapter}{source.fingerprint}")).hexdigest()[:16]


def check_room(out: Path, needed_bytes: int) -> None:
    """What interrupted runs left counts as free: it is either resumed or deleted."""
    folder = next(parent for parent in out.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Fp8KitError(f"could not write {out}: {folder} is not a folder that can be written")
    taken = sum((left / name).stat().st_blocks * 512 for left in _partials(out) for name in files_in(left))
    if (free := shutil.disk_usage(folder).free + taken) < needed_bytes:
        raise Fp8KitError(f"{folder} has {free / 1e9:.2f} GB free, and {needed_bytes / 1e9:.2f} GB are needed")


@contextlib.contextmanager
def staged(out: Path, key: str, needed_bytes: int) -> Iterator[Path]:
    """A locked folder beside `out`. It outlives a kill or Ctrl-C, for a run with the same key to resume."""
    partial = out.with_name(_prefix(out) + key)
    new_parents = [parent for parent in out.parents if not os.path.exists(parent)]
    try:
        partial.mkdir(parents=True, exist_ok=True)
        with _locked(partial, out), _discarded_on_error(partial):
            for other in _partials(out):
                if other != partial:
                    with _locked(other, out):
                        _remove(other)
            check_room(out, needed_bytes)
            copy_access(out, partial, extra=0o700)  # now, so that the work is as private, and takes a setgid group
            yield partial
    except OSError as error:
        raise Fp8KitError(f"could not write {out}, which is unchanged: {os_reason(error)}") from None
    finally:
        for parent in new_parents:
            with contextlib.suppress(OSError):  # it is not empty
                parent.rmdir()


@contextlib.contextmanager
def _discarded_on_error(partial: Path) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A run that failed would only fail again; and a full disk gets its space back.
        if isinstance(error, Fp8KitError | OSError) or not (partial / RECORD).exists():
            _remove(partial)
        else:
            error.add_note(f"the work so far is in {partial}; run the same command to go on, or delete it")
        raise


def _remove(folder: Path) -> None:
    """Never raises: that would hide the first error, or report a published output as unchanged."""
    with contextlib.suppress(OSError):  # an old output may be read-only
        for inner, _, _ in os.walk(folder):
            os.chmod(inner, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.exists(folder):
        logger.warning("could not delete %s, which is no longer needed", folder)


def copy_access(out: Path, partial: Path, extra: int = 0) -> None:
    """The group, owner, ACL and mode of the folder that will be replaced, as far as this user may give them."""
    if not out.exists():
        return
    old = out.stat()
    with contextlib.suppress(OSError):
        os.chown(partial, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with contextlib.suppress(PermissionError):  # a file system without modes
        shutil.copystat(out, partial)
        partial.chmod(old.st_mode | extra)
        os.utime(partial)


def sync(folder: Path) -> None:
    for path in (*(folder / name for name in files_in(folder)), folder):
        if path.is_symlink():
            continue
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(partial: Path, out: Path) -> None:
    sync(partial)  # can take minutes, so the record outlasts it
    shutil.rmtree(partial / RECORD.parent)
    copy_access(out, partial)
    if not out.exists():
        partial.rename(out)
    elif _exchange(partial, out):
        _remove(partial)
    else:
        _replace_in_two_steps(partial, out)


def _replace_in_two_steps(partial: Path, out: Path) -> None:
    """For a moment there is no output. The old one waits under a name that no run cleans up, in case of a crash."""
    old = free_name(out, "previous")
    try:
        out.rename(old)
        partial.rename(out)
    finally:
        if out.exists() and not partial.exists():
            _remove(old)
        elif old.exists():
            try:
                old.rename(out)
            except OSError as error:
                raise Fp8KitError(
                    f"could not write {out}, nor put the earlier output back ({error.strerror}): "
                    f"it is whole in {old}, which you can rename"
                ) from None


def free_name(out: Path, purpose: str) -> Path:
    """Beside `out`, for what is the user's to delete."""
    paths = (out.with_name(f"{_short_name(out)}.{purpose}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where Linux and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    at_cwd, exchange = -100, 2
    return renameat2 is not None and renameat2(at_cwd, bytes(first), at_cwd, bytes(second), exchange) == 0


def _short_name(out: Path) -> str:
    """With a suffix, it must fit in the 255 bytes of a name."""
    name = os.fsencode(out.name)
    return out.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()


def _prefix(out: Path) -> str:
    return f".{_short_name(out)}.partial-"


def _partials(out: Path) -> list[Path]:
    return list(out.parent.glob(glob.escape(_prefix(out)) + "[0-9a-f]" * 16))


def files_in(folder: Path) -> Iterator[str]:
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
