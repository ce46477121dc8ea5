"""Read a checkpoint one tensor at a time, whatever the layout that wrote it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.migrate import migrate_state
from vbtrain.checkpoint.slices import join_slices
from vbtrain.names import unwrapped


class Reader(Mapping[str, Tensor]):
    """A checkpoint's tensors by name. Per-replica ones are those of `replica`, or with None their mean."""

    def __init__(self, manifest: Manifest, replica: int | None = None) -> None:
        self._manifest = manifest
        self._files: dict[str, Any] = {}
        self._stored = {unwrapped(name): name for name in manifest.content["tensors"]}  # format 1 kept the wrappers
        self._places = {name: manifest.content["tensors"][stored] for name, stored in self._stored.items()}
        if replica is not None:
            file = f"part-{replica:05d}.safetensors"
            own = {name: [place for place in places if place["file"] == file] for name, places in self._places.items()}
            self._places = {name: places for name, places in own.items() if places}
        self.state = migrate_state(manifest.content["states"][replica or 0], manifest.content["per_replica"])

    def __getitem__(self, name: str) -> Tensor:
        places = sorted(self._places[name], key=lambda place: place.get("start", 0))
        first = self._load(name, places[0])
        if "shape" in places[0]:
            rest = [self._load(name, place) for place in places[1:]]
            return join_slices([first, *rest], places[0]["shape"], places[0]["order"])
        if len(places) == 1 or not first.is_floating_point():
            return first
        total = first.double()
        for place in places[1:]:
            if (other := self._load(name, place)).shape != first.shape:  # in a callback's state, say
                return first
            total += other
        return (total / len(places)).to(first.dtype)

    def shape(self, name: str) -> tuple[int, ...] | None:
        if name not in self._places:
            return None
        place = self._places[name][0]
        if "shape" in place:
            return tuple(place["shape"])
        return tuple(self._open(place).get_slice(self._stored[name]).get_shape())

    def meta(self, name: str) -> Tensor:
        """A tensor of its shape and type, without its values."""
        dtype = self._load(name, self._places[name][0]).dtype  # mapped, and not read
        return torch.empty(self.shape(name) or (), dtype=dtype, device="meta")

    def _load(self, name: str, place: dict[str, Any]) -> Tensor:
        return self._open(place).get_tensor(self._stored[name])

    def _open(self, place: dict[str, Any]) -> Any:
        """Once for each file, as opening parses the whole header."""
        if (name := place["file"]) not in self._files:
            self._files[name] = safe_open(self._manifest.folder / name, "pt")
        return self._files[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
