"""An optimizer's state in a checkpoint, by parameter: `moment/<key>/<name>`, `tensor/...` and `json/...`."""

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
    """Whether an entry of the optimizer's state has one value for each element."""
    return isinstance(value, Tensor) and value.shape == like.shape and key not in COUNTERS


def write_labels(shard: ParamShard, values: Mapping[str, Any]) -> dict[str, Any]:
    """What is not a moment is written by the shard that has the parameter's first element."""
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
    found = defaultdict(list)
    for label in labels:
        if label.startswith(("moment/", "tensor/", "json/")):
            found[label.split("/", 2)[2]].append(label)
    return found


def read_labels(state: Mapping[str, Any], labels: Iterable[str]) -> tuple[dict[str, Any], set[str]]:
    """One parameter's state, and which of its keys are moments."""
    values = {}
    moments = set()
    for label in labels:
        kind, key, _ = label.split("/", 2)
        values[key] = jsonable.decode(json.loads(state[label].numpy().tobytes())) if kind == "json" else state[label]
        if kind == "moment":
            moments.add(key)
    return values, moments
