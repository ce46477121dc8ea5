"""Convert the sources of batch sizes to and from JSON."""

from dataclasses import asdict
from typing import Any

import numpy as np

from vbtrain.schedule.adaptive import Adaptive, Given, PerWorker, Timed
from vbtrain.schedule.trace import Trace

BatchSizeSource = Trace | Adaptive | Timed | PerWorker | Given
_DYNAMIC_SOURCES = {kind.__name__: kind for kind in (Adaptive, Timed, PerWorker, Given)}


def pack_source(batches: BatchSizeSource) -> dict[str, Any]:
    """Return the source as a JSON-compatible dict. A trace is run-length encoded."""
    if not isinstance(batches, Trace):
        return {"kind": type(batches).__name__, **asdict(batches)}
    starts = np.flatnonzero(np.diff(batches.sizes, prepend=0))
    runs = {"sizes": batches.sizes[starts].tolist(), "steps": np.diff(starts, append=batches.rows).tolist()}
    return {
        "kind": "Trace",
        **runs,
        **{key: getattr(batches, key) for key in ("end", "source", "by_samples", "in_tokens")},
    }


def unpack_source(packed: dict[str, Any]) -> BatchSizeSource:
    """Rebuild a source from the result of `pack_source`."""
    fields = {key: value for key, value in packed.items() if key != "kind"}
    if packed["kind"] in _DYNAMIC_SOURCES:
        return _DYNAMIC_SOURCES[packed["kind"]](**fields)
    return Trace(np.repeat(fields.pop("sizes"), fields.pop("steps")), **fields)
