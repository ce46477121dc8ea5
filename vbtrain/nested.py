"""Work on batches, which are tensors nested in lists, tuples and mappings, such as a tokenizer's output."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from copy import copy
from typing import Any

from torch import Tensor, strided


def map_tensors(nest: Any, function: Callable[[Tensor], Any]) -> Any:
    """Return a copy of a nested structure with `function` applied to each tensor."""
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, Mapping):
        mapped = copy(nest) if isinstance(nest, MutableMapping) else {}
        mapped.update({key: map_tensors(value, function) for key, value in nest.items()})
        return mapped
    if isinstance(nest, list | tuple):
        items = [map_tensors(item, function) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return nest


def tensors_in(nest: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(nest, tensors.append)
    return tensors


def signature(nest: Any) -> Hashable:
    """Return a key that is equal for batches that differ only in their tensors' values.

    A batch with a sparse tensor or an object of an unknown type gets a key that equals no other.
    """
    if isinstance(nest, Tensor):
        return nest.shape, nest.dtype, nest.stride() if nest.layout == strided else object()
    if isinstance(nest, Mapping):
        return tuple((key, signature(value)) for key, value in nest.items())
    if isinstance(nest, list | tuple):
        return tuple(map(signature, nest))
    return nest if isinstance(nest, str | int | float | None) else object()
