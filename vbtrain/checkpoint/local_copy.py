"""Give every host a local copy of the checkpoint in a bucket that the first worker has chosen."""

from vbtrain.buckets.index import PARTS_URL
from vbtrain.buckets.local import local_copy, url_of
from vbtrain.checkpoint.manifest import NAME, Manifest, read_manifest
from vbtrain.checkpoint.remote import parts_url
from vbtrain.files import write_text


def describe_copy(manifest: Manifest) -> list[str] | None:
    """Return what `recreate_copy` needs, or None if the checkpoint is not in a bucket."""
    parts = parts_url(manifest.folder)
    return [str(url_of(manifest.folder)), str(parts), (manifest.folder / NAME).read_text()] if parts else None


def recreate_copy(description: list[str]) -> Manifest:
    """Make a local copy of the checkpoint that `describe_copy` has described, unless this host has it."""
    url, *texts = description
    folder = local_copy(url)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in zip((PARTS_URL, NAME), texts, strict=True):
        if not ((folder / name).exists() and (folder / name).read_text() == text):
            write_text(folder / name, text, guard=lambda: None)  # a guard allows for several writers
    return read_manifest(folder)
