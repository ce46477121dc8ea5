"""Find a model's repeated blocks, such as a transformer's layers, and recompute them in the backward pass."""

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
    """Return the outermost modules that match a pattern or, if there are no patterns, the outermost repeated ones."""
    modules = dict(model.named_modules())
    chosen = _matching_modules(modules, patterns) if patterns else _repeated_modules(modules)
    # A container without `forward`, such as a ModuleList, cannot be called, so it is not a block itself.
    chosen = {name for name in chosen if type(modules[name]).forward is not nn.Module.forward}
    return {name: module for name, module in modules.items() if name in chosen and not _inside(name, chosen)}


def _matching_modules(modules: dict[str, nn.Module], patterns: Sequence[str]) -> set[str]:
    """Return the names of the modules whose full name, last name component or class name matches a pattern."""
    labels = {name: (name, name.rpartition(".")[2], type(module).__name__) for name, module in modules.items()}
    chosen: set[str] = set()
    for pattern in patterns:
        hits = {name for name in labels if name and any(fnmatch.fnmatchcase(label, pattern) for label in labels[name])}
        if not hits:
            raise InputError(
                f"'{pattern}' matches no module's name or class. Names are like {', '.join(list(modules)[1:5])}."
            )
        chosen |= hits
    return chosen


def _repeated_modules(modules: dict[str, nn.Module]) -> set[str]:
    """Name the modules with parameters that are in a container, either alone or with others of their type."""
    chosen: set[str] = set()
    for name, module in modules.items():
        if not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            continue
        children = dict(module.named_children())
        types = [type(child) for child in children.values()]
        repeated = [key for key, child in children.items() if types.count(type(child)) > 1 or len(types) == 1]
        chosen |= {f"{name}.{key}".lstrip(".") for key in repeated if any(True for _ in children[key].parameters())}
    return chosen


def _inside(name: str, others: set[str]) -> bool:
    """Return whether the module `name` is a descendant of one of the modules in `others`."""
    parts = name.split(".")
    return any(".".join(parts[:length]) in others for length in range(1, len(parts)))


def recompute(model: nn.Module, patterns: Sequence[str]) -> None:
    """Turn on activation checkpointing for the model's blocks. No module is wrapped, so all names stay the same."""
    blocks = find_blocks(model, patterns)
    if not blocks:
        raise InputError("the model has no repeated blocks. Name the modules to recompute, by patterns.")
    for block in blocks.values():
        forward = vars(block).get("forward", partial(_forward_of_class, block))
        block.forward = update_wrapper(partial(_checkpointed, block, forward), block.forward)  # type: ignore[method-assign]


def recomputes(model: nn.Module) -> bool:
    """Return whether `recompute` has been applied to any module of the model."""
    return any(getattr(module.forward, "func", None) is _checkpointed for module in model.modules())


def _forward_of_class(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Look `forward` up at each call, since `batch_norm: batch` gives a layer another class later."""
    return type(block).forward(block, *args, **kwargs)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a block's `forward`, under activation checkpointing if gradients are enabled."""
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
