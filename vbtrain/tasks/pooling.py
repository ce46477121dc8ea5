"""Provide adaptive average pooling for exact mode on a GPU, where torch's own has no deterministic gradient."""

import torch
from torch import Tensor, nn


class DeterministicAdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    """This layer pools with slices and means when deterministic algorithms are required off the CPU."""

    def forward(self, images: Tensor) -> Tensor:
        if images.is_cpu or not torch.are_deterministic_algorithms_enabled():
            return super().forward(images)
        size = self.output_size
        height, width = size if isinstance(size, tuple | list) else (size, size)
        return pool_along(pool_along(images, -2, height), -1, width)


def pool_along(values: Tensor, dim: int, size: int | None) -> Tensor:
    """Average `values` along one dimension down to `size`, over the same windows as torch's adaptive pooling."""
    length = values.shape[dim]
    if size is None or size == length:
        return values
    windows = [(index * length // size, -(-(index + 1) * length // size)) for index in range(size)]
    return torch.stack([values.narrow(dim, start, stop - start).mean(dim) for start, stop in windows], dim)


def replace_adaptive_pooling(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.AdaptiveAvgPool2d and module.output_size not in (1, (1, 1)):  # size 1 is a plain mean
            model.set_submodule(name, DeterministicAdaptiveAvgPool2d(module.output_size))
