"""Cope with network file systems, which cache directory look-ups for a while, including failed ones."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

CACHE_SECONDS = 90.0  # NFS keeps a failed look-up for up to 60
_LOCAL_FILE_SYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "rootfs")


def visibility_delay(path: Path) -> float:
    """Return how many seconds it may take until a file that another node has written at `path` is visible here."""
    real = Path(os.path.realpath(path))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return 5.0 if nearest is None or nearest.fstype in _LOCAL_FILE_SYSTEMS else CACHE_SECONDS


def wait_until_visible(path: Path, seconds: float, is_right: Callable[[Path], object] = Path.exists) -> bool:
    """Poll until `is_right(path)` is true, by default until the path exists. Return False after `seconds`."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError, ValueError):
            if is_right(path):
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in reversed(path.parents[:3]):  # NFS revalidates its cache of a folder when that is opened
            with suppress(OSError):
                os.listdir(folder)


def make_shared_folder(path: Path) -> None:
    """Create a folder that another node may be creating at the same moment."""

    def try_create(folder: Path) -> bool:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
        return folder.is_dir()

    if not (try_create(path) or wait_until_visible(path, visibility_delay(path), try_create)):
        raise NotADirectoryError(20, "Not a directory", str(path))
