"""Save and load everything in a model's `state_dict` other than the trained parameters."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from vbtrain.checkpoint import jsonable
from vbtrain.names import unwrapped


def untrained_state(model: nn.Module, trained: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the buffers, the frozen parameters and the modules' extra state, under the model's own keys."""
    trained_ids = set(map(id, trained.values()))
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) not in trained_ids}


def save_untrained(model: nn.Module, trained: Mapping[str, Tensor], with_tensors: bool) -> dict[str, Any]:
    """Return the checkpoint entries for the modules' extra state and, if `with_tensors`, the untrained tensors."""
    state = {unwrapped(key): value for key, value in untrained_state(model, trained).items()}
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    return {
        **{f"model/{key}": value for key, value in tensors.items() if with_tensors},
        "extra_state": jsonable.encode({key: value for key, value in state.items() if key not in tensors}),
    }


def load_untrained(model: nn.Module, trained: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Load the entries that `save_untrained` wrote. Keys that the checkpoint lacks keep their values."""
    extra = {unwrapped(key): value for key, value in jsonable.decode(state["extra_state"]).items()}
    values: Any = OrderedDict()
    for key in untrained_state(model, trained):
        name = unwrapped(key)
        if name in extra or f"model/{name}" in state:
            values[key] = extra[name] if name in extra else state[f"model/{name}"]
    if not values:
        return
    # Without the version metadata, some modules would treat the keys as those of an old torch release.
    values._metadata = getattr(model.state_dict(keep_vars=True), "_metadata", None)
    model.load_state_dict(values, strict=False)
