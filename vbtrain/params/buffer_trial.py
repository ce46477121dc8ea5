"""Test whether a changing buffer without a rule may move by the mean of the micro-batches' changes.

The Trainer finds rules before the first step. In a user's own loop the engine cannot call the model, so the first step
that cuts its batch and changes such a buffer is tried again, after three passes that count for nothing: one on a
micro-batch, and one on each of its halves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.devices.base import Device
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.buffers import Buffers
from vbtrain.params.layout import as_real
from vbtrain.params.merging import BufferSample, merge
from vbtrain.params.model_buffers import find_buffers
from vbtrain.params.observer import Observer
from vbtrain.schedule.order import Positions

_TOLERANCE = 0.05  # as a share of the change; 16-bit arithmetic stays below it, and a wrong rule is far above


class BufferTrial(Observer):
    """Plans the trial passes and judges them. It must observe a pass before `buffers` undoes that pass's changes."""

    def __init__(self, model: nn.Module, buffers: Buffers, device: Device) -> None:
        self._model = model
        self._buffers = buffers
        self._device = device
        self._all = find_buffers(model, {})
        self._tried: set[str] = set()
        self._due: list[str] = []  # the buffers that the next plan tries
        self._planned: list[str] = []
        self._changing_key: tuple[int, ...] | None = None  # of this worker's micro-batch that has changed one of them
        self._sizes: list[int] = []
        self._is_cut = False
        self._paused: list[nn.Module] = []

    def plan(
        self, micro_batches: Sequence[tuple[tuple[int, ...], Positions]], is_cut: bool, spare: Positions
    ) -> list[Positions]:
        """Return the samples of the passes that must come before this worker's `micro_batches`.

        `spare` are the samples to use if none of those will do.
        """
        self._is_cut = is_cut
        self._planned = self._due
        own = dict(micro_batches).get(self._changing_key, ()) if self._changing_key else ()
        whole = own if len(own) > 1 else spare
        half = len(whole) // 2
        passes = [whole, whole[:half], whole[half:]] if self._planned and half else []
        self._sizes = list(map(len, passes))
        return passes

    def begin_step(self, stats: StepStats) -> None:
        self._results: list[dict[str, Tensor | None]] = []
        self._is_random = False
        if self._sizes:  # these layers would make the halves differ from the whole
            owners = {self._all[name].module for name in self._planned}
            layers = [module for module in self._model.modules() if isinstance(module, _DropoutNd | _BatchNorm)]
            self._paused = [layer for layer in layers if layer.training and layer not in owners]
            for layer in self._paused:
                layer.training = False
            self._before = self._values()

    def _values(self) -> dict[str, Tensor | None]:
        tensors = {name: self._all[name].current for name in self._planned}
        return {name: None if tensor is None else tensor.detach().clone() for name, tensor in tensors.items()}

    def end_micro_batch(self, key: tuple[int, ...], samples: int) -> None:
        if len(self._results) < len(self._sizes):
            self._results.append(self._values())
            self._is_random |= any(map(_has_drawn, {torch.default_generator, self._device.generator}))
        if len(self._results) == len(self._sizes):
            self.rollback()

    def rollback(self) -> None:
        while self._paused:
            self._paused.pop().training = True

    def report(self, stats: StepStats) -> None:
        self.rollback()
        if not self._planned:
            changed = self._buffers.changed_without_rule()
            if self._is_cut and (untried := [name for name in changed if name not in self._tried]):
                self._changing_key = changed[untried[0]]
                stats.add_finding(Finding.UNTRIED, untried)
                stats.retry(Retry.BUFFER)
        elif len(self._results) == len(self._sizes) > 0:
            verdicts = {name: self._mean_fits(name) for name in self._planned}
            stats.add_finding(Finding.MEAN_FITS, [name for name in verdicts if verdicts[name]])
            if not self._is_random:
                stats.add_finding(Finding.MEAN_IS_WRONG, [name for name in verdicts if verdicts[name] is False])

    def _mean_fits(self, name: str) -> bool | None:
        """Return whether the halves' mean change is that of the whole, or None if no trial has changed the buffer."""
        before = self._before[name]
        whole, *halves = (result[name] for result in self._results)
        parts = enumerate(zip(self._sizes[1:], halves, strict=True))
        changed = [
            BufferSample((n,), size, half) for n, (size, half) in parts if half is not None and not _equal(before, half)
        ]
        if whole is None or not changed:
            return None if _equal(before, whole) else False
        if len({part.values.shape for part in changed} | {whole.shape}) > 1:
            return False
        merged = _wide(merge(name, "mean", before, changed, self._sizes[0]))
        origin = _wide(before).nan_to_num(0, 0, 0) if before is not None and before.shape == whole.shape else 0
        change = max(float((_wide(each) - origin).nan_to_num(0, 0, 0).norm()) for each in (whole, changed[0].values))
        rounding = 8 * torch.finfo(whole.dtype).eps if as_real(whole).is_floating_point() else 0
        differs = ~torch.isclose(merged, _wide(whole), rtol=rounding, atol=0, equal_nan=True)
        return bool((merged - _wide(whole))[differs].norm() <= _TOLERANCE * change)

    def review(self, stats: StepStats) -> None:
        if names := stats.names_with(Finding.MEAN_IS_WRONG):
            raise UsageError(
                f"The buffer {listed(names)} changes in training, the batch is split into micro-batches, and the mean "
                "of their changes is not the change that the whole batch makes. Name its rule in the engine's "
                "`buffers` or in `model.buffers`: `sum` for a counter, `min` or `max` for an extreme, `first`, or "
                "`mean` to accept it. If it is a cache, register it with persistent=False."
            )
        if self._planned and not stats.redo:
            self._buffers.add_rules(dict.fromkeys(stats.names_with(Finding.MEAN_FITS), "mean"))
            self._tried.update(self._planned)
            self._due = []
            self._changing_key = None
        self._due = stats.names_with(Finding.UNTRIED) or self._due


def _has_drawn(generator: torch.Generator) -> bool:
    """Return whether a generator has been used since it was seeded, which it is before every pass."""
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return not fresh.get_state().equal(generator.get_state())


def _wide(tensor: Tensor) -> Tensor:
    return as_real(tensor).double()


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and torch.allclose(_wide(first), _wide(second), rtol=0, atol=0, equal_nan=True)
