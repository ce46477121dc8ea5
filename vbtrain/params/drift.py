"""Checksum the weights, to detect edits that leave no other trace and replicas that have diverged."""

import bisect
import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.stats import StepStats
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.bits import block_checksums, checksums
from vbtrain.params.layout import ALIGN, Slot, as_real

log = logging.getLogger(__name__)

_UNTRAINED_BYTES_PER_STEP = 2 << 20  # each step compares about this much of the untrained parameters, in rotation
_RELATIVE_TOLERANCE = 1e-5  # differences up to this fraction of a tensor's norm count as rounding


class WeightChecksums:
    """Records block checksums of some spans of the flat weights."""

    def __init__(self, weights: Tensor, spans: Sequence[slice]) -> None:
        self._weights = weights
        self._spans = spans
        self._blocks = [block_checksums(weights[span]) for span in spans]

    def digest(self) -> int:
        """Return the sum of the recorded checksums."""
        return int(sum(blocks.sum() for blocks in self._blocks))

    def changed_parameters(self, slots: Sequence[Slot]) -> list[str]:
        """Record the checksums again, and return the names of the parameters whose checksums have changed."""
        before = self._blocks
        self._blocks = [block_checksums(self._weights[span]) for span in self._spans]
        if all(map(torch.equal, before, self._blocks)):
            return []
        starts = [
            span.start + ALIGN * block
            for span, old, new in zip(self._spans, before, self._blocks, strict=True)
            for block in (old != new).nonzero()[:, 0].tolist()
        ]
        return [
            slot.name
            for slot in slots
            if bisect.bisect_left(starts, slot.span.start) < bisect.bisect_left(starts, slot.span.stop)
        ]


class DriftCheck:
    """Checks that all workers still have the same parameter values."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._subset = 0
        self._warned = False

    def record(self, stats: StepStats, part: str, digest: int, untrained: Mapping[str, Tensor]) -> None:
        """Add to `stats` the digest of a `part` of the trained weights, and a checksum of some untrained ones.

        Workers that name the same `part` must have the same digest.
        """
        tensors = list(untrained.values())
        subsets = max(1, min(len(tensors), sum(tensor.nbytes for tensor in tensors) // _UNTRAINED_BYTES_PER_STEP))
        self._subset = (self._subset + 1) % subsets
        stats.checksums[part] = [digest]
        if tensors:
            stats.checksums[f"untrained/{self._subset}"] = [sum(checksums(tensors[self._subset :: subsets]))]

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
                "Something beside the engine has changed it, and not alike on all. Make the same change on every "
                "worker, and give the engine every optimizer."
            )
        if differing:
            self._warned = True
            log.warning(
                f"The workers' values of the parameter {listed(differing)} differ by rounding, as on unlike "
                "processors. They are not compared again. A resume starts all from the first worker's."
            )


def _summary_statistics(tensor: Tensor) -> list[float]:
    """Return the tensor's norm, sum and sum of absolute values."""
    values = as_real(tensor.detach()).double()
    return [float(values.norm()), float(values.sum()), float(values.abs().sum())]


def _close(reference: Sequence[float], other: Sequence[float]) -> bool:
    """Return whether two summaries, each a checksum followed by `_summary_statistics`, differ only by rounding."""
    return all(abs(a - b) <= _RELATIVE_TOLERANCE * reference[1] for a, b in zip(reference[1:], other[1:], strict=True))
