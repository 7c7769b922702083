"""Fetches one commit of a model from the Hugging Face Hub, and falls back on the cache when the Hub fails."""

import glob
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from tqdm.auto import tqdm

logger = logging.getLogger(__name__)

# How long the Hub may take to say which files it has. With nothing to fall back on, it is worth waiting longer.
SECONDS_IF_CACHED = 10.0
SECONDS_IF_NOT_CACHED = 30.0


class _SilentProgressBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


@dataclass(frozen=True)
class Hub:
    """How the Hub is reached. Its client has defaults for whatever is unset."""

    cache_dir: str | None = None
    token: str | bool | None = field(default=None, repr=False)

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
            cache_dir=self.cache_dir and os.path.abspath(os.path.expanduser(self.cache_dir)),
            token=self.token,
        )
        return Path(folder)

    def look_up(self, name: str, revision: str) -> str:
        """The revision's commit. It also fetches two small files, so that the client caches the list of all files."""
        commit = revision
        if not re.fullmatch("[0-9a-f]{40}", revision):
            commit = str(HfApi(token=self.token).model_info(name, revision=revision, timeout=SECONDS_IF_NOT_CACHED).sha)
        return self.download(name, commit, ("config.json", "tokenizer_config.json")).name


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


def _with_timeout(seconds: float, work: Callable[[], str]) -> str:
    """Runs the work on a thread, which is abandoned if it is late.

    The Hub's client lists files with no timeout, and sleeps through rate limits.
    """
    outcome: Future[str] = Future()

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
        advice = "check the spelling and the connection"
        try:
            cached = hub.download(name, revision, needed, online=False)
        except errors.HFValidationError as error:
            raise _refusal(name, revision, error, advice) from error
        except errors.LocalEntryNotFoundError:
            advice += ", since the cache has no whole copy"
        try:
            seconds = SECONDS_IF_CACHED if cached else SECONDS_IF_NOT_CACHED
            commit = _with_timeout(seconds, lambda: hub.look_up(name, revision))
            snapshot = cls(hub, name, revision, hub.download(name, commit, [*needed, *optional]), online=True)
        except Exception as error:  # The network errors are those of whichever HTTP library the Hub client uses.
            if not cached or isinstance(error, errors.RevisionNotFoundError):
                raise _refusal(name, revision, error, advice) from error
            if not isinstance(error, errors.OfflineModeIsEnabled):
                logger.warning("Using the cached %s, since the Hugging Face Hub failed (%s)", name, _first_line(error))
            return cls(hub, name, revision, cached, online=False)
        # The ref usually waits for the weights. If its present commit has none, moving it now loses nothing, and lets
        # the tokenizer be opened offline.
        if not snapshot._ref_has_weights():
            snapshot.move_ref()
        return snapshot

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
        return self._ref.is_file() and any((self.path.parent / self._ref.read_text()).rglob("*.safetensors"))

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
