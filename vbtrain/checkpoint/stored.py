"""Read the config that a checkpoint or a run's history holds, also after the project has been moved."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import url_of
from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.migrate import is_record_of_first_version, with_variables_escaped
from vbtrain.files import exists
from vbtrain.redaction import Key, hide_secrets, is_under_secret_key
from vbtrain.variables import map_texts


@dataclass(frozen=True)
class StoredRun:
    """Gives access to what a run has recorded about its launch."""

    record: Mapping[str, Any]  # a manifest's `run`, or the content of history.json
    folder: Path  # where the run folder is now

    @classmethod
    def of(cls, checkpoint: Manifest) -> "StoredRun":
        return cls(checkpoint.run, checkpoint.folder.resolve().parent.parent)

    @property
    def is_of_first_version(self) -> bool:
        """Return whether version 0.1.0 wrote the record."""
        return is_record_of_first_version(self.record)

    def as_written(self, value: Any) -> Any:
        """Return a part of the record in today's notation."""
        return with_variables_escaped(value) if self.is_of_first_version else value

    def relocated(self, value: Any) -> Any:
        """Return a copy in which each missing path points to its new place, if it moved with the run folder."""
        return map_texts(value, lambda text, _: self._relocate(text))

    def config(self) -> dict[str, Any]:
        """Return the config with the paths of today. It is empty if a script trained the run without one."""
        return self.relocated(self.as_written(self.record.get("config") or {}))

    def settings(self) -> dict[str, Any]:
        """Return the config as this version would have saved it, to compare it with another or to save it again."""
        return hide_secrets(self.config())

    def code(self) -> dict[str, str]:
        """Return the SHA-256 that each of the user's code files had, by the path that the file has today."""
        return dict(self.relocated(self.record.get("code", [])))

    def _relocate(self, text: str) -> str:
        old_folder = self.record.get("folder")
        if not (old_folder and os.path.isabs(text)):
            return text
        file, colon, function = text.rpartition(":")
        path, suffix = (file, colon + function) if file.endswith(".py") else (text, "")
        if exists(path):
            return text
        moved = os.path.normpath(anchor_of(self.folder) / os.path.relpath(path, old_folder))
        return moved + suffix if exists(moved) else text


def anchor_of(run: Path) -> Path:
    """Return the folder that a run's project moves with. For a run in a bucket, that is the working folder."""
    return Path.cwd() if url_of(run) else run.resolve()


def portable(settings: Any, config_folder: Path | None) -> Any:
    """Return settings without what may differ among launches of one experiment: secrets, and the project's place.

    Paths in the config's folder become relative. If that folder is not known, paths become bare file names.
    """

    def simplify(text: str, key: Key) -> str:
        if is_under_secret_key(key):
            return "a secret"
        if not os.path.isabs(text):
            return text
        if config_folder is None:
            return os.path.basename(text)
        folder = os.path.normpath(config_folder)
        return os.path.relpath(text, folder) if Path(text).is_relative_to(folder) else text

    return map_texts(settings, simplify)
