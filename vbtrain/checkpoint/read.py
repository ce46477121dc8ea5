"""Read a checkpoint one tensor at a time, whatever the layout that wrote it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.memory import MemoryCheckpoint, MemoryPart
from vbtrain.checkpoint.migrate import migrate_state, stored_tensor_names
from vbtrain.checkpoint.slices import join_slices
from vbtrain.checkpoint.tensorfile import TensorFile


class Reader(Mapping[str, Tensor]):
    """Maps names to a checkpoint's tensors, which are loaded on access.

    For a tensor that was saved per replica, it gives that of `replica`, or the mean over replicas if that is None.
    """

    def __init__(self, manifest: Manifest, replica: int | None = None) -> None:
        self._manifest = manifest
        self._files: dict[str, TensorFile] = {}
        self._stored_names = stored_tensor_names(manifest)
        # For each tensor, the manifest's entries: one for each slice or replica, with the file that holds it.
        self._places = {name: manifest.content["tensors"][stored] for name, stored in self._stored_names.items()}
        if replica is not None:
            start = f"part-{replica:05d}"  # in a bucket, a token follows
            in_file = {
                name: [place for place in places if place["file"].startswith(start)]
                for name, places in self._places.items()
            }
            self._places = {name: places for name, places in in_file.items() if places}
        self.state = migrate_state(manifest.content["states"][replica or 0], manifest.content["per_replica"])

    def __getitem__(self, name: str) -> Tensor:
        places = sorted(self._places[name], key=lambda place: place.get("start", 0))
        first = self._load(name, places[0])
        if "shape" in places[0]:
            rest = [self._load(name, place) for place in places[1:]]
            return join_slices([first, *rest], places[0]["shape"], places[0]["order"])
        if len(places) == 1 or not (first.is_floating_point() or first.is_complex()):
            return first
        total = first.to(torch.promote_types(first.dtype, torch.float64))
        for place in places[1:]:
            other = self._load(name, place)
            if other.shape != first.shape:  # as can happen in a callback's state
                return first
            total += other
        return (total / len(places)).to(first.dtype)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """Return a tensor's shape without loading it, or None if the checkpoint has no such tensor."""
        if name not in self._places:
            return None
        place = self._places[name][0]
        if "shape" in place:
            return tuple(place["shape"])
        return self._open(place).shape(self._stored_names[name])

    def meta(self, name: str) -> Tensor:
        """Return a tensor on the meta device with the stored shape and dtype."""
        dtype = self._load(name, self._places[name][0]).dtype  # this maps the file into memory and reads no values
        return torch.empty(self.shape(name) or (), dtype=dtype, device="meta")

    def _load(self, name: str, place: dict[str, Any]) -> Tensor:
        return self._open(place).tensor(self._stored_names[name])

    def _open(self, place: dict[str, Any]) -> TensorFile | MemoryPart:
        """Return the open file of an entry. Each file is opened once, as opening parses the whole header."""
        name = place["file"]
        if isinstance(self._manifest, MemoryCheckpoint):
            return self._manifest.parts[name]
        if name not in self._files:
            self._files[name] = TensorFile(self._manifest.part(name))
        return self._files[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
