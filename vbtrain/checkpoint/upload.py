"""Send a checkpoint to a bucket. Each worker uploads its own part, so they need share no disk."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vbtrain.buckets.errors import Conflict
from vbtrain.buckets.index import MANIFEST, PART, PARTS_URL
from vbtrain.buckets.mirror import Mirror, mirror_of
from vbtrain.buckets.patience import Patience
from vbtrain.buckets.url import Url
from vbtrain.errors import InputError, TrainingError


def prepare(folder: Path, url: Url, scratch: Path) -> None:
    """Check that a checkpoint may be written at `url`, and make the scratch folder of its local copy."""
    if not mirror_of(folder):
        url.parent.require_writable()
        names = url.list().keys()
        parts = set(filter(PART.fullmatch, names))
        if names - parts - ({MANIFEST} if parts else set()):
            raise InputError(f"{url} holds something that is not a checkpoint. Save under another name.")
    scratch.mkdir(parents=True)
    (scratch / PARTS_URL).write_text(str(url))


def commit(
    folder: Path, url: Url, mirror: Mirror | None, commit_locally: Callable[[], None], patience: Patience
) -> None:
    """Commit a checkpoint whose parts are all in the bucket: in its run's index, or else by its manifest."""
    if mirror:
        with mirror.changing:
            commit_locally()
        patience.run(mirror.commit)
        return
    commit_locally()
    manifest = (folder / MANIFEST).read_bytes()
    place = url / MANIFEST
    earlier, version = patience.run(place.get) or (b"", None)
    try:
        patience.run(lambda: place.swap(manifest, version) if version else place.create(manifest))
    except Conflict:
        raise TrainingError(f"Another program has saved a checkpoint at {url} at the same time.") from None
    replaced: list[str] = []
    with suppress(ValueError, KeyError, TypeError):
        replaced = list(filter(PART.fullmatch, json.loads(earlier)["files"]))
    patience.run(lambda: url.delete(replaced))
