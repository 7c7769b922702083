"""Fetches one commit of a model from the Hugging Face Hub, and falls back on the cache when the Hub fails."""

import glob
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_cached_repo_tree, snapshot_download
from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

# How long the Hub may take to say which files it has. With nothing to fall back on, it is worth waiting longer.
SECONDS_IF_CACHED = 10.0
SECONDS_IF_NOT_CACHED = 30.0

_ADVICE = "check the spelling and the connection"
_Answer = TypeVar("_Answer")


class _SilentProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


@dataclass(frozen=True)
class Hub:
    """How the Hub is reached. Its client has defaults for whatever is unset."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @property
    def cache_path(self) -> str | None:
        return self.cache_dir and os.path.abspath(os.path.expanduser(self.cache_dir))

    def download(
        self, name: str, revision: str, patterns: Sequence[str], online: bool = True, bar: Any = _SilentProgressBar
    ) -> Path:
        """Online, `revision` must be a commit. For a branch, the client moves the cache's ref before files arrive."""
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=not online,
            tqdm_class=bar,
            cache_dir=self.cache_path,
            token=self.token,
        )
        return Path(folder)

    def _commit(self, name: str, revision: str) -> str:
        if re.fullmatch("[0-9a-f]{40}", revision):
            return revision
        timeout = 2 * SECONDS_IF_NOT_CACHED  # The caller gives up first, so this only ends its thread.
        return str(HfApi(token=self.token).model_info(name, revision=revision, timeout=timeout).sha)

    def list_files(self, name: str, revision: str) -> tuple[str, list[str]]:
        """The revision's commit, and the names of its files."""
        commit = self._commit(name, revision)
        return commit, HfApi(token=self.token).list_repo_files(name, revision=commit)

    def look_up(self, name: str, revision: str) -> str:
        """The revision's commit. It also fetches two small files, so that the client caches the list of all files."""
        return self.download(name, self._commit(name, revision), ("config.json", "tokenizer_config.json")).name


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _refusal(name: str, revision: str, error: Exception, advice: str) -> ValueError:
    if isinstance(error, errors.GatedRepoError):
        return ValueError(f"{name!r} is gated: accept its terms on the Hub, then run `hf auth login` or give hf_token")
    if isinstance(error, errors.RevisionNotFoundError):
        return ValueError(f"{name!r} has no revision {revision!r} on the Hugging Face Hub")
    if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError):
        return ValueError(f"{name!r} is neither a folder nor a model that you can see on the Hugging Face Hub")
    return ValueError(
        f"{name!r} is not a folder, and the Hugging Face Hub did not supply it; {advice} ({_first_line(error)})"
    )


def _with_timeout(seconds: float, work: Callable[[], _Answer]) -> _Answer:
    """Runs the work on a thread, which is abandoned if it is late.

    The Hub's client lists files with no timeout, and sleeps through rate limits.
    """
    outcome: Future[_Answer] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="hub", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


@dataclass(frozen=True)
class Snapshot:
    """One commit's folder in the cache. The cache's ref for a branch names the snapshot that offline starts use."""

    hub: Hub
    name: str
    revision: str
    path: Path  # It is named for the commit.
    online: bool

    @classmethod
    def open(cls, hub: Hub, name: str, revision: str, needed: Sequence[str], optional: Sequence[str]) -> "Snapshot":
        """Fetches the files that match the patterns. A cached snapshot may lack the optional ones."""
        cached = None
        try:
            cached = hub.download(name, revision, needed, online=False)
        except errors.HFValidationError as error:
            raise _refusal(name, revision, error, _ADVICE) from error
        except errors.LocalEntryNotFoundError:
            pass
        try:
            seconds = SECONDS_IF_CACHED if cached else SECONDS_IF_NOT_CACHED
            commit = _with_timeout(seconds, lambda: hub.look_up(name, revision))
            snapshot = cls(hub, name, revision, hub.download(name, commit, [*needed, *optional]), online=True)
        except Exception as error:  # The network errors are those of whichever HTTP library the Hub client uses.
            return cls._from_cache(hub, name, revision, cached, error)
        # The ref usually waits for the weights. If its present commit has none, moving it now loses nothing, and lets
        # the tokenizer be opened offline.
        if not snapshot._ref_has_weights():
            snapshot.move_ref()
        return snapshot

    @classmethod
    def open_chosen(
        cls, hub: Hub, name: str, revision: str, choose: Callable[[Collection[str]], list[str]]
    ) -> tuple["Snapshot", list[str]]:
        """Fetches only the files that `choose` picks from all the names, and returns their names too.

        `choose` raises a ValueError if what it wants is not there.
        """
        cached = None
        cached_names: list[str] = []
        with suppress(ValueError, errors.LocalEntryNotFoundError):
            folder = hub.download(name, revision, (), online=False)
            cached_names = choose([file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()])
            cached = folder
        try:
            seconds = SECONDS_IF_CACHED if cached else SECONDS_IF_NOT_CACHED
            commit, listed = _with_timeout(seconds, lambda: hub.list_files(name, revision))
        except Exception as error:
            return cls._from_cache(hub, name, revision, cached, error), cached_names
        names = choose(listed)
        try:
            folder = hub.download(name, commit, [glob.escape(file) for file in names], bar=None)
        except Exception as error:
            return cls._from_cache(hub, name, revision, cached, error), cached_names
        snapshot = cls(hub, name, revision, folder, online=True)
        snapshot.move_ref()
        return snapshot, names

    @classmethod
    def _from_cache(cls, hub: Hub, name: str, revision: str, cached: Path | None, error: Exception) -> "Snapshot":
        """The snapshot to fall back on, now that the Hub has failed with this error."""
        if not cached or isinstance(error, errors.RevisionNotFoundError):
            advice = _ADVICE if cached else f"{_ADVICE}, since the cache has no whole copy"
            raise _refusal(name, revision, error, advice) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning("Using the cached %s, since the Hugging Face Hub failed (%s)", name, _first_line(error))
        return cls(hub, name, revision, cached, online=False)

    def file_names(self) -> list[str]:
        """All of the commit's files, fetched or not. There are none if the client has not cached their list."""
        try:
            files = get_cached_repo_tree(self.name, revision=self.path.name, cache_dir=self.hub.cache_path)
        except errors.CachedRepoTreeNotFoundError:
            return []
        return [file.path for file in files]

    def fetch(self, names: Sequence[str]) -> None:
        """Downloads these files. One that the commit does not have is skipped."""
        if all((self.path / name).exists() for name in names):
            return
        try:
            self.hub.download(self.name, self.path.name, [glob.escape(name) for name in names], self.online, bar=None)
        except Exception as error:
            advice = "the cache lacks some of its weights, so check the connection"
            raise _refusal(self.name, self.revision, error, advice) from error

    @property
    def _ref(self) -> Path:
        return self.path.parent.parent / "refs" / self.revision

    def _ref_has_weights(self) -> bool:
        if not self._ref.is_file():
            return False
        files = (self.path.parent / self._ref.read_text()).rglob("*")
        return any(file.suffix in (".safetensors", ".gguf") for file in files)

    def move_ref(self) -> None:
        """Makes this the snapshot that offline starts use."""
        commit = self.path.name
        if not self.online or self.revision == commit or (self._ref.is_file() and self._ref.read_text() == commit):
            return
        temporary = self._ref.with_name(f".{secrets.token_hex(8)}")
        try:
            temporary.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(commit)
            temporary.replace(self._ref)
        except OSError as error:  # A cache may be read-only.
            logger.warning("Offline starts will not find commit %s of %s: %s", commit, self.name, error)
