"""Which of a model's modules are in training mode."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Modules may act on `train()`, so it is called, from the outside in."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():  # some do not take the mode that they are given
        module.training = training


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        set_modes(modes)
