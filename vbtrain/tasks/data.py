"""Build the built-in data sets."""

import os
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from vbtrain.buckets.cache import fetch_once
from vbtrain.buckets.url import is_url
from vbtrain.errors import InputError, suggest
from vbtrain.files import cache_folder
from vbtrain.schedule.order import permute
from vbtrain.tasks.catalog import CATALOG, DATA_NAMES, ImageSetSpec
from vbtrain.tasks.imagefiles import read_split
from vbtrain.tasks.pictures import EXTENSIONS, read_image
from vbtrain.tasks.text import text
from vbtrain.usercode import call_builtin

_IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Images(Dataset[tuple[Tensor, Tensor]]):
    """This data set keeps images in memory as bytes, and normalises and augments them a batch at a time."""

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[Any], spec: ImageSetSpec, augment: bool) -> None:
        self._pixels = pixels
        self.targets = labels.astype(np.int64)
        self._spec = spec
        self._augment = augment
        self.classes = spec.classes
        mean, std = (np.array(values, np.float32)[:, None, None] for values in (spec.mean, spec.std))
        self._scale = 1 / (spec.white * std)
        self._shift = -mean / std

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        seed = np.array([int(torch.randint(1 << 62, ())) if self._augment else 0], np.uint64)
        images, labels = self.get_batch(np.array([index]), seed)
        return images[0], labels[0]

    def get_batch(self, indices: NDArray[np.int64], seeds: NDArray[np.uint64]) -> list[Tensor]:
        pixels = self._pixels[indices]
        images = (self._shift_and_flip(pixels, seeds) if self._augment else pixels).astype(np.float32, order="C")
        images *= self._scale
        images += self._shift
        return [torch.from_numpy(images), torch.from_numpy(self.targets[indices])]

    def _shift_and_flip(self, pixels: NDArray[np.uint8], seeds: NDArray[np.uint64]) -> NDArray[np.uint8]:
        """Crop each padded image at random, and maybe mirror it. The bits of its seed make these choices."""
        margin = max(1, pixels.shape[2] // 8)
        padded = np.pad(pixels, ((0, 0), (0, 0), (margin, margin), (margin, margin)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, pixels.shape[2:], axis=(2, 3))
        top, left, flip, _ = seeds.astype("<u8").view("<u2").reshape(-1, 4).T
        crops = windows[np.arange(len(pixels)), :, top % (2 * margin + 1), left % (2 * margin + 1)]
        return np.where((flip % 2 * self._spec.flips)[:, None, None, None], crops[..., ::-1], crops)


def digits(split: str, augment: bool = False) -> Images:
    """Return a split of the digits of Alpaydin and Kaynak 1998 (see digits.txt). The 80/20 split is fixed."""
    spec = CATALOG["digits"]
    with resources.as_file(resources.files("vbtrain.tasks") / "digits.csv.gz") as path:
        rows = np.loadtxt(path, np.uint8, delimiter=",")
    rows = rows[permute(np.arange(len(rows)), len(rows), seed=0, epoch=0)]
    rows = rows[: spec.train_size] if split == "train" else rows[spec.train_size :]
    return Images(rows[:, :-1].reshape(-1, *spec.shape), rows[:, -1], spec, augment and split == "train")


def _downloadable(
    name: str, split: str, root: str | None = None, augment: bool = False, download: bool = True
) -> Images:
    """Return a split of MNIST, Fashion-MNIST or CIFAR."""
    folder = Path(fetch_once(root)) if root else _default_root(name)
    download = download and not is_url(root)
    return Images(*read_split(name, folder, split == "train", download), CATALOG[name], augment and split == "train")


def _default_root(name: str) -> Path:
    """Return the folder of Debian's package of the data set if it is installed, or else one in the cache."""
    packaged = Path("/usr/share/datasets") / name
    return packaged if packaged.is_dir() else cache_folder() / name


def image_folder(split: str, root: str, size: PositiveInt = 224, augment: bool = False) -> Dataset[Any] | None:
    """Return a split of a folder of images, or None if it has no such split.

    The layout is root/train/<class>/ and root/val/<class>/, or root/<class>/ with no validation.
    """
    from torchvision import datasets, transforms

    class VisibleImages(datasets.ImageFolder):
        """This ImageFolder does not take hidden folders for classes."""

        def find_classes(self, directory: Path) -> tuple[list[str], dict[str, int]]:
            classes = [name for name in super().find_classes(directory)[0] if not _is_hidden(name)]
            if not classes:
                raise FileNotFoundError(f"{directory} has none.")
            return classes, {name: number for number, name in enumerate(classes)}

    root = fetch_once(root)
    train = Path(root, "train") if Path(root, "train").is_dir() else Path(root)
    names = ("val", "valid", "validation", "test") if split == "val" else [split]
    held_out = [Path(root, name) for name in names if train != Path(root)]
    folder = train if split == "train" else next(filter(Path.is_dir, held_out), None)
    if folder is None:
        return None
    if augment and split == "train":
        crop = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    else:
        crop = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
    transform = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(*_IMAGENET_MEAN_STD)])
    try:
        images = VisibleImages(folder, transform, loader=read_image, is_valid_file=partial(_is_image, folder))
        class_indices = images.find_classes(train)[1]
    except OSError as error:
        raise InputError(f"{folder} needs a folder of images for each class: {error}") from None
    if unknown := set(images.classes) - set(class_indices):
        raise InputError(f"{folder / min(unknown)} is a class that {train} lacks.")
    images.target_transform = [class_indices[name] for name in images.classes].__getitem__  # some classes may be absent
    return images


def _is_hidden(name: str) -> bool:
    """Return whether this is a name that macOS, Jupyter or an archive tool may leave among the images."""
    return name.startswith(".") or name == "__MACOSX"


def _is_image(folder: Path, path: str) -> bool:
    names = path.removeprefix(os.path.expanduser(folder)).split(os.sep)
    return path.lower().endswith(EXTENSIONS) and not any(map(_is_hidden, names))


def check_name(name: str) -> None:
    if name not in DATA_NAMES:
        raise InputError(f"unknown data set '{name}'. {suggest(name, DATA_NAMES)} Your own is file.py:function.")


def build_data(name: str, split: str, arguments: dict[str, Any]) -> Any:
    """Return a split of a built-in data set, or None if it has no such split."""
    check_name(name)
    if split not in ("train", "val") and name != "image-folder":
        return None
    named: dict[str, Any] = {"digits": digits, "image-folder": image_folder, "text": text}
    return call_builtin(named.get(name) or partial(_downloadable, name), split, **arguments)


def stand_in(name: str) -> Images:
    """Return blank images of a built-in data set's size, for planning a run before the download."""
    spec = CATALOG[name]
    blank = np.broadcast_to(np.uint8(0), (spec.train_size, *spec.shape))
    return Images(blank, np.zeros(spec.train_size), spec, augment=False)


def count_classes(dataset: Any) -> int | None:
    """Return the number of classes, or None if the data set does not tell and is too large to scan."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if (classes := getattr(dataset, "classes", None)) is not None:
        return classes if isinstance(classes, int) else len(classes)
    targets = dataset.tensors[-1] if isinstance(dataset, TensorDataset) else getattr(dataset, "targets", None)
    if targets is None and len(dataset) <= 10_000:
        return max(_classes_in(torch.as_tensor(dataset[index][1])[None]) for index in range(len(dataset)))
    return None if targets is None else _classes_in(torch.as_tensor(targets))


def _classes_in(targets: Tensor) -> int:
    """Return the number of classes that these targets imply. They are class indices, or rows of probabilities."""
    soft = targets.is_floating_point() and targets.dim() == 2 and targets.shape[1] > 1
    return targets.shape[1] if soft else int(targets.max()) + 1
