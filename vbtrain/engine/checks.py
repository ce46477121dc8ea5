"""Checks that the engine can train the user's model with the user's optimizers. A dry run makes the same checks."""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.dtypes import low_precision_dtype
from vbtrain.engine.batch_norm import adopt_sync_layers, check_layers
from vbtrain.errors import InputError, UsageError, refuse, require_choice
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
from vbtrain.params.layout import memory_order
from vbtrain.params.model_buffers import find_buffers
from vbtrain.params.watch import named_parameters
from vbtrain.requirements import Requirements
from vbtrain.schedule.rules import RULES
from vbtrain.schedule.sources import BatchSizeSource

log = logging.getLogger(__name__)


def check_parts(
    model: nn.Module, optimizers: Sequence[Any], rules: Sequence[str], options: EngineOptions
) -> dict[str, Tensor]:
    """Check the model, the optimizers and their rules, and return the parameters to train."""
    _check_model(model)
    adopt_sync_layers(model, options)
    check_layers(model, options)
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
    _check_complex(model, optimizers, options)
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
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("The model has lazy parameters. Run one forward pass before creating the optimizer.")


def _check_complex(model: nn.Module, optimizers: Sequence[Any], options: EngineOptions) -> None:
    """Refuse the options that cannot hold the model's complex parameters."""
    keep_fp32 = special_parameters(model, optimizers, options).keep_fp32
    parameters = {name: each for name, each in named_parameters(model).items() if each.is_complex()}
    if not parameters:
        return
    refuse(
        f"The parameter {listed(parameters)} is complex, which {{}}.",
        {
            "FSDP cannot shard. Set `model.shards: 1`": options.model_shards != 1,
            "XLA cannot train. Use another device": any(each.device.type == "xla" for each in parameters.values()),
        },
    )
    rounded = (parameters.keys() & optimized_parameters(model, optimizers).keys()) - keep_fp32
    if rounded and (low_precision_dtype(options.state_dtype) or low_precision_dtype(options.parameter_dtype)):
        raise InputError(
            f"The parameter {listed(sorted(rounded))} is complex, so it cannot have a 16-bit `state_dtype` or "
            "`parameter_dtype`. Name it in `keep_fp32`."
        )


def check_rules(rules: Sequence[str], optimizers: int) -> None:
    if len(rules) != optimizers:
        raise InputError(f"There are {len(rules)} rules for {optimizers} optimizer(s). Give one, or one for each.")
    for rule in rules:
        require_choice("rule", rule, RULES)
    if "adascale" in rules and len(set(rules)) > 1:
        raise InputError(
            "The rule `adascale` sets the pace of the whole run's schedule, so all optimizers must use it, or none."
        )


def check_trained(trained: dict[str, Tensor]) -> None:
    if not trained:
        raise InputError("There is nothing to train: every parameter is frozen.")
    first = next(iter(trained.values()))
    dtype = torch.float64 if first.dtype.to_real() == torch.float64 else torch.float32
    expected = (dtype, first.device)
    if odd := [name for name, each in trained.items() if (each.dtype.to_real(), each.device) != expected]:
        raise InputError(
            "Trained parameters must be float32 and complex64 (or all float64 and complex128) and on one device, and "
            f"{listed(odd)} is {trained[odd[0]].dtype} on {trained[odd[0]].device}. Call model.float(), which leaves "
            "complex parameters as they are, and choose a lower precision with `precision`."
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
