"""The local copy of a checkpoint in a bucket has only its manifest. Its parts are fetched when they are read."""

import os
from pathlib import Path

from filelock import FileLock

from vbtrain.buckets.errors import Conflict
from vbtrain.buckets.index import PARTS_URL
from vbtrain.buckets.local import url_of
from vbtrain.buckets.patience import Patience
from vbtrain.buckets.url import Url
from vbtrain.errors import InputError

_FETCH_PATIENCE_SECONDS = 120.0


def parts_url(folder: Path) -> Url | None:
    """Return where a checkpoint's parts are, if this folder is the local copy of one in a bucket."""
    marker = folder / PARTS_URL
    return Url.parse(marker.read_text()) if marker.exists() and url_of(folder) else None


def fetch_part(path: Path) -> bool:
    """Download a part if it is in a bucket and not here yet, once for all workers. Return whether this call did.

    The parts of the checkpoints beside it are deleted first, so that the disk holds no more than one.
    """
    url = None if path.exists() else parts_url(path.parent)
    if url is None:
        return False
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return False
        for other in path.parent.parent.glob("*/part-*.safetensors"):
            if other.parent != path.parent and parts_url(other.parent) and not other.parent.name.startswith("."):
                other.unlink(missing_ok=True)
        try:
            Patience(_FETCH_PATIENCE_SECONDS, waited_for=True).run(lambda: (url / path.name).download(path))
        except OSError as error:  # a full disk must not pass for a damaged checkpoint
            raise InputError(f"Cannot fetch {url}: {error.strerror}. Set XDG_CACHE_HOME to another folder.") from None
        except Conflict:
            raise FileNotFoundError(2, "It is not in the bucket", os.fspath(path)) from None
    return True
