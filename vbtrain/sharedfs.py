"""Living with a network file system, which for a while remembers names as they were, missing ones included."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

CACHE_SECONDS = 90.0  # NFS keeps a failed look-up for up to 60
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "rootfs")


def seconds_to_show(path: Path) -> float:
    """How long what another node has written may take to show here."""
    real = Path(os.path.realpath(path))
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return 5.0 if nearest is None or nearest.fstype in _LOCAL else CACHE_SECONDS


def await_sight(path: Path, seconds: float, is_right: Callable[[Path], object] = Path.exists) -> bool:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(OSError, ValueError):
            if is_right(path):
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in reversed(path.parents[:3]):  # NFS checks its cache of a folder when that is opened
            with suppress(OSError):
                os.listdir(folder)


def make_shared_folder(path: Path) -> None:
    """Another node may be making it at the same moment."""

    def made(folder: Path) -> bool:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
        return folder.is_dir()

    if not (made(path) or await_sight(path, seconds_to_show(path), made)):
        raise NotADirectoryError(20, "Not a directory", str(path))
