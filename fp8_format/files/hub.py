"""A hub model's files at one commit. Only the hub's listing says which exist: a failed request never does."""

import contextlib
import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import Fp8KitError, first_line, some
from .storage import Entry

ADAPTER = "adapter_config.json"
_PATIENCE_SECONDS = 5  # for the hub's first answer, when the cache could stand in

logger = logging.getLogger(__name__)


class HubError(Fp8KitError):
    """The hub could not be reached, or gave no usable answer."""


@dataclass(frozen=True)
class Snapshot:
    model: str
    folder: Path  # in the cache, which names it by its commit
    names: list[str]  # every file of that commit, fetched or not
    offline: bool

    def missing(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def fetch(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self.names]:
            raise Fp8KitError(f"{self.model} lacks {some(absent)} on the hub")
        if self.missing(names) and not self.offline:
            _download(self.model, self.folder.name, names)
        if missing := self.missing(names):  # the client may answer an error with whatever the cache holds
            cause = "the hub cannot be reached" if self.offline else "the hub did not send them: try again"
            raise HubError(f"the cache lacks {some(missing)} of {self.model}, and {cause}")

    def headers(self, names: Sequence[str]) -> dict[str, Entry]:
        import huggingface_hub as hub

        def read(name: str) -> dict[str, Entry]:
            tensors = hub.parse_safetensors_file_metadata(self.model, name, revision=self.folder.name).tensors
            return {key: Entry(key, info.dtype, tuple(info.shape)) for key, info in tensors.items()}

        if not names[0].endswith(".safetensors"):
            raise HubError(f"{self.model} has only pickled weights, which must be downloaded to be examined")
        if self.offline:
            self.fetch(names)  # names what the cache lacks
        with _hub_errors(self.model), ThreadPoolExecutor(8) as pool:
            return {key: entry for file in pool.map(read, names) for key, entry in file.items()}


def open_snapshot(model: str, revision: str | None, wanted: Callable[[str], bool]) -> Snapshot:
    """With every `wanted` file in the cache, which stands in for a hub that is unwell, but not for one that refuses."""
    import huggingface_hub as hub

    with _hub_errors(model):
        folder = _cached_folder(model, revision)
        cached = _listed(model, folder) if folder else None
    try:
        return _current(model, revision, wanted, cached)
    except HubError as error:
        reason = first_line(error.__cause__ or error)
        if not folder:
            raise HubError(
                f"{model} is not a folder or in the cache, and could not be fetched from the hub: {reason}"
            ) from None
        if not cached:
            raise HubError(
                f"the hub cannot be reached, and the cache may hold only part of {model}: "
                f"run this once online, or, if it is whole, give {folder} as the model"
            ) from None
        cached.fetch([*filter(wanted, cached.names)])
        if not hub.constants.HF_HUB_OFFLINE:
            logger.warning("the hub failed (%s): using %s from the cache, at commit %.8s", reason, model, folder.name)
        return cached


def _current(model: str, revision: str | None, wanted: Callable[[str], bool], cached: Snapshot | None) -> Snapshot:
    """One request, which the client does not retry, is all that a cached model needs."""
    import huggingface_hub as hub

    timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with _hub_errors(model):
        info = hub.model_info(model, revision=revision, timeout=min(timeout, _PATIENCE_SECONDS) if cached else timeout)
    names = [file.rfilename for file in info.siblings or ()]
    small = [*filter(wanted, names)]
    if cached and cached.folder.name == info.sha and not cached.missing(small):
        return replace(cached, names=names, offline=False)
    with _no_progress_bars():  # bars are for the weights
        if cached:  # by commit first, so that a failure leaves the revision pointing at the whole, older copy
            _download(model, info.sha, small)
        folder = _download(model, revision, small)
    if folder.name != info.sha:
        raise HubError(f"the hub did not send the current commit of {model}: try again")
    snapshot = Snapshot(model, folder, names, offline=False)
    snapshot.fetch(small)
    return snapshot


def cached_commit(model: str) -> str | None:
    """The one that was fetched last, if the cache holds that model at all."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, "--".join(["models", *model.split("/")]), "snapshots").glob("*")
    return max(((path.stat().st_mtime, path.name) for path in snapshots), default=(0, None))[1]


def _cached_folder(model: str, revision: str | None) -> Path | None:
    import huggingface_hub as hub

    found = (hub.try_to_load_from_cache(model, name, revision=revision) for name in ("config.json", ADAPTER))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _listed(model: str, folder: Path) -> Snapshot | None:
    """Without the commit's listing, nothing says that the cache is whole."""
    import huggingface_hub as hub

    try:
        names = [file.path for file in hub.get_cached_repo_tree(model, revision=folder.name)]
    except hub.errors.CachedRepoTreeNotFoundError:
        return None
    return Snapshot(model, folder, names, offline=True)


def _download(model: str, revision: str | None, names: Sequence[str]) -> Path:
    """This also leaves the commit's listing in the cache, for use offline."""
    import huggingface_hub as hub

    with _hub_errors(model):
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=[*map(glob.escape, names)]))


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    with contextlib.ExitStack() as restore:
        if not are_progress_bars_disabled():
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        yield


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
        cause = error.__cause__ or error
        message = f"{model} could not be fetched from the hub ({first_line(cause)})"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
            raise Fp8KitError(f"{message}: check your access, with `hf auth whoami`") from None
        raise HubError(f"{message}: try again") from cause
