"""Models and data as a user would write them, so that no speed-up can come from their being built in."""

import itertools

import torch
from torch import nn


def mlp(widths: tuple[int, ...] = (784, 1024, 1024, 10)) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 32), *head)


def resnet18() -> nn.Module:
    import torchvision

    return torchvision.models.resnet18(num_classes=10)


def noise(split: str, shape: tuple[int, ...] = (3, 32, 32)) -> torch.utils.data.Dataset | None:
    return (
        torch.utils.data.TensorDataset(torch.randn(2048, *shape), torch.randint(10, (2048,)))
        if split == "train"
        else None
    )
