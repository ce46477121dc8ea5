"""Run a model on the meta device, whose tensors have shapes and no values, for a dry run."""

import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vbtrain.config.schema import Config
from vbtrain.data.batches import Batches
from vbtrain.engine.losses import unpack
from vbtrain.errors import InputError
from vbtrain.nested import map_tensors
from vbtrain.run.task import Task
from vbtrain.tasks.lm.trials import portable_attention, text_models

log = logging.getLogger(__name__)


def try_loss_without_weights(task: Task, config: Config) -> None:
    """Call the loss on a batch without values. Raise its error, unless the lack of values may have caused it."""
    batch = Batches(task.examples, config.seed, False, task.collate)[range(min(2, config.engine_options().micro))]
    try:
        with assuming_checks_pass(task.model), portable_attention(task.model), _bypassing_experts(task.model):
            unpack(task.loss(task.model, map_tensors(batch, lambda tensor: tensor.to("meta"))))
    except InputError:
        raise
    except Exception as error:
        if not _may_be_caused_by_meta_device(error):
            raise
        log.info(
            "The loss was tried only in part: it needs real tensor values, and a dry run loads no weights of this "
            "model."
        )


@contextmanager
def assuming_checks_pass(model: nn.Module) -> Iterator[None]:
    """Let transformers' checks of values, such as that no row is padded, come out true on the meta device."""
    mode = _TrueWithoutValues()
    with ExitStack() as stack:
        for module in text_models(model):
            stack.enter_context(module.register_forward_pre_hook(mode.enter_model))
            stack.enter_context(module.register_forward_hook(mode.leave_model, always_call=True))
        stack.enter_context(mode)
        yield


class _TrueWithoutValues(TorchFunctionMode):
    """Answers `bool(tensor)` on the meta device, but only within a model of transformers and not in the user's loss."""

    depth = 0

    def enter_model(self, *_: Any) -> None:
        self.depth += 1

    def leave_model(self, *_: Any) -> None:
        self.depth -= 1

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and self.depth and args[0].is_meta:
            return True
        return func(*args, **(kwargs or {}))


@contextmanager
def _bypassing_experts(model: nn.Module) -> Iterator[None]:
    """Have routed experts return their input, since routing needs values."""
    experts = [module for module in model.modules() if type(module).__name__.endswith("Experts")]
    experts = [module for module in experts if "forward" not in vars(module)]
    for module in experts:
        module.forward = lambda hidden, *_, **__: hidden
    try:
        yield
    finally:
        for module in experts:
            del module.forward


def _may_be_caused_by_meta_device(error: Exception) -> bool:
    """Return whether an error names the meta device, or arose in a module. torch has no exception type for that."""
    frames = traceback.extract_tb(error.__traceback__)
    in_module = any(frame.name == "_call_impl" for frame in frames)
    names_meta = re.search(r"\bmeta\b", str(error), re.IGNORECASE) is not None
    return names_meta or (in_module and isinstance(error, RuntimeError | ValueError | AssertionError))
