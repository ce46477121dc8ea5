"""Keep transformers from making the host wait while it builds an attention mask.

To choose between a mask and a causal kernel, transformers reads from the device whether the positions restart. It has
no argument that gives it the answer, and a ready mask would lack what an architecture adds, such as a sliding window.
So the function that reads is replaced during a pass, and transformers still builds every mask.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from vbtrain.tasks.lm.trials import text_models


def build_masks_without_waiting(model: nn.Module, packed: bool) -> None:
    """Tell the transformers models within `model` that rows without positions are not packed.

    If `packed`, they also take it that rows with positions are. Both give the result that reading would.
    """
    for part in text_models(model):
        part.forward = update_wrapper(partial(_forward, part.forward, packed), part.forward)


def _forward(own_forward: Callable[..., Any], packed: bool, *args: Any, **kwargs: Any) -> Any:
    from transformers import masking_utils

    has_positions = kwargs.get("position_ids") is not None or len(args) > 1  # they may be among the `args`
    if has_positions and not packed:
        return own_forward(*args, **kwargs)
    reading = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = _number_documents if has_positions else _no_documents
    try:
        return own_forward(*args, **kwargs)
    finally:
        masking_utils.find_packed_sequence_indices = reading


def _number_documents(position_ids: Tensor) -> Tensor:
    """Return for each token the number of its document within its row."""
    return nn.functional.pad(position_ids.diff() != 1, (1, 0)).cumsum(-1)


def _no_documents(position_ids: Tensor) -> None:
    return None
