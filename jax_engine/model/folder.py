"""Finds a model's files, in a local folder or on the Hugging Face Hub."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from tqdm.auto import tqdm

from jax_engine.core import checks
from jax_engine.model.fields import Fields

_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
MODEL_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SMALL_FILES = (*MODEL_FILES, *TOKENIZER_FILES, _INDEX)

# The folder of a saved checkpoint holds this file, which names the last complete save. It is empty until there is one.
MARKER = "jax-engine.json"
FORMAT_VERSION = 1


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*arguments, **options)


def _download(name: str, revision: str | None, files: Sequence[str], bar: Any = None) -> Path:
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files), tqdm_class=bar))
    except errors.GatedRepoError as error:
        raise ValueError(f"{name!r} is gated: accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RevisionNotFoundError as error:
        raise ValueError(f"{name!r} has no revision {revision!r} on the Hugging Face Hub") from error
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise ValueError(
            f"{name!r} is neither a folder nor a model that you can see on the Hugging Face Hub"
        ) from error
    except Exception as error:  # The network errors are those of whichever HTTP library the Hub client uses.
        reason = str(error).strip().partition("\n")[0]
        advice = "check the spelling and the connection"
        raise ValueError(
            f"{name!r} is not a folder, and the Hugging Face Hub did not supply it; {advice} ({reason})"
        ) from error


def save_folder(path: Path, number: int) -> Path:
    return path / f"save-{number}"


def last_save(path: Path) -> tuple[int, list[str]]:
    """The number of a saved checkpoint's last complete save, or 0 if it has none, and the small files in that."""
    if not (path / MARKER).stat().st_size:
        return 0, []
    marker = Fields(ModelFolder(path).read_json(MARKER), str(path / MARKER))
    if (version := marker.size("format_version")) > FORMAT_VERSION:
        raise ValueError(
            f"{path} is a checkpoint of format version {version}, and this jax-engine knows versions up to "
            f"{FORMAT_VERSION}; upgrade jax-engine"
        )
    files = marker.values.get("files")
    if not isinstance(files, list) or not all(name in _SMALL_FILES for name in files):
        raise ValueError(f"files in {marker.place} must be a list of the save's config and tokenizer files")
    return marker.size("save"), files


@dataclass(frozen=True)
class ModelFolder:
    """Opening one fetches only the small files, so an unsupported model is refused before its weights download."""

    path: Path
    hub_name: str | None = None
    is_saved: bool = False  # by us. Then `path` is the folder of the last save.

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "ModelFolder":
        path = Path(name).expanduser()
        if path.is_file():
            raise ValueError(f"{name!r} is a file; give the folder that holds config.json and the safetensors weights")
        if name.startswith((".", "/", "~")) and not path.is_dir():
            raise ValueError(f"the folder {name!r} does not exist")
        if not path.is_dir():
            return cls(_download(name, revision, _SMALL_FILES, _NoBar), name)
        return cls._open_saved(path) if (path / MARKER).exists() else cls(path)

    @classmethod
    def _open_saved(cls, path: Path) -> "ModelFolder":
        number, files = last_save(path)
        if not number:
            raise ValueError(f"{path} is incomplete: the first save to it has not finished")
        folder = save_folder(path, number)
        if missing := [name for name in files if not (folder / name).exists()]:
            raise ValueError(f"{path} is incomplete: it has no {folder.name}/{missing[0]}, which {MARKER} lists")
        return cls(folder, is_saved=True)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    def read_json(self, name: str, required: bool = True) -> dict[str, Any]:
        if required and not (self.path / name).exists():
            raise ValueError(f"{self.hub_name or self.path} has no {name}")
        return checks.json_object(self.path / name)

    def read_files(self, names: Sequence[str]) -> dict[str, bytes]:
        """Those of them that exist."""
        return {name: (self.path / name).read_bytes() for name in names if (self.path / name).exists()}

    def weight_files(self) -> list[Path]:
        names = [_SINGLE_FILE]
        if (self.path.parent / MARKER).exists() and not any(self.path.glob("*.safetensors")):
            raise ValueError(f"{self.path} is only a part of a saved checkpoint; give {self.path.parent}")
        if (self.path / _INDEX).exists():
            shards = self.read_json(_INDEX).get("weight_map")
            if not isinstance(shards, dict) or not all(
                isinstance(n, str) and Path(n).name == n for n in shards.values()
            ):
                raise ValueError(f"weight_map in {self.path / _INDEX} must name files in that folder")
            names = sorted(set(shards.values()))
        if self.hub_name and not all((self.path / name).exists() for name in names):
            _download(self.hub_name, self.path.name, names)  # A snapshot's folder is named for its commit.
        for name in names:
            if not (self.path / name).is_file():
                raise ValueError(f"{self.hub_name or self.path} has no {name}; only safetensors weights can be loaded")
        return [self.path / name for name in names]
