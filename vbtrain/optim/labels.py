"""Convert an optimizer's state for one parameter to and from checkpoint entries.

The entries are labelled `moment/<key>/<name>`, `tensor/<key>/<name>` and `json/<key>/<name>`.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from vbtrain.checkpoint import jsonable
from vbtrain.comm.communicator import as_tensor
from vbtrain.params.base import ParamShard

COUNTERS = ("step", "eta", "mu", "mu_product")


def is_moment(like: Tensor, key: str, value: object) -> bool:
    """Return whether an entry of the optimizer's state has one value for each element of `like`."""
    return isinstance(value, Tensor) and value.shape == like.shape and key not in COUNTERS


def write_labels(shard: ParamShard, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the checkpoint entries for one shard's optimizer state.

    Entries other than moments are written only by the shard that has the parameter's first element.
    """
    name = shard.slot.name
    labelled = {}
    for key, value in values.items():
        if is_moment(shard.master, key, value):
            labelled[f"moment/{key}/{name}"] = shard.for_saving(value)
        elif not shard.start and isinstance(value, Tensor):
            labelled[f"tensor/{key}/{name}"] = value
        elif not shard.start:
            labelled[f"json/{key}/{name}"] = as_tensor(json.dumps(jsonable.encode(value)).encode())
    return labelled


def labels_by_parameter(labels: Iterable[str]) -> dict[str, list[str]]:
    """Group the labels of optimizer state by parameter name, and ignore all other labels."""
    found = defaultdict(list)
    for label in labels:
        if label.startswith(("moment/", "tensor/", "json/")):
            found[label.split("/", 2)[2]].append(label)
    return found


def read_labels(state: Mapping[str, Any], labels: Iterable[str]) -> tuple[dict[str, Any], set[str]]:
    """Return one parameter's optimizer state, and the keys in it that are moments."""
    values = {}
    moments = set()
    for label in labels:
        kind, key, _ = label.split("/", 2)
        values[key] = jsonable.decode(json.loads(state[label].numpy().tobytes())) if kind == "json" else state[label]
        if kind == "moment":
            moments.add(key)
    return values, moments
