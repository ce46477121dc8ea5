"""Compute the cross-entropy of each token from its hidden state, without holding all logits at once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from vbtrain.tasks.losses import IGNORED

CHUNK_LOGITS = 1 << 24  # about this many are in float32 at once
_GPU_FACTOR = 4  # a GPU's chunks are larger by this factor, so that launching its kernels takes less than running them
_LEAST_GPU_ROWS = 2048
_LEAST_COLUMNS = 128


def token_losses(head: Any, hidden: Tensor, targets: Tensor, vocabulary: int, training: bool) -> tuple[Tensor, Tensor]:
    """Return each token's loss and, in evaluation, whether it was predicted.

    If there are many logits, they are computed in chunks, and again in the backward pass.
    """
    hidden = hidden.flatten(0, 1)
    flat = targets.flatten()
    # Leaving out prompts and padding saves their logits, but would make the host wait for a GPU.
    kept = (flat != IGNORED).nonzero()[:, 0] if flat.is_cpu and not torch.compiler.is_compiling() else None
    if kept is not None:
        hidden = hidden[kept]
        flat = flat[kept]
    most_logits = CHUNK_LOGITS * _GPU_FACTOR if hidden.is_cuda else CHUNK_LOGITS
    if _can_chunk_columns(head) and len(flat) * vocabulary > most_logits:
        columns = max(1, most_logits // len(flat) // _LEAST_COLUMNS) * _LEAST_COLUMNS
        found = head(hidden, column_losses=(flat, columns, training))
    else:
        rows = max(_LEAST_GPU_ROWS if hidden.is_cuda else 1, most_logits // vocabulary)
        found = _losses_by_rows(head, hidden, flat, rows, training)
    if kept is not None:
        found = found.new_zeros(targets.numel(), 2).index_copy(0, kept, found)
    return found[:, 0].view_as(targets), found[:, 1].view_as(targets)


def _losses_by_rows(head: nn.Module, hidden: Tensor, targets: Tensor, rows: int, training: bool) -> Tensor:
    """Call any head on `rows` tokens at a time. Return a row for each token: its loss, and 1 if it was predicted."""

    def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        with _without_cast_cache(hidden.device.type):
            logits = head(hidden).float()
        losses = nn.functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none")
        correct = torch.zeros_like(losses) if training else (logits.argmax(1) == targets).float()
        return torch.stack([losses, correct], 1)

    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([*(checkpoint(chunk, *each, use_reentrant=False) for each in earlier), chunk(*last)])


def _without_cast_cache(device_type: str) -> AbstractContextManager[Any]:
    """Have autocast round the head's weight anew. Chunks that shared one copy would sum its gradient in 16 bits."""
    if not (torch.is_grad_enabled() and _is_autocasting(device_type)):
        return nullcontext()
    return torch.autocast(device_type, torch.get_autocast_dtype(device_type), cache_enabled=False)


def _is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def add_column_losses(head: Any) -> None:
    """If the head is a plain linear layer, make it return the losses when it is called with `column_losses`.

    They come from a call of the module, because that is what gathers its weight if it is a unit of a sharded model.
    """
    layer = head.token_adapter.base_layer if hasattr(head, "token_adapter") else head  # peft trains some of its rows
    if type(layer) is nn.Linear:
        head.forward = update_wrapper(partial(_head_forward, head, layer, head.forward), head.forward)
        head.has_column_losses = True


def _can_chunk_columns(head: Any) -> bool:
    """Return whether nothing needs the head's own output. A compiler would keep every chunk for the backward pass."""
    if torch.compiler.is_compiling() or not getattr(head, "has_column_losses", False):
        return False
    is_unit = hasattr(head, "unshard")  # its hooks are FSDP's
    return (is_unit or not head._forward_hooks) and not getattr(head, "disable_adapters", False)


def _head_forward(
    head: Any,
    layer: nn.Linear,
    own_forward: Callable[[Tensor], Tensor],
    hidden: Tensor,
    column_losses: tuple[Tensor, int, bool] | None = None,
) -> Tensor:
    if column_losses is None:
        return own_forward(hidden)
    weight = head.weight
    device_type = hidden.device.type
    dtype = torch.get_autocast_dtype(device_type) if _is_autocasting(device_type) else weight.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    return _ColumnLosses.apply(hidden.to(dtype), weight.to(dtype), bias, *column_losses)


class _ColumnLosses(torch.autograd.Function):
    """This computes the logits of all tokens for a few columns of the vocabulary at a time.

    So each row of the head's gradient comes from one matrix product, which sums over the tokens in float32. Chunks of
    tokens would each read the whole head, and build a whole gradient for it.
    """

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, columns: int, training: bool
    ) -> Tensor:
        """Return a row for each token: its loss, and 1 if it was predicted."""
        counted = targets != IGNORED
        in_range = (targets >= 0) & (targets < len(weight))
        torch._assert_async(
            (in_range == counted).all(), f"A target is out of bounds for a vocabulary of {len(weight)}."
        )
        peaks, sums, target_logits, predictions = [], [], [], []
        for span, logits in _logits_by_columns(hidden, weight, bias, columns):
            index, _ = _places(targets, span)
            target_logits.append(logits.gather(1, index))
            if not training:
                predictions.append(logits.argmax(1, keepdim=True) + span.start)
            # The clamp is for columns that a bias of minus infinity rules out.
            peaks.append(logits.amax(1, keepdim=True).float().clamp(min=torch.finfo(torch.float32).min))
            sums.append(_exp_of_difference(logits, peaks[-1]).sum(1, keepdim=True))
        all_peaks = torch.cat(peaks, 1)
        normalizer = (all_peaks + torch.cat(sums, 1).log()).logsumexp(1, keepdim=True)
        target_logit = torch.cat(target_logits, 1).gather(1, targets.clamp(min=0)[:, None] // columns)
        losses = (normalizer - target_logit).where(counted[:, None], 0)
        correct = torch.zeros_like(losses)
        if not training:
            predicted = torch.cat(predictions, 1).gather(1, all_peaks.argmax(1, keepdim=True))
            correct.copy_(predicted == targets[:, None])
        context.save_for_backward(hidden, weight, bias, targets, normalizer)
        context.columns = columns
        return torch.cat([losses, correct], 1)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> Any:
        hidden, weight, bias, targets, normalizer = context.saved_tensors
        needs_hidden, needs_weight, needs_bias = context.needs_input_grad[:3]
        scale = grad_output[:, :1].to(normalizer).where((targets != IGNORED)[:, None], 0)
        grad_hidden = torch.zeros_like(hidden, dtype=normalizer.dtype)
        grad_weight = weight.new_empty(weight.shape) if needs_weight else None
        grad_bias = torch.empty_like(bias) if needs_bias else None
        for span, logits in _logits_by_columns(hidden, weight, bias, context.columns):
            index, is_inside = _places(targets, span)
            errors = _exp_of_difference(logits, normalizer)  # the probabilities, less 1 at the target
            errors.scatter_add_(1, index, -is_inside.to(errors.dtype))
            grad_logits = torch.mul(errors, scale, out=logits)
            if needs_hidden:
                grad_hidden += grad_logits @ weight[span]
            if grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[span])
            if grad_bias is not None:
                grad_bias[span] = grad_logits.sum(0)
        return grad_hidden if needs_hidden else None, grad_weight, grad_bias, None, None, None


def _logits_by_columns(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, columns: int
) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(weight), columns):
        span = slice(start, min(start + columns, len(weight)))
        yield span, nn.functional.linear(hidden, weight[span], None if bias is None else bias[span])


def _places(targets: Tensor, span: slice) -> tuple[Tensor, Tensor]:
    """Return the column of the span that is nearest to each target, and whether that is the target's own."""
    offsets = targets[:, None] - span.start
    index = offsets.clamp(0, span.stop - span.start - 1)
    return index, index == offsets


def _exp_of_difference(logits: Tensor, shift: Tensor) -> Tensor:
    """Return exp(logits - shift) in the type of `shift`. Logits of that type are overwritten."""
    difference = logits.sub_(shift) if logits.dtype == shift.dtype else logits - shift
    return difference.exp_()
