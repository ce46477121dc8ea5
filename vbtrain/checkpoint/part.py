"""Get one worker's share of a checkpoint into its file, from the live tensors or from a copy of them."""

import hashlib
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from vbtrain.checkpoint.manifest import file_digest
from vbtrain.checkpoint.memory import place_of
from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.checkpoint.tensorfile import write_tensors
from vbtrain.files import flush_to_disk
from vbtrain.sharedfs import make_shared_folder


class Part:
    """One worker's share of a checkpoint, with the tensors separated from the JSON values."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.tensors: dict[str, Tensor] = {}  # the live ones, until they are written or copied
        self.places: dict[str, dict[str, Any]] = {}
        self.values: dict[str, Any] = {}
        for name, value in state.items():
            if isinstance(value, Tensor | TensorSlice):
                self.tensors[name] = value.data if isinstance(value, TensorSlice) else value
                self.places[name] = place_of(value)
            else:
                self.values[name] = value
        self.background_seconds = 0.0  # the processor time of `write_copy`
        self._digest: str | None = None
        self._error: OSError | None = None

    def write_live(self, path: Path) -> None:
        """Write the tensors themselves, which must not change meanwhile. `finish` raises any error."""
        try:
            if self.tensors:
                make_shared_folder(path.parent)
                write_tensors(path, self.tensors)
        except OSError as error:
            self._error = error

    def write_copy(self, path: Path, pieces: Sequence[memoryview], abandoned: threading.Event) -> None:
        """Write and hash the pieces of the file. `finish` raises any error."""
        began = time.thread_time()
        digest = hashlib.sha256()
        try:
            make_shared_folder(path.parent)
            with path.open("wb") as file:
                for piece in pieces:
                    if abandoned.is_set():
                        raise OSError("the save was given up")
                    file.write(piece)
                    digest.update(piece)
        except OSError as error:
            self._error = error.with_traceback(None)  # which would keep the copy alive
        self._digest = digest.hexdigest()
        self.background_seconds = time.thread_time() - began

    def finish(self, path: Path, flush: bool) -> dict[str, Any]:
        """Return the receipt of the written part: the file's name and checksum, and what the part holds."""
        if self._error:
            raise self._error
        if not self.places:
            return {"tensors": {}, "state": self.values}
        if flush:
            flush_to_disk(path)
        digest = self._digest or file_digest(path)
        return {"file": path.name, "sha256": digest, "tensors": self.places, "state": self.values}
