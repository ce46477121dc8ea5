"""Checks that the engine can train the user's model with the user's optimizers. A dry run makes the same checks."""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vbtrain.dtypes import low_precision_dtype
from vbtrain.errors import InputError, UsageError, require_choice
from vbtrain.names import listed, unwrapped
from vbtrain.optim.kinds import (
    check_for_sharded_model,
    check_optimizer,
    has_own_step,
    is_elementwise,
    with_wrapped,
)
from vbtrain.optim.parameters import optimized_parameters, special_parameters
from vbtrain.options.engine import EngineOptions
from vbtrain.params.buffers import find_buffers
from vbtrain.params.layout import memory_order
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import RULES
from vbtrain.schedule.sources import BatchSizeSource

log = logging.getLogger(__name__)

_FEW_SAMPLES = 16  # at or below this, BatchNorm loses accuracy (Wu and He 2018)


def check_parts(
    model: nn.Module, optimizers: Sequence[Any], rules: Sequence[str], options: EngineOptions
) -> dict[str, Tensor]:
    """Check the model, the optimizers and their rules, and return the parameters to train."""
    _check_model(model)
    check_rules(rules, len(optimizers))
    low_precision = bool(low_precision_dtype(options.state_dtype) or low_precision_dtype(options.parameter_dtype))
    for optimizer, rule in zip(optimizers, rules, strict=True):
        check_optimizer(type(optimizer), rule, options.shards, low_precision)
        for inner in with_wrapped(optimizer)[1:]:
            check_optimizer(type(inner), "constant", 1, False)
    trained = {name: each for name, each in optimized_parameters(model, optimizers).items() if each.requires_grad}
    if options.model_shards != 1:
        for optimizer in optimizers:
            check_for_sharded_model(type(optimizer))
    else:
        check_trained(trained)
    _check_aliases(model, {name: each for name, each in trained.items() if each.device.type not in ("meta", "xla")})
    special_parameters(model, optimizers, options)
    find_buffers(model, options.buffers)
    return trained


def find_requirements(
    options: EngineOptions, batches: BatchSizeSource, optimizers: Sequence[Any], device_type: str
) -> Requirements:
    """Return what a run requires of its backend. `shards: auto` means 1 unless all optimizers can work on slices."""
    requirements = replace(options.requirements(batches), xla=device_type == "xla")
    works_on_slices = all(is_elementwise(type(each)) and not has_own_step(each) for each in optimizers)
    return replace(requirements, shards=1) if options.shards == "auto" and not works_on_slices else requirements


def _check_model(model: nn.Module) -> None:
    if any(isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel) for module in model.modules()):
        raise UsageError("The engine synchronises gradients itself. Pass the model without its DDP wrapper.")
    if any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
        raise UsageError(
            "SyncBatchNorm hangs when workers have unequal shares. Use BatchNorm: its statistics are averaged."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("The model has lazy parameters. Run one forward pass before creating the optimizer.")


def check_rules(rules: Sequence[str], optimizers: int) -> None:
    if len(rules) != optimizers:
        raise InputError(f"There are {len(rules)} rules for {optimizers} optimizer(s). Give one, or one for each.")
    for rule in rules:
        require_choice("rule", rule, RULES)
    if "adascale" in rules and len(set(rules)) > 1:
        raise InputError("AdaScale's gain moves the clock of the whole run, so all optimizers must use it, or none.")


def check_trained(trained: dict[str, Tensor]) -> None:
    if not trained:
        raise InputError("There is nothing to train: every parameter is frozen.")
    first = next(iter(trained.values()))
    dtype = first.dtype if first.dtype == torch.float64 else torch.float32
    if odd := [name for name, each in trained.items() if (each.dtype, each.device) != (dtype, first.device)]:
        raise InputError(
            f"Trained parameters must be float32 (or all float64) and on one device, and {listed(odd)} is "
            f"{trained[odd[0]].dtype} on {trained[odd[0]].device}. Call model.float(), and choose a lower precision "
            "with `precision`. Keep a complex parameter as `torch.view_as_real` of it."
        )


def _check_aliases(model: nn.Module, trained: dict[str, Tensor]) -> None:
    """Refuse or warn of views of trained parameters, which will not follow them into the flat buffer."""
    by_address = sorted(trained.items(), key=lambda item: item[1].data_ptr())
    addresses = [parameter.data_ptr() for _, parameter in by_address]
    for prefix, module in model.named_modules():
        # Pruning and the older normalisations of weights set their attribute anew before each forward pass.
        attributes = {} if module._forward_pre_hooks else vars(module)  # noqa: SLF001
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *attributes.items()]
        for key, tensor in own:
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and addresses
            if not plain:
                continue
            place = bisect.bisect_left(addresses, tensor.data_ptr())
            for name, parameter in by_address[max(0, place - 1) : place + 2]:
                if tensor is not parameter and tensor.device == parameter.device and _overlap(tensor, parameter):
                    message = (
                        f"'{unwrapped(f'{prefix}.{key}'.lstrip('.'))}' shares memory with the parameter '{name}', and "
                        "cannot follow it in training. Use that Parameter itself, or take the view in the forward pass."
                    )
                    if isinstance(tensor, nn.Parameter):
                        raise UsageError(message)
                    log.warning(message)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors share memory. Two with gaps may be interleaved, and count as apart."""
    both = (first, second)
    meet = max(each.data_ptr() for each in both) < min(each.data_ptr() + each.nbytes for each in both)
    return meet and any(each.permute(memory_order(each.stride())).is_contiguous() for each in both)


def tell_of_batch_norm(model: nn.Module, largest_batch: int, micro_batches: int) -> None:
    """Log that BatchNorm sees only a micro-batch, if the largest batch is cut into several `micro_batches`."""
    if micro_batches > 1 and any(isinstance(module, _BatchNorm) and module.training for module in model.modules()):
        samples = -(-largest_batch // micro_batches)
        log.log(
            logging.WARNING if samples <= _FEW_SAMPLES else logging.INFO,
            f"BatchNorm takes its statistics from each micro-batch ({samples} samples), not from the whole batch (up "
            f"to {largest_batch}), so the result depends on `micro`. GroupNorm and LayerNorm do not.",
        )
