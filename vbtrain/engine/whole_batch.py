"""Define `whole_batch`, and join the rows that micro-batches hand to it. engine/gradient_cache.py trains on them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from vbtrain.errors import UsageError

Key = tuple[int, ...]  # a micro-batch's place in its batch

RETURN_IT_ALONE = (
    "whole_batch(...) has no value yet, so return it by itself. Hand it any other term as one more tensor, and add "
    "them up in its function, which returns the sum and the count."
)


@dataclass
class WholeBatch:
    """What `whole_batch` returns: a loss that can be computed only once all micro-batches have run."""

    function: Callable[..., Any]
    tensors: tuple[Tensor, ...]

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError(RETURN_IT_ALONE)

    __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __iter__ = _refuse


def whole_batch(function: Callable[..., Any], *tensors: Tensor) -> WholeBatch:
    """Return a loss that `function` computes from the rows of all micro-batches on all workers.

    >>> def loss(model, batch):
    ...     queries, passages = model(*batch)
    ...     return whole_batch(contrast, queries, passages)

    Each of `tensors` is joined along its first dimension, in the order of the batch. `function` takes the joined
    tensors and returns what any loss does: a sum, its count, and optionally a dictionary of further sums. It may use
    parameters, such as a temperature. The gradient is that of one big batch.
    """
    if not callable(function) or not tensors:
        raise UsageError("Call whole_batch(function, tensor, ...), with the function first.")
    for number, tensor in enumerate(tensors, 1):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise UsageError(
                f"whole_batch joins dense tensors, and its tensor {number} is a {type(tensor).__name__}. Make it a "
                "tensor if it differs among samples, and otherwise bind it to the function with functools.partial."
            )
        if tensor.dim() == 0:
            raise UsageError(
                f"whole_batch joins tensors along their first dimension, and its tensor {number} has none. Pass a sum "
                "over the micro-batch as `value[None]`. Bind a temperature to the function with functools.partial."
            )
    return WholeBatch(function, tensors)


@dataclass
class Rows:
    """The tensors that one micro-batch has handed to `whole_batch`."""

    positions: Tensor  # of its samples
    tensors: Sequence[Tensor]

    @property
    def are_per_sample(self) -> bool:
        return all(len(tensor) == len(self.positions) for tensor in self.tensors)


def pack_rows(rows: Mapping[Key, Rows]) -> dict[str, Tensor]:
    """Return micro-batches' rows as labelled tensors, to send to other workers."""
    return {
        json.dumps([key, number]): tensor
        for key, part in rows.items()
        for number, tensor in enumerate([part.positions, *part.tensors])
    }


def unpack_rows(messages: Iterable[Mapping[str, Tensor]]) -> dict[Key, Rows]:
    """Return the rows in several results of `pack_rows`, in the order of the batch."""
    labelled = [(json.loads(label), tensor) for message in messages for label, tensor in message.items()]
    tensors: dict[Key, list[Tensor]] = {}
    for (key, _), tensor in sorted(labelled, key=lambda item: item[0]):
        tensors.setdefault(tuple(key), []).append(tensor)
    return {key: Rows(positions, rest) for key, (positions, *rest) in tensors.items()}


def join_rows(parts: Sequence[Rows], device: torch.device) -> list[Tensor]:
    """Concatenate each tensor over the micro-batches, on `device`."""
    forms = [[(tuple(tensor.shape[1:]), tensor.dtype) for tensor in part.tensors] for part in parts]
    if odd := [form for form in forms if form != forms[0]]:
        raise UsageError(
            f"The tensors for whole_batch may differ only in their first dimension, but their rows are {forms[0]} in "
            f"one micro-batch and {odd[0]} in another. Pad them to a fixed size, or reduce them first."
        )
    columns = zip(*(part.tensors for part in parts), strict=True)
    joined = [torch.cat([tensor.to(device).contiguous() for tensor in column]) for column in columns]
    positions = torch.cat([part.positions for part in parts])
    order = positions.argsort()
    # With `micro` in tokens, micro-batches are grouped by length.
    if all(part.are_per_sample for part in parts) and not positions.equal(positions[order]):
        return [tensor[order.to(device)] for tensor in joined]
    return joined
