"""Checks that a checkpoint was written by the model that is about to load it."""

from pathlib import Path

from torch import Tensor, nn

from vbtrain.checkpoint.read import Reader
from vbtrain.errors import InputError
from vbtrain.names import unwrapped
from vbtrain.params.base import Weights
from vbtrain.params.untrained import untrained_state


def check_same_model(folder: Path, reader: Reader, model: nn.Module, weights: Weights) -> list[str]:
    """Raise if the checkpoint lacks one of the model's tensors. Returns the names of its own that the model lacks."""
    untrained = {unwrapped(name): value for name, value in untrained_state(model, weights.trained).items()}
    may_differ = {*reader.state["resized"], *reader.state["base"], *weights.buffers.resized()}
    for name, value in (weights.trained | untrained).items():
        must_match = isinstance(value, Tensor) and value.numel() and name not in may_differ
        if must_match and reader.shape(f"model/{name}") != tuple(value.shape):
            raise InputError(
                f"{folder} is of another model: it has no '{name}' of shape {tuple(value.shape)}. "
                "Resume with the model that wrote it."
            )
    known = {*weights.trained, *map(unwrapped, model.state_dict()), *may_differ}
    saved = [label.removeprefix("model/") for label in reader if label.startswith("model/")]
    return [name for name in saved if name not in known]
