"""On a CPU, attend within each document of a packed row, and skip the pairs of tokens that the mask rules out."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_SHORTEST_BLOCK = 48  # shorter documents share a call with their neighbours, since a call has a cost of its own


class _Block(NamedTuple):
    size: int
    mask: Tensor | None  # None if it is the causal one, which the kernel applies faster by itself


def attend_by_blocks(model: Any) -> None:
    """Make this model's `sdpa` attention work in blocks. Other models' attention stays as it is."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward:  # the user may have registered another
        ALL_ATTENTION_FUNCTIONS["sdpa"] = _attention
    for module in model.modules():
        if hasattr(module, "is_causal"):
            module.attends_by_blocks = True


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **options: Any
) -> Any:
    """Return what transformers' `sdpa` does, by calling it on each block of the mask's diagonal."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    rows, _, length, _ = query.shape
    can_split = (
        getattr(module, "attends_by_blocks", False)
        and not torch.compiler.is_compiling()
        and isinstance(attention_mask, Tensor)
        and attention_mask.is_cpu
        and attention_mask.dtype == torch.bool
        and attention_mask.shape == (rows, 1, length, length)
        and not args
        and options.get("position_bias") is None
    )
    blocks = _diagonal_blocks(attention_mask[:, 0]) if can_split else []
    if not blocks:
        return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **options)
    sizes = [block.size for block in blocks]
    # The rows are laid end to end, so that the backward pass joins the blocks' gradients in one copy.
    pieces = [each.transpose(1, 2).flatten(0, 1)[None].split(sizes, 1) for each in (query, key, value)]
    outputs = []
    for block, *piece in zip(blocks, *pieces, strict=True):
        inputs = [each.transpose(1, 2) for each in piece]
        output, _ = sdpa_attention_forward(module, *inputs, block.mask, **options | {"is_causal": block.mask is None})
        outputs.append(output)
    return torch.cat(outputs, 1).squeeze(0).unflatten(0, (rows, length)), None


def _diagonal_blocks(mask: Tensor) -> list[_Block]:
    """Return square blocks along each row's diagonal that hold all that `mask` allows, or none if there are no such."""
    length = mask.shape[1]
    blocks = []
    for row in mask:
        starts = [0]
        for start in ((~row.diagonal(-1)).nonzero()[:, 0] + 1).tolist():  # these tokens do not see the one before
            if start - starts[-1] >= _SHORTEST_BLOCK:
                starts.append(start)
        for start, end in pairwise([*starts, length]):
            own = row[start:end]
            if _any(own[:, :start]) or _any(own[:, end:]):
                return []
            square = own[:, start:end]
            is_causal = not _any(square ^ torch.ones_like(square).tril_())
            blocks.append(_Block(end - start, None if is_causal else square[None, None]))
    return blocks


def _any(mask: Tensor) -> bool:
    """Return `mask.any()`. On a CPU, the maximum of bytes is several times faster."""
    return mask.numel() > 0 and bool(mask.view(torch.uint8).amax())
