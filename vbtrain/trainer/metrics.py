"""Metrics that are not sums, such as macro-F1, through torchmetrics.

The first worker is sent every micro-batch's predictions, and takes them in the order of the data. So any metric gives
what it would in one process.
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
    if isinstance(batch, Mapping) and "labels" in batch:
        return getattr(output, "logits", output), batch["labels"]
    if isinstance(batch, list | tuple) and len(batch) == 2:
        return getattr(output, "logits", output), batch[1]
    raise InputError(
        "`metrics` cannot tell the targets in this batch. Give each metric as (metric, function), where "
        "function(output, batch) returns the arguments of its `update`."
    )


class Metrics:
    def __init__(self, given: Any) -> None:
        """By name, each is a metric, or one with its `Inputs`."""
        if not (hasattr(given, "items") and hasattr(given, "keys")):
            raise InputError(f"`metrics` is a dictionary of torchmetrics by name, not a {type(given).__name__}.")
        self._all: dict[str, tuple[Any, Inputs]] = {}
        for name, each in given.items():
            metric, inputs = each if isinstance(each, tuple) else (each, predictions_and_targets)
            if isinstance(metric, type) or not all(hasattr(metric, key) for key in ("update", "compute", "reset")):
                raise InputError(f"The metric '{name}' is no instance of a torchmetrics class, but {metric!r}.")
            for module in metric.cpu().modules() if isinstance(metric, nn.Module) else ():
                module.sync_on_compute = module._to_sync = False  # type: ignore[assignment]  # noqa: SLF001
            self._all[name] = metric, inputs

    def __bool__(self) -> bool:
        return bool(self._all)

    def reset(self) -> None:
        for metric, _ in self._all.values():
            metric.reset()

    @contextmanager
    def watching(self, model: nn.Module, batch: Any) -> Iterator[dict[str, Any]]:
        """The block calls the loss. Afterwards, what this yields has the arguments of each metric."""
        arguments: dict[str, Any] = {}
        outputs: list[Any] = []
        with model.register_forward_hook(lambda _, __, output: outputs.append(output) if self._all else None):
            yield arguments
        if self._all and not outputs:
            raise InputError("`metrics` takes the model's output, but the loss did not call model(...) itself.")
        made: dict[Inputs, Any] = {}
        for name, (_, inputs) in self._all.items():
            if inputs not in made:
                made[inputs] = map_tensors(inputs(outputs[-1], batch), _for_the_host)
            arguments[name] = made[inputs]

    def update(self, arguments: Mapping[str, Any]) -> None:
        for name, each in arguments.items():
            try:
                self._all[name][0].update(*each)
            except (ValueError, RuntimeError, TypeError) as error:
                raise InputError(f"The metric '{name}' refuses the model's output or the targets: {error}") from None

    def compute(self) -> dict[str, float]:
        """A metric with several values gives val_NAME_0 and so on, or the keys of its dictionary."""
        values: dict[str, float] = {}
        for name, (metric, _) in self._all.items():
            result = metric.compute()
            parts = {f"_{key}": each for key, each in result.items()} if isinstance(result, Mapping) else {"": result}
            for suffix, part in parts.items():
                numbers = torch.as_tensor(part).flatten().tolist()
                labels = [""] if len(numbers) == 1 else [f"_{index}" for index in range(len(numbers))]
                values |= {f"val_{name}{suffix}{label}": n for label, n in zip(labels, numbers, strict=True)}
        return values


def _for_the_host(tensor: Tensor) -> Tensor:
    narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype)
