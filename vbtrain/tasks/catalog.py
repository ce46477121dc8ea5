"""Describe the built-in image data sets without loading them. Nothing here imports torch."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ImageSetSpec:
    """This gives the size, shape and pixel statistics of a built-in image data set."""

    train_size: int
    shape: tuple[int, int, int]
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    flips: bool = True  # whether a mirror image keeps its class
    white: int = 255  # the largest pixel value


CATALOG = {
    "digits": ImageSetSpec(1437, (1, 8, 8), 10, (0.305,), (0.376,), flips=False, white=16),
    "mnist": ImageSetSpec(60_000, (1, 28, 28), 10, (0.1307,), (0.3081,), flips=False),
    "fashion-mnist": ImageSetSpec(60_000, (1, 28, 28), 10, (0.2860,), (0.3530,)),
    "cifar10": ImageSetSpec(50_000, (3, 32, 32), 10, (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)),
    "cifar100": ImageSetSpec(50_000, (3, 32, 32), 100, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")  # of a data set on the Hugging Face hub
LANGUAGE_DATA = ("documents", "chat")
DATA_NAMES = (*CATALOG, "image-folder", "text", *LANGUAGE_DATA)
