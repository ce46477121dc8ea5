"""The rows of a language model's embeddings that belong to added tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vbtrain.errors import InputError

_ROWS_AT_ONCE = 4096
# A row this close to zero or to another row, as a share of the median row's norm, has not been trained. The end of a
# turn is at 0.014 in SmolLM2-135M, and at 0.14 in its instruct model.
_UNTRAINED_DISTANCE = 0.05


def grow_embeddings(model: Any, size: int) -> None:
    """Give the embeddings and the head at least `size` rows."""
    before = len(model.get_input_embeddings().weight)
    if before >= size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in token_layers(model):
        for parameter in layer.parameters():
            if len(parameter) == size:
                parameter.data[before:] = _mean_row(parameter.data[:before])


def with_mean_rows(tensor: Tensor, size: int) -> Tensor:
    """Return saved embeddings with at least `size` rows, extended as `grow_embeddings` does it."""
    if len(tensor) >= size:
        return tensor
    return torch.cat([tensor, _mean_row(tensor).expand(size - len(tensor), *tensor.shape[1:])])


def _mean_row(tensor: Tensor) -> Tensor:
    """Return the first value of a new row. A mean leaves the probabilities of the old tokens nearly as they are."""
    sums = [rows.sum(0, dtype=torch.float64) for rows in tensor.split(_ROWS_AT_ONCE)]
    return (torch.stack(sums).sum(0) / len(tensor)).to(tensor.dtype)


def token_layers(model: Any) -> list[Any]:
    """Return the input embedding, and the head if the model has one."""
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def require_trained_embeddings(model: Any) -> None:
    if not all(layer.weight.requires_grad for layer in token_layers(model)):
        raise InputError("the embeddings are frozen, so the added tokens could not be learnt. Do not freeze them.")


def has_untrained_rows(model: Any, token_ids: Sequence[int]) -> bool:
    """Return whether the head cannot tell one of these tokens from another, as a base model's unused special tokens."""
    head = model.get_output_embeddings()
    if head is None or head.weight.is_meta:
        return False
    pieces: list[Tensor] = head.weight.data.split(_ROWS_AT_ONCE)
    limit = _UNTRAINED_DISTANCE * torch.cat([rows.float().norm(dim=1) for rows in pieces]).median()
    for token_id in token_ids:
        row = head.weight.data[token_id].float()
        distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in pieces])
        distances[token_id] = row.norm()
        if distances.min() < limit:
            return True
    return False
