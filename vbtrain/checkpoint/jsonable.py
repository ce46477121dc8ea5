"""Python values that JSON lacks, such as those in a scheduler's state, in a form that needs no pickle."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch

from vbtrain.errors import InputError


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value))}
    if isinstance(value, dict):
        return {"counter" if isinstance(value, Counter) else "dict": [encode(list(item)) for item in value.items()]}
    if isinstance(value, torch.Tensor):
        return {"tensor": [encode(value.tolist()), str(value.dtype).removeprefix("torch.")]}
    raise InputError(
        f"A {type(value).__name__} cannot be saved without pickle. Keep state in tensors and plain values."
    )


def decode(value: Any) -> Any:
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    content = decode(content)
    if kind == "tensor":
        return torch.tensor(content[0], dtype=getattr(torch, content[1]))
    if kind == "counter":
        return Counter(dict(content))
    return {"float": float, "tuple": tuple, "dict": dict}[kind](content)
