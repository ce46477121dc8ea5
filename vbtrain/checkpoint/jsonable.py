"""Convert Python values that JSON lacks, such as those in a scheduler's state, to JSON and back without pickle."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from vbtrain.checkpoint.slices import TensorSlice
from vbtrain.errors import InputError


def encode(value: Any, store_tensor: Callable[[Any], str] | None = None) -> Any:
    """Return a value as JSON, in which each type that JSON lacks is a dictionary with one key that names the type.

    Tensors are written inline, unless `store_tensor` is given. It takes each tensor and returns the name to write.
    """
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, store_tensor) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), store_tensor)}
    if isinstance(value, deque):
        return {"deque": [encode(list(value), store_tensor), value.maxlen]}
    if isinstance(value, set):
        return {"set": encode(list(value), store_tensor)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": encode(torch.from_numpy(value.copy()), store_tensor)}
    if isinstance(value, torch.dtype | torch.device):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [encode(list(item), store_tensor) for item in value.items()]}
    if isinstance(value, torch.Tensor | TensorSlice) and store_tensor:
        if type(value).__name__ == "DTensor":  # its module is slow to import
            raise InputError("A sharded tensor cannot be saved here. Keep its `full_tensor()`.")
        return {"saved": store_tensor(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": [encode(value.tolist()), str(value.dtype).removeprefix("torch.")]}
    raise InputError(
        f"A {type(value).__name__} cannot be saved without pickle. Keep state in tensors and plain values."
    )


def split(value: Any, prefix: str, known: Mapping[int, str] | None = None) -> tuple[Any, dict[str, torch.Tensor]]:
    """Return the JSON of a value, and its tensors under names that begin with `prefix`.

    `known` maps the ids of tensors that are stored elsewhere to their names. The JSON refers to those, but they are not
    returned.
    """
    tensors: dict[str, torch.Tensor] = {}
    names = dict(known or {})

    def store_tensor(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            name = f"{prefix}/{len(tensors)}"
            names[id(tensor)] = name
            tensors[name] = tensor
        return names[id(tensor)]

    return encode(value, store_tensor), tensors


def decode(value: Any, tensors: Any = None) -> Any:
    """Invert `encode`. `tensors` maps names to the tensors that were stored outside the JSON."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = decode(content, tensors)
    if kind == "saved" and tensors is not None:
        return tensors[content]
    if kind == "tensor":
        return torch.tensor(content[0], dtype=getattr(torch, content[1]))
    return _DECODERS[kind](content)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "set": set,
    "dict": dict,
    "counter": lambda items: Counter(dict(items)),
    "deque": lambda content: deque(*content),
    "array": lambda tensor: tensor.numpy(),
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
}
