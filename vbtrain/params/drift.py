"""Checksum the weights, to detect edits that leave no other trace and replicas that have diverged."""

import bisect
import logging
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device, Reading
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.bits import block_checksums, checksums, device_checksums, total
from vbtrain.params.layout import ALIGN, Slot, as_real

log = logging.getLogger(__name__)

_UNTRAINED_BYTES_PER_STEP = 2 << 20  # each step compares about this much of the untrained parameters, in rotation
_RELATIVE_TOLERANCE = 1e-5  # differences up to this fraction of a tensor's norm count as rounding


class WeightChecksums:
    """Records block checksums of some spans of the flat weights."""

    def __init__(self, weights: Tensor, spans: Sequence[slice], device: Device) -> None:
        self._weights = weights
        self._spans = spans
        self._device = device
        self._blocks = [block_checksums(weights[span]) for span in spans]

    def digest(self) -> Reading:
        """Queue the sum of the recorded checksums to be read."""
        return self._device.read_later(total(self._blocks))

    def compare(self, slots: Sequence[Slot]) -> Callable[[], list[str]]:
        """Record the checksums again. The function that this returns names the parameters whose checksums changed."""
        before = self._blocks
        self._blocks = [block_checksums(self._weights[span]) for span in self._spans]
        changed = [old != new for old, new in zip(before, self._blocks, strict=True)]
        count = self._device.read_later(total(changed))
        return lambda: self._names(changed, slots) if count() else []

    def _names(self, changed: Sequence[Tensor], slots: Sequence[Slot]) -> list[str]:
        """Return the names of the slots that hold the blocks in these masks."""
        starts = [
            span.start + ALIGN * block
            for span, mask in zip(self._spans, changed, strict=True)
            for block in mask.nonzero()[:, 0].tolist()
        ]
        return [
            slot.name
            for slot in slots
            if bisect.bisect_left(starts, slot.span.start) < bisect.bisect_left(starts, slot.span.stop)
        ]


class DriftCheck:
    """Checks that all workers still have the same parameter values."""

    def __init__(self, group: WorkerGroup, device: Device) -> None:
        self._group = group
        self._device = device
        self._subset = 0
        self._warned = False

    def measure(self, digests: Mapping[str, Reading], untrained: Mapping[str, Tensor]) -> None:
        """Take the digests of parts of the trained weights, and queue a checksum of some untrained ones to be read.

        Workers that name the same part must have the same digest.
        """
        self._readings = dict(digests)
        if tensors := list(untrained.values()):
            subsets = max(1, min(len(tensors), sum(each.nbytes for each in tensors) // _UNTRAINED_BYTES_PER_STEP))
            self._subset = (self._subset + 1) % subsets
            checksum = device_checksums(tensors[self._subset :: subsets]).sum()
            self._readings[f"untrained/{self._subset}"] = self._device.read_later(checksum)

    def report(self, stats: StepStats) -> None:
        for part, read in self._readings.items():
            stats.checksums[part] = [int(read())]

    def compare(self, stats: StepStats, parameters: Mapping[str, Tensor], exact: bool) -> None:
        """If the workers' checksums differ, find the parameters that differ and raise UsageError.

        Outside exact mode, a difference as small as rounding only causes a warning and ends the checks. All workers
        must call this with the same statistics.
        """
        if self._warned or all(len(values) == 1 for values in stats.checksums.values()):
            return
        summaries = {name: [*checksums([tensor]), *_summary_statistics(tensor)] for name, tensor in parameters.items()}
        first, *others = self._group.gather(summaries)
        pairs = [
            (name, reference, other[name]) for name, reference in first.items() for other in others if name in other
        ]
        differing = dict.fromkeys(name for name, reference, other in pairs if reference[0] != other[0])
        diverged = dict.fromkeys(
            name for name, reference, other in pairs if name in differing and not _close(reference, other)
        )
        if diverged or (exact and differing):
            raise UsageError(
                f"The workers no longer have the same values in the parameter {listed(diverged or differing)}. "
                "Something other than the engine has changed it, and not in the same way on every worker. Make the "
                "same change on every worker, and give the engine every optimizer."
            )
        if differing:
            self._warned = True
            log.warning(
                f"The workers' values of the parameter {listed(differing)} differ by rounding, as happens on different "
                "kinds of processor. They are not compared again. A resume starts all workers from the first worker's "
                "values."
            )


def _summary_statistics(tensor: Tensor) -> list[float]:
    """Return the tensor's norm, sum and sum of absolute values."""
    values = as_real(tensor.detach()).double()
    return [float(values.norm()), float(values.sum()), float(values.abs().sum())]


def _close(reference: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether two summaries, each a checksum followed by `_summary_statistics`, differ only by rounding."""
    return all(abs(a - b) <= _RELATIVE_TOLERANCE * reference[1] for a, b in zip(reference[1:], other[1:], strict=True))
