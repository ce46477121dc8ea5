"""Passes on chosen groups of samples, by which a batch is compared with its parts."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

from vbtrain.data.batches import Batches, resolve_subsets
from vbtrain.data.generators import GLOBAL_GENERATORS, get_states, owned_generators
from vbtrain.nested import map_tensors
from vbtrain.trainer.preflight.modes import Arithmetic, UndoWrites
from vbtrain.trainer.preflight.trials import Trials

Indices = Sequence[int]

# In training mode these look at other samples or draw random numbers, which is known and no fault of the loss.
_ALWAYS_EVALUATING = (_BatchNorm, _DropoutNd, nn.MultiheadAttention, nn.RNNBase)
_TF32_EPSILON = 2.0**-10
QUANTIZER_SWITCH = "fake_quant_enabled"  # a buffer of torch.ao's FakeQuantize


class NoAnswer(Exception):
    """The samples or the loss do not allow a comparison."""


@dataclass(frozen=True)
class PassKind:
    """The conditions of a pass. A loss may run under only some of them."""

    training: bool = False
    gradients: bool = False
    autocast: bool = False


class Samples:
    """A few training samples, from all over the data, of which any rows make a batch."""

    def __init__(self, trials: Trials, first: int, count: int) -> None:
        self._trials = trials
        self._batches = Batches(trials.examples, trials.options.seed, True, trials.collate)
        self._positions = range(first, first + count)
        self._collated = None
        # Where a whole batch is augmented at once, as by mixup or masking, a sample would differ from batch to batch.
        with trials.isolated():
            if self._is_collated_at_random():
                self._collated = self._batches[self._positions]
                _require_row_for_each_sample(self._collated, count)

    def _is_collated_at_random(self) -> bool:
        batches = self._batches
        if batches.collate is None:
            return hasattr(resolve_subsets(batches.dataset, torch.arange(1).numpy())[0], "get_batch")
        samples = Batches(batches.dataset, batches.seed, True, list)[self._positions[:2]]
        generators = [*GLOBAL_GENERATORS, *owned_generators(batches.collate)]
        before = random_state(generators)
        batches.collate(samples)
        return random_state(generators) != before

    def batch(self, rows: Indices) -> Any:
        if self._collated is None:
            batch = self._batches[tuple(self._positions[row] for row in rows)]
        else:
            batch = map_tensors(self._collated, lambda tensor: tensor[list(rows)])
        return self._trials.device.move(batch)


def _require_row_for_each_sample(batch: Any, samples: int) -> None:
    for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
        if not (leaf is None or (isinstance(leaf, Tensor) and leaf.shape[:1] == (samples,))):
            raise NoAnswer


def random_state(generators: Sequence[Any]) -> list[str]:
    """Return the generators' states in a form that can be compared."""
    leaves = tree_leaves(get_states(generators))
    return [str(leaf.tolist() if hasattr(leaf, "tolist") else leaf) for leaf in leaves]


@contextmanager
def trial_pass(trials: Trials, kind: PassKind, arithmetic: Arithmetic) -> Iterator[None]:
    """Set the conditions for one call of the loss, and undo all that it does. Enter `arithmetic` around the call."""
    model = trials.model
    training = {
        module
        for module in model.modules()
        if kind.training and module.training and not isinstance(module, _ALWAYS_EVALUATING)
    }
    if trials.device.torch_device.type == "xla" or torch.backends.cuda.matmul.fp32_precision == "tf32":
        arithmetic.epsilon = _TF32_EPSILON
    uses_cudnn = torch.backends.cudnn.enabled
    with (
        trials.isolated(training),
        nullcontext() if trials.sharded else UndoWrites(model.parameters()),
        torch.set_grad_enabled(kind.gradients),
        trials.autocast() if kind.autocast else nullcontext(),
    ):
        _turn_off_batch_statistics(model)
        torch.backends.cudnn.enabled = False  # its float32 kernels may round to TF32
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = uses_cudnn


def _turn_off_batch_statistics(model: nn.Module) -> None:
    """Stop the layers of torch that take statistics from the batch in evaluation mode too."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.running_mean is None:
            like = module.weight if module.affine else next(model.parameters())
            module.running_mean = torch.zeros(module.num_features, dtype=like.dtype, device=like.device)
            module.running_var = torch.ones_like(module.running_mean)
        if isinstance(quantizes := getattr(module, QUANTIZER_SWITCH, None), Tensor):
            setattr(module, QUANTIZER_SWITCH, torch.zeros_like(quantizes))


def two_parts(rows: Indices) -> tuple[Indices, Indices]:
    """Split the rows of a batch in two parts. The first is small, so that it is likely to differ from the whole."""
    middle = min(2, len(rows) // 2)
    return rows[:middle], rows[middle:]
