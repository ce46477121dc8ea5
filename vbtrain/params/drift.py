"""Checksums of the weights, which show an edit that left no other trace, and replicas that have parted."""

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
from vbtrain.params.layout import ALIGN, Slot

log = logging.getLogger(__name__)

_UNTRAINED_BYTES_PER_STEP = 2 << 20  # of the untrained parameters, about this much is compared in each step, in turn
_RELATIVE_TOLERANCE = 1e-5  # of a tensor's norm


class WeightChecksums:
    """The checksums of some spans of the flat weights, as they are now."""

    def __init__(self, weights: Tensor, spans: Sequence[slice]) -> None:
        self._weights = weights
        self._spans = spans
        self._blocks = [block_checksums(weights[span]) for span in spans]

    def digest(self) -> int:
        return int(sum(blocks.sum() for blocks in self._blocks))

    def changed_parameters(self, slots: Sequence[Slot]) -> list[str]:
        """The parameters that have changed since. The seal is then of their new values."""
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
    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._subset = 0
        self._warned = False

    def record(self, stats: StepStats, part: str, digest: int, untrained: Mapping[str, Tensor]) -> None:
        """Workers that name the same `part` of the trained weights must have the same digest."""
        tensors = list(untrained.values())
        subsets = max(1, min(len(tensors), sum(tensor.nbytes for tensor in tensors) // _UNTRAINED_BYTES_PER_STEP))
        self._subset = (self._subset + 1) % subsets
        stats.checksums[part] = [digest]
        if tensors:
            stats.checksums[f"untrained/{self._subset}"] = [sum(checksums(tensors[self._subset :: subsets]))]

    def compare(self, stats: StepStats, parameters: Mapping[str, Tensor], exact: bool) -> None:
        """All workers call this with the same statistics."""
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
    values = tensor.detach().double()
    return [float(values.norm()), float(values.sum()), float(values.abs().sum())]


def _close(reference: Sequence[float], other: Sequence[float]) -> bool:
    return all(abs(a - b) <= _RELATIVE_TOLERANCE * reference[1] for a, b in zip(reference[1:], other[1:], strict=True))
