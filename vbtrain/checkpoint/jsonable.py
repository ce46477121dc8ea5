"""Python values that JSON lacks, such as those in a scheduler's state, in a form that needs no pickle."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from vbtrain.errors import InputError


def encode(value: Any, set_aside: Callable[[torch.Tensor], str] | None = None) -> Any:
    """Tensors are written out in the JSON, unless `set_aside` takes each and returns the name that it is kept under."""
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item, set_aside) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), set_aside)}
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [encode(list(item), set_aside) for item in value.items()]}
    if isinstance(value, torch.Tensor) and set_aside:
        return {"saved": set_aside(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": [encode(value.tolist()), str(value.dtype).removeprefix("torch.")]}
    raise InputError(
        f"A {type(value).__name__} cannot be saved without pickle. Keep state in tensors and plain values."
    )


def split(value: Any, prefix: str) -> tuple[Any, dict[str, torch.Tensor]]:
    """The JSON of a value, and its tensors under names that begin with `prefix`."""
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(tensor: torch.Tensor) -> str:
        tensors[name := f"{prefix}/{len(tensors)}"] = tensor
        return name

    return encode(value, set_aside), tensors


def decode(value: Any, tensors: Mapping[str, Any] | None = None) -> Any:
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
    if kind == "counter":
        return Counter(dict(content))
    return {"float": float, "tuple": tuple, "dict": dict}[kind](content)
