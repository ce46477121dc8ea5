"""Set and restore the training mode of a model's modules."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


def set_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Set each module's training mode. Modules may override `train()`, so it is called, on outer modules first."""
    for module, training in modes.items():
        if module.training != training:
            module.train(training)
    for module, training in modes.items():  # some modules' `train()` ignores its argument
        module.training = training


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for the block, and then restore the mode of each of its modules."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        set_modes(modes)
