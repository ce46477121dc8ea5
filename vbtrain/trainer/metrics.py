"""Compute metrics that are not sums, such as macro-F1, with torchmetrics.

The first worker receives every micro-batch's predictions, and processes them in the order of the data. So any metric
gives the same value as it would in one process.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.nested import map_tensors

Inputs = Callable[[Any, Any], tuple[Any, ...]]  # from the model's output and the batch to the arguments of `update`


def predictions_and_targets(output: Any, batch: Any) -> tuple[Any, ...]:
    """Return the default arguments of a metric's `update`: the logits or output, and the batch's targets."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return getattr(output, "logits", output), batch["labels"]
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return getattr(output, "logits", output), batch[1]
    raise InputError(
        "`metrics` cannot tell the targets in this batch. Give each metric as (metric, function), where "
        "function(output, batch) returns the arguments of its `update`."
    )


class Metrics:
    """This is a run's collection of torchmetrics, by name."""

    def __init__(self, given: Any) -> None:
        """`given` maps each name to a metric, or to a pair of a metric and its `Inputs` function."""
        if not (hasattr(given, "items") and hasattr(given, "keys")):
            raise InputError(f"`metrics` is a dictionary of torchmetrics by name, not a {type(given).__name__}.")
        self._metrics: dict[str, tuple[Any, Inputs]] = {}
        for name, entry in given.items():
            metric, inputs = entry if isinstance(entry, tuple) else (entry, predictions_and_targets)
            if isinstance(metric, type) or not all(hasattr(metric, key) for key in ("update", "compute", "reset")):
                raise InputError(f"The metric '{name}' is no instance of a torchmetrics class, but {metric!r}.")
            if isinstance(metric, nn.Module):
                for module in metric.cpu().modules():  # one worker has all the data, so none may wait for the others
                    module.sync_on_compute = module._to_sync = False  # type: ignore[assignment]  # noqa: SLF001
            self._metrics[name] = metric, inputs

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def reset(self) -> None:
        for metric, _ in self._metrics.values():
            metric.reset()

    @contextmanager
    def watching(self, model: nn.Module, batch: Any) -> Iterator[dict[str, Any]]:
        """Record the model's output while the block calls the loss.

        After the block, the yielded dictionary has the arguments of each metric's `update`.
        """
        arguments: dict[str, Any] = {}
        outputs: list[Any] = []
        with model.register_forward_hook(lambda _, __, output: outputs.append(output) if self._metrics else None):
            yield arguments
        if self._metrics and not outputs:
            raise InputError(
                "`metrics` takes the model's output, but the loss did not call model(...) itself. Call the model in "
                "the loss, and not its `forward` or a submodule."
            )
        by_function: dict[Inputs, Any] = {}
        for name, (_, inputs) in self._metrics.items():
            if inputs not in by_function:
                by_function[inputs] = map_tensors(inputs(outputs[-1], batch), _to_cpu)
            arguments[name] = by_function[inputs]

    def update(self, arguments: Mapping[str, Any]) -> None:
        for name, args in arguments.items():
            try:
                self._metrics[name][0].update(*args)
            except (ValueError, RuntimeError, TypeError) as error:
                raise InputError(f"The metric '{name}' refuses the model's output or the targets: {error}") from None

    def compute(self) -> dict[str, float]:
        """Return the metrics' values. One with several gives val_NAME_0 and so on, or val_NAME_KEY for a dict."""
        values: dict[str, float] = {}
        for name, (metric, _) in self._metrics.items():
            result = metric.compute()
            parts = {f"_{key}": value for key, value in result.items()} if isinstance(result, Mapping) else {"": result}
            for suffix, part in parts.items():
                numbers = torch.as_tensor(part).flatten().tolist()
                labels = [""] if len(numbers) == 1 else [f"_{index}" for index in range(len(numbers))]
                values |= {f"val_{name}{suffix}{label}": n for label, n in zip(labels, numbers, strict=True)}
        return values


def _to_cpu(tensor: Tensor) -> Tensor:
    """Detach a tensor and move it to the CPU. Half precision becomes float32."""
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if is_half else tensor.dtype)
