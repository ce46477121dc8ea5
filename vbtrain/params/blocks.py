"""A model's repeated blocks, such as a transformer's layers, and recomputing them in the backward pass."""

import fnmatch
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vbtrain.errors import InputError


def find_blocks(model: nn.Module, patterns: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The outermost modules that match a pattern, or else that have weights and stand in a list with their like."""
    modules, chosen = dict(model.named_modules()), set[str]()
    for pattern in patterns:
        labels = {name: (name, name.rpartition(".")[2], type(module).__name__) for name, module in modules.items()}
        if not (
            hits := {name for name in labels if name and any(fnmatch.fnmatchcase(n, pattern) for n in labels[name])}
        ):
            raise InputError(
                f"'{pattern}' matches no module's name or class. Names are like {', '.join(list(modules)[1:5])}."
            )
        chosen |= hits
    for name, module in () if patterns else modules.items():
        children = (
            dict(module.named_children()) if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) else {}
        )
        kinds = [type(child) for child in children.values()]
        repeated = [key for key, child in children.items() if kinds.count(type(child)) > 1 or len(kinds) == 1]
        chosen |= {f"{name}.{key}".lstrip(".") for key in repeated if any(True for _ in children[key].parameters())}
    # A list cannot be called, so it is no block itself.
    chosen = {name for name in chosen if type(modules[name]).forward is not nn.Module.forward}
    return {name: each for name, each in modules.items() if name in chosen and not _inside(name, chosen)}


def _inside(name: str, others: set[str]) -> bool:
    parts = name.split(".")
    return any(".".join(parts[:length]) in others for length in range(1, len(parts)))


def recompute(model: nn.Module, patterns: Sequence[str]) -> None:
    """No module is wrapped, so all names stay."""
    if not (blocks := find_blocks(model, patterns)):
        raise InputError("the model has no repeated blocks. Name the modules to recompute, by patterns.")
    for block in blocks.values():
        block.forward = update_wrapper(partial(_checkpointed, block, block.forward), block.forward)  # type: ignore[method-assign]


def recomputes(model: nn.Module) -> bool:
    return any(getattr(module.forward, "func", None) is _checkpointed for module in model.modules())


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {"use_reentrant": False}
    if next(block.buffers(), None) is not None and not torch.compiler.is_compiling():
        options["context_fn"] = lambda: (nullcontext(), keeping_buffers(block))
    return checkpoint(partial(forward, **kwargs), *args, **options)


@contextmanager
def keeping_buffers(block: nn.Module) -> Iterator[None]:
    """Restore the buffers' values afterwards, so that a repeated pass does not move BatchNorm's statistics twice."""
    before = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.data.copy_(values)
