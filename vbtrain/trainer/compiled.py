"""Run the loss function, and the model that it calls, under torch.compile."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from vbtrain.engine.engine import Engine
from vbtrain.nested import signature
from vbtrain.sizes import Tokens
from vbtrain.tasks.losses import Loss

_ROWS = 200  # about this many rows of a trace are sampled


class CompiledLoss:
    """This loss function has static kernels for batches shaped like `common`, and dynamic ones for all others.

    The choice depends only on the shape and not on earlier batches, so a resumed run uses the same kernels.
    """

    def __init__(self, loss: Loss, common: Any) -> None:
        from torch.fx.experimental import _config as shapes

        shapes.use_duck_shape = False  # or a batch size that happens to equal another dimension is tied to it
        self._common = signature(common)
        # Two functions, since torch caches compiled code by a function's code object.
        self._static = torch.compile(lambda model, batch: loss(model, batch), dynamic=False)
        self._dynamic = torch.compile(lambda model, batch: loss(model, batch), dynamic=True)

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        compiled = self._static if signature(batch) == self._common else self._dynamic
        return compiled(model, batch)


def commonest_size(engine: Engine) -> int:
    """Return the most common micro-batch size. In an exact run it must not depend on a trace, which may change."""
    progress = engine.progress
    if isinstance(engine.options.micro, Tokens):
        return max(1, engine.options.micro // int(progress.data_info.tokens.lengths(range(1))[0]))
    if progress.lengths.current_batch and not (engine.options.exact or progress.config.in_tokens):
        return engine.cut(progress.lengths.current_batch)[0]
    if engine.options.exact or progress.config.in_tokens or not (trace := progress.config.trace):
        return engine.options.micro
    batches = Counter(trace.sizes[:: max(1, trace.rows // _ROWS)].tolist())
    sizes: Counter[int] = Counter()
    for batch, rows in batches.items():
        sizes.update({size: count * rows for size, count in Counter(engine.cut(batch)).items()})
    return sizes.most_common(1)[0][0]
