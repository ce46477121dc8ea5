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


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50()


def gpt2(layers: int = 12) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=layers, vocab_size=50304, use_cache=False))


class Samples(torch.utils.data.Dataset):
    """One at a time, as from files: an image and its class, or with one dimension a text and its next tokens."""

    def __init__(self, shape: list[int]) -> None:
        self._values = torch.randint(50304, (64, shape[0] + 1)) if len(shape) == 1 else torch.randn(64, *shape)

    def __len__(self) -> int:
        return 1 << 20

    def __getitem__(self, index: int) -> tuple:
        values = self._values[index % 64]
        return (values[:-1], values[1:]) if values.dim() == 1 else (values, index % 10)


def samples(split: str, shape: list[int]) -> Samples | None:
    return Samples(shape) if split == "train" else None


def loss(model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    logits = getattr(output := model(batch[0]), "logits", output)
    return nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten(), reduction="sum"), batch[1].numel()
