"""Find, download and read the files of MNIST, Fashion-MNIST and CIFAR."""

import fcntl
import gzip
import pickletools
import socket
import struct
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vbtrain.errors import InputError

Arrays = tuple[NDArray[np.uint8], NDArray[Any]]

_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_LONGEST_DOWNLOAD = 3600


class NotDownloaded(InputError):
    """The data set's files are missing, and downloading is turned off."""


def read_split(name: str, root: Path, train: bool, download: bool) -> Arrays:
    """Return the pixels and labels of a split, after downloading the files if that is needed and allowed."""
    # A lock file shows that a download has been started here, so the files may be incomplete.
    if not _find(name, root, train) or (root / ".lock").exists():
        with _downloading(name, root, download or bool(_find(name, root, train))):
            if not _find(name, root, train):
                _download(name, root)
    files = _find(name, root, train)
    try:
        if name.startswith("cifar"):
            images, labels = zip(*map(_read_cifar, files), strict=True)
            return np.concatenate(images), np.concatenate(labels)
        pixels = _read_idx(files[0])
        classes = _read_idx(files[1])
        return pixels.reshape(len(classes), 1, *pixels.shape[1:]), classes
    except (OSError, ValueError, EOFError, IndexError, struct.error, zlib.error) as error:
        raise InputError(
            f"the {name} files in {root} are damaged ({error}). Delete them and fetch them again."
        ) from None


def _find(name: str, root: Path, train: bool) -> list[Path]:
    """Return the files of a split from the first of the usual places that has them all, or [] if none does."""
    if name == "cifar10":
        folder = "cifar-10-batches-py"
        names = [f"data_batch_{n}" for n in range(1, 6)] if train else ["test_batch"]
    elif name == "cifar100":
        folder = "cifar-100-python"
        names = ["train" if train else "test"]
    else:
        prefix = "train" if train else "t10k"
        folder = f"{_TORCHVISION[name]}/raw"
        names = [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]
    for place in (root, root / folder, root / name):
        found = [_plain_or_gzipped(place, file_name) for file_name in names]
        if all(found):
            return [path for path in found if path]
    return []


def _plain_or_gzipped(folder: Path, name: str) -> Path | None:
    return next((path for path in (folder / name, folder / f"{name}.gz") if path.is_file()), None)


@contextmanager
def _downloading(name: str, root: Path, allowed: bool) -> Iterator[None]:
    """Hold the download lock within the block, so that one worker of a host downloads while the others wait."""
    if not allowed:
        raise NotDownloaded(f"{name} is not in {root}.")
    deadline = time.monotonic() + _LONGEST_DOWNLOAD
    try:
        root.mkdir(parents=True, exist_ok=True)
        with (root / ".lock").open("a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise TimeoutError("another download has not ended") from None
                    time.sleep(0.2)
            yield
            (root / ".lock").unlink(missing_ok=True)
    except (OSError, RuntimeError, tarfile.TarError) as error:
        debian = " Debian's package dataset-fashion-mnist has them." if name == "fashion-mnist" else ""
        raise InputError(
            f"{name} is not in {root} and could not be downloaded ({str(error).strip().splitlines()[-1]}). If this "
            f"machine is offline, copy the files there, or set data.args.root to their folder.{debian}"
        ) from None


def _download(name: str, root: Path) -> None:
    from torchvision import datasets

    dataset_class = getattr(datasets, _TORCHVISION[name])
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(30)
    try:
        if name.startswith("cifar"):  # its constructor would unpickle the files
            datasets.utils.download_and_extract_archive(
                dataset_class.url, root, filename=dataset_class.filename, md5=dataset_class.tgz_md5
            )
        else:
            dataset_class(root, download=True)
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _read_idx(path: Path) -> NDArray[np.uint8]:
    data = path.read_bytes()
    data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    if data[:3] != b"\0\0\x08":
        raise ValueError(f"{path.name} is not an IDX file of bytes")
    shape = struct.unpack_from(f">{data[3]}I", data, 4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape)).reshape(shape).copy()


def _read_cifar(path: Path) -> Arrays:
    """Read a CIFAR file without unpickling it. Its opcodes are scanned for the pixels and labels, so no code runs."""
    pixels = b""  # the longest string in the file
    in_labels = False
    labels: list[int | None] = []
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if isinstance(argument, str | bytes | bytearray):
            content = argument.encode("latin-1", "replace") if isinstance(argument, str) else bytes(argument)
            in_labels = content in (b"labels", b"fine_labels") or (in_labels and not labels)
            pixels = max(pixels, content, key=len)
        elif in_labels and opcode.name == "BININT1":
            labels.append(argument)
    return np.frombuffer(pixels, np.uint8).reshape(len(labels), 3, 32, 32), np.array(labels)
