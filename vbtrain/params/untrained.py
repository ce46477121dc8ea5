"""Saving and loading what a model's `state_dict` holds beside the trained parameters."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from vbtrain.checkpoint import jsonable
from vbtrain.names import unwrapped


def untrained_state(model: nn.Module, trained: Mapping[str, Tensor]) -> dict[str, Any]:
    """Buffers, frozen parameters and modules' extra state, under the model's own keys."""
    trained_ids = set(map(id, trained.values()))
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) not in trained_ids}


def save_untrained(model: nn.Module, trained: Mapping[str, Tensor], with_tensors: bool) -> dict[str, Any]:
    state = {unwrapped(key): value for key, value in untrained_state(model, trained).items()}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {
        **{f"model/{key}": value for key, value in tensors.items() if with_tensors},
        "extra_state": jsonable.encode({key: value for key, value in state.items() if key not in tensors}),
    }


def load_untrained(model: nn.Module, trained: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    extra = {unwrapped(key): value for key, value in jsonable.decode(state["extra_state"]).items()}
    values: Any = OrderedDict()
    for key in untrained_state(model, trained):
        if (name := unwrapped(key)) in extra or f"model/{name}" in state:
            values[key] = extra[name] if name in extra else state[f"model/{name}"]
    if not values:
        return
    # Without the modules' versions, some would take the keys for those of an old torch.
    values._metadata = getattr(model.state_dict(keep_vars=True), "_metadata", None)
    model.load_state_dict(values, strict=False)
