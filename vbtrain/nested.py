"""Batches are tensors in any nest of lists, tuples and mappings, such as a tokenizer's own."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from copy import copy
from typing import Any

from torch import Tensor, strided


def map_tensors(nest: Any, function: Callable[[Tensor], Any]) -> Any:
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
    found: list[Tensor] = []
    map_tensors(nest, found.append)
    return found


def signature(nest: Any) -> Hashable:
    """Equal for batches that differ only in their tensors' values."""
    if isinstance(nest, Tensor):
        return nest.shape, nest.dtype, nest.stride() if nest.layout == strided else object()
    if isinstance(nest, Mapping):
        return tuple((key, signature(value)) for key, value in nest.items())
    if isinstance(nest, list | tuple):
        return tuple(map(signature, nest))
    return nest if isinstance(nest, str | int | float | None) else object()
