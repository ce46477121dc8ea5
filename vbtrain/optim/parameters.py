"""Finds the model's parameters that the optimizers hold, and those that need special handling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from vbtrain.errors import UsageError
from vbtrain.names import listed, matching
from vbtrain.optim.kinds import (
    groups_of,
    is_elementwise,
    parameters_of,
    with_wrapped,
)
from vbtrain.options.engine import EngineOptions
from vbtrain.params.base import SpecialParameters
from vbtrain.params.watch import named_parameters


def optimized_parameters(model: nn.Module, optimizers: Sequence[Any]) -> dict[str, Tensor]:
    """Return the parameters that some optimizer has, frozen or not, in the model's order."""
    parameters = named_parameters(model)
    held: set[int] = set()
    for optimizer in optimizers:
        own = parameters_of(groups_of(with_wrapped(optimizer))).keys()
        if not own or not hasattr(optimizer, "step"):
            raise UsageError(
                f"`optimizer` takes a torch optimizer or a list of them, not a {type(optimizer).__name__}."
            )
        if twice := [name for name, parameter in parameters.items() if id(parameter) in held and id(parameter) in own]:
            raise UsageError(f"The parameter {listed(twice)} is in two optimizers. Give it to one.")
        held |= own
    if held - set(map(id, parameters.values())):
        raise UsageError("The optimizer has parameters that the model lacks. Put them all in one nn.Module.")
    return {name: parameter for name, parameter in parameters.items() if id(parameter) in held}


def special_parameters(model: nn.Module, optimizers: Sequence[Any], options: EngineOptions) -> SpecialParameters:
    """Return which parameters stay in fp32, are not sent early, or must not be split among shards."""
    names = optimized_parameters(model, optimizers)
    whole = parameters_of(groups_of(each for each in optimizers if not is_elementwise(type(each))))
    return SpecialParameters(
        matching(names, options.keep_fp32, "keep_fp32"),
        matching(names, options.no_overlap, "no_overlap"),
        {name for name, parameter in names.items() if id(parameter) in whole},
    )
