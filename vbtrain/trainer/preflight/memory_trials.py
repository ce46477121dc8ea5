"""Measures the memory of a pass with a few small trial passes on the largest sample that can be found."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from vbtrain.data.batches import Batches
from vbtrain.data.generators import GLOBAL_GENERATORS, owned_generators
from vbtrain.devices.base import is_out_of_memory
from vbtrain.nested import tensors_in
from vbtrain.schedule.tokens import TokenIndex
from vbtrain.trainer.preflight.footprint import AllocationRecorder, Footprint
from vbtrain.trainer.preflight.modes import UndoWrites
from vbtrain.trainer.preflight.passes import random_state
from vbtrain.trainer.preflight.trials import Trials

_MOST_LENGTHS = 200_000  # searched for the longest sample
_MOST_SAMPLES_READ = 32  # of data without `lengths`
_SAMPLES_TO_SHOW_VARIATION = 6
_UNSEEN_SIZE_FACTOR = 4  # where sizes vary and are not known, a sample may need this much more than the largest seen


@dataclass
class LargestSample:
    batches: Batches
    position: int
    size: int  # in bytes, as a batch of one
    tokens: int = 0  # its length, if the data has lengths and they vary
    unseen_factor: int = 1


def largest_sample(trials: Trials, dataset: Any) -> LargestSample:
    """Return the longest sample by the data's `lengths`, or else the largest of a few."""
    batches = Batches(dataset, trials.options.seed, True, trials.collate)

    def size_of(position: int) -> int:
        with trials.isolated():
            return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batches[position,]))

    if TokenIndex.possible(dataset):
        lengths = TokenIndex(dataset, batches.order).lengths(range(min(len(dataset), _MOST_LENGTHS)))
        position = int(lengths.argmax())
        return LargestSample(batches, position, size_of(position), int(lengths.max()) if np.ptp(lengths) else 0)
    count = min(len(dataset), _MOST_SAMPLES_READ)
    sizes = [size_of(position) for position in range(min(count, _SAMPLES_TO_SHOW_VARIATION))]
    if len(set(sizes)) == 1:
        return LargestSample(batches, 0, sizes[0])
    sizes += map(size_of, range(len(sizes), count))
    return LargestSample(batches, sizes.index(max(sizes)), max(sizes), unseen_factor=_UNSEEN_SIZE_FACTOR)


@dataclass
class Measurement:
    """What the trial passes have shown."""

    sample: LargestSample
    footprint: Footprint
    depends_on_cut: bool  # a pass draws random numbers, changes the model, or takes statistics over its samples

    def memory(self, samples: int, batch_copies: int = 1) -> float:
        """Return the bytes that a pass on this many samples may need, with so many batches in memory."""
        samples *= self.sample.unseen_factor
        return self.footprint.peak(samples) + batch_copies * samples * self.sample.size


def measure(trials: Trials, sample: LargestSample, budget: float, training: bool = True) -> Measurement:
    """Try passes on 1, 2 and 3 copies of the sample, each only if the one before shows that it fits the `budget`.

    A sharded model is tried without gradients, and on 2 and 3 samples whatever the budget, since all workers must make
    the same passes.
    """
    has_batch_norm = any(isinstance(module, _BatchNorm) and module.training for module in trials.model.modules())
    depends_on_cut = has_batch_norm or _collates_at_random(trials, sample)
    recorders: list[AllocationRecorder] = []
    for samples in (2, 3) if has_batch_norm or trials.sharded else (1, 2, 3):
        if recorders and not trials.sharded and _footprint(recorders, False).peak(samples) > budget:
            break
        recorder = AllocationRecorder(samples)
        try:
            depends_on_cut |= _try_pass(trials, sample, recorder, training)
        except Exception as error:
            if recorders and is_out_of_memory(error):
                break
            if samples > 1 or is_out_of_memory(error):  # many a loss cannot take a single sample
                raise
        else:
            recorders.append(recorder)
    return Measurement(sample, _footprint(recorders, keeps_all=training and trials.sharded), depends_on_cut)


def _footprint(recorders: list[AllocationRecorder], keeps_all: bool) -> Footprint:
    return Footprint(recorders[-1], recorders[-2] if len(recorders) > 1 else None, keeps_all)


def _try_pass(trials: Trials, sample: LargestSample, recorder: AllocationRecorder, training: bool) -> bool:
    """Record one pass and undo it. Return whether it shows that the result depends on how a batch is cut."""
    model = trials.model
    in_training_mode = {module for module in model.modules() if module.training and training}
    with (
        trials.isolated(in_training_mode),
        nullcontext() if trials.sharded else UndoWrites(model.parameters()),
        torch.set_grad_enabled(training and not trials.sharded),
    ):
        batch = trials.device.move(sample.batches[(sample.position,) * recorder.samples])
        trials.device.seed(trials.options.seed)
        before = _changeable_state(trials)
        with recorder:
            with trials.autocast():
                result = trials.loss(model, batch)
            takes_whole_batch = not isinstance(result, tuple | list)
            _backward(trials, tensors_in(result.tensors if takes_whole_batch else result[0]))
        return takes_whole_batch or _changeable_state(trials) != before


def _backward(trials: Trials, outputs: list[Tensor]) -> None:
    """Compute the gradients, without putting them in `.grad`, where the engine would take them."""
    outputs = [output for output in outputs if output.requires_grad]
    trained = [parameter for parameter in trials.model.parameters() if parameter.requires_grad]
    if outputs:
        with suppress(RuntimeError):  # reentrant checkpointing allows only `backward`; the forward pass must do then
            torch.autograd.grad(outputs, trained, list(map(torch.ones_like, outputs)), allow_unused=True)


def _changeable_state(trials: Trials) -> list[Any]:
    """Return a value that changes when a random number is drawn, or a buffer is written to or replaced."""
    buffers = [(buffer.data_ptr(), buffer._version) for buffer in trials.model.buffers()]  # noqa: SLF001
    return [random_state(trials.generators), buffers]


def _collates_at_random(trials: Trials, sample: LargestSample) -> bool:
    if trials.collate is None:
        return False
    generators = [*GLOBAL_GENERATORS, *owned_generators(trials.collate)]
    with trials.isolated():
        samples = Batches(sample.batches.dataset, trials.options.seed, True, list)[range(2)]
        before = random_state(generators)
        trials.collate(samples)
        return random_state(generators) != before
