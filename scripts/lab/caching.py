"""Clients of one folder, each with the kernel's own caches of names and attributes, as under NFS. Needs bindfs."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path


def available() -> bool:
    return os.geteuid() == 0 and bool(shutil.which("bindfs")) and os.access("/dev/fuse", os.W_OK)


@contextmanager
def clients(server: Path, count: int, seconds: float) -> Iterator[list[Path]]:
    """A client's locks hold on that client only, as with NFS's `nolock`."""
    options = ",".join(f"{cache}_timeout={seconds}" for cache in ("negative", "entry", "attr"))
    mounts = [server.with_name(f"client-{number}") for number in range(count)]
    server.mkdir()
    with ExitStack() as cleanup:
        for mount in mounts:
            mount.mkdir()
            subprocess.run(["bindfs", "--no-allow-other", "-o", options, server, mount], check=True, cwd="/")
            cleanup.callback(subprocess.run, ["umount", "--lazy", mount])
        yield mounts
