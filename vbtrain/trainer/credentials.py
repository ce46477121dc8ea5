"""Describes a worker's data and loss, so that an elastic run or a swarm can turn away one that differs."""

import math
import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from vbtrain.comm.stats import StepStats
from vbtrain.data.copies import Sketch, sketch, spread
from vbtrain.devices.base import is_out_of_memory
from vbtrain.dtypes import low_precision_dtype
from vbtrain.membership.admission import Credentials
from vbtrain.params.bits import checksums
from vbtrain.trainer.evaluator import add_result
from vbtrain.trainer.preflight.trials import Trials

_SAMPLES = 64  # read from each data set; they include those that the workers of a group compare later
_PROBE_SAMPLES = 4
# How far another processor's numbers may be off, as a share of their size.
_DATA_TOLERANCE = 2e-6
_LOSS_TOLERANCE = 1e-3
_LOW_PRECISION_LOSS_TOLERANCE = 2e-2


def make_credentials(trials: Trials, val: Any, code: Mapping[str, str]) -> Credentials:
    """Describe the code, the data and the loss. `code` has the SHA-256 of each of the user's files, by path."""
    credentials = Credentials()
    for name in set(map(os.path.basename, code)):  # the files may be in other folders on other nodes
        digests = sorted(digest[:12] for path, digest in code.items() if os.path.basename(path) == name)
        credentials.add({f"the hash of {name}": " and ".join(digests)})
    if trials.examples is not None:
        _add_data(credentials, "training", trials, trials.examples)
        if not trials.sharded:
            _add_probe(credentials, trials)
    credentials.add({"the validation set": "missing" if val is None else "there"})
    if val is not None:
        _add_data(credentials, "validation", trials, val)
    if trials.options.exact:
        credentials.add({"torch's version": str(torch.__version__), "the hardware": trials.device.hardware})
    return credentials


def _add_data(credentials: Credentials, split: str, trials: Trials, dataset: Any) -> None:
    """Add a data set's size, and a summary of some samples. Fields that differ between two reads are left out."""
    credentials.add({f"the size of the {split} set": len(dataset)})
    batches = trials.batches(dataset)
    indices = spread(len(dataset), _SAMPLES)
    try:
        with trials.keeping_random_state():
            first, second = ([sketch(batches.sample(index, seed=index)) for index in indices] for _ in range(2))
    except Exception as error:
        credentials.add({f"the result of reading the {split} set": type(error).__name__})
        return
    credentials.add({f"the result of reading the {split} set": "success"})
    pairs = zip(first, second, strict=True)
    unrepeatable = {path for one, other in pairs for path in one if repr(one[path]) != repr(other.get(path))}
    checksum, total, size = _summarize(first, unrepeatable)
    credentials.add({f"a checksum of the {split} set's labels and texts": f"{checksum:08x}"})
    credentials.measures[f"the values of the {split} set's samples"] = [total, size * _DATA_TOLERANCE]


def _summarize(sketches: list[Sketch], ignored: set[str]) -> tuple[int, float, float]:
    """Return a checksum of all but the floats, a sum of the floats that depends on their order, and its size."""
    checksum = 0
    floats: list[float] = []
    for brief in sketches:
        for path in sorted(brief.keys() - ignored):
            value = brief[path]
            if isinstance(value, list):
                floats += filter(math.isfinite, value)
            else:
                checksum = zlib.crc32(str(value).encode(), checksum)
    terms = [value * math.sin(number + 1) for number, value in enumerate(floats)]
    return checksum, math.fsum(terms), math.fsum(map(abs, terms))


def _add_probe(credentials: Credentials, trials: Trials) -> None:
    """Add the loss of the first few samples. It is compared only among workers that have the same weights."""
    options = trials.options
    positions = range(min(len(trials.examples), _PROBE_SAMPLES, max(2, options.micro)))
    try:
        first, second = (_loss_of(trials, positions) for _ in range(2))
    except Exception as error:  # the loss may need gradients or training mode, and then it fails alike on all
        if not is_out_of_memory(error):
            credentials.add({"the result of a probe batch": type(error).__name__})
        return
    credentials.add({"the result of a probe batch": "a loss"})
    if first == second and math.isfinite(first):
        tolerance = _LOW_PRECISION_LOSS_TOLERANCE if low_precision_dtype(options.precision) else _LOSS_TOLERANCE
        tensors = [tensor for tensor in trials.model.state_dict().values() if isinstance(tensor, torch.Tensor)]
        weights = sum(checksums([tensor for tensor in tensors if tensor.layout == torch.strided])) % 2**64
        credentials.probes[f"{weights:x}/{len(positions)}"] = [first, 0.0 if options.exact else abs(first) * tolerance]


def _loss_of(trials: Trials, positions: range) -> float:
    stats = StepStats()
    with trials.isolated(), trials.autocast():
        add_result(stats, trials.call_loss(trials.examples, positions), trials.device)
    return stats.means().get("loss", math.nan)
