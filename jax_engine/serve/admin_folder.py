"""The one folder in which an admin call may make the server read files."""

import os
from pathlib import Path

from jax_engine.core import checks
from jax_engine.core.checks import InvalidRequestError
from jax_engine.serve.errors import ForbiddenError
from jax_engine.weights.folder import WEIGHTS_FILE, WEIGHTS_INDEX

_LONGEST_PATH = 4096


class AdminFolder:
    """Turns a caller's path, absolute or relative to the folder, into real paths that are inside it."""

    def __init__(self, root: str | None) -> None:
        self._root = root

    def adapter(self, field: str, path: str) -> Path:
        """A PEFT folder, none of whose files leads outside."""
        folder = self._find(field, path)
        if not folder.is_dir():
            raise InvalidRequestError(field, f"{field} {checks.shown(path)} must be a folder that PEFT saved")
        for entry in folder.glob("adapter_*"):
            self._find(field, os.path.join(path, entry.name))
        return folder

    def weights(self, field: str, path: str) -> list[Path]:
        """One safetensors file, or those of a Hugging Face folder."""
        if not (found := self._find(field, path)).is_dir():
            return [found]
        if os.path.lexists(found / WEIGHTS_FILE) or not os.path.lexists(found / WEIGHTS_INDEX):
            return [self._file(field, path, WEIGHTS_FILE)]
        shards = checks.json_object(self._file(field, path, WEIGHTS_INDEX)).get("weight_map")
        if not isinstance(shards, dict):
            raise InvalidRequestError(field, f"the {WEIGHTS_INDEX} of {checks.shown(path)} has no weight_map")
        return [self._file(field, path, name) for name in sorted(set(map(str, shards.values())))]

    def _file(self, field: str, folder: str, name: str) -> Path:
        path = os.path.join(folder, name)
        if (file := self._find(field, path)).is_dir():
            raise InvalidRequestError(field, f"{checks.shown(path)} must be a file")
        return file

    def _find(self, field: str, path: str) -> Path:
        """A folder or a regular file. What is outside gets the same error as what is missing."""
        if self._root is None:
            raise ForbiddenError("this server reads no files for a caller; start it with --admin-dir FOLDER")
        checks.text(field, path, _LONGEST_PATH)
        try:
            root = Path(os.path.realpath(self._root, strict=True))
            found = Path(os.path.realpath(root / path, strict=True))
            if found.is_relative_to(root) and (found.is_dir() or found.is_file()):
                return found
        except (OSError, ValueError):  # The second is for a character that no path can hold.
            pass
        message = f"{field} needs {path[-200:]!r}, which is no file or folder inside the server's --admin-dir"
        raise InvalidRequestError(field, message)
