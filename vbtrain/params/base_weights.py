"""Track the frozen weights that checkpoints leave out, because the program that resumes loads them again."""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError
from vbtrain.names import listed, unwrapped
from vbtrain.params.bits import bits
from vbtrain.params.dtensor import is_sharded, local_shard


class BaseWeights:
    """The parameters that were frozen at the start, for as long as they keep their values.

    If the model is sharded over `group`, all workers must call each method.
    """

    def __init__(self, model: nn.Module, leave_out: bool, group: WorkerGroup | None = None) -> None:
        self._model = model
        self._group = group
        self._initial_here = self._local_checksums(self._frozen_names()) if leave_out else {}
        self._initial = self._summed(self._initial_here)

    def _parameters(self) -> dict[str, Tensor]:
        return {unwrapped(name): parameter for name, parameter in self._model.named_parameters(remove_duplicate=False)}

    def _frozen_names(self) -> set[str]:
        return {name for name, parameter in self._parameters().items() if not parameter.requires_grad}

    def _checksums(self, names: Collection[str]) -> dict[str, int]:
        """Return the checksum of each of these parameters that the model has, summed over its shards."""
        return self._summed(self._local_checksums(names))

    def _local_checksums(self, names: Collection[str]) -> dict[str, int]:
        parameters = self._parameters()
        return {name: _checksum(local_shard(parameters[name])) for name in parameters if name in names}

    def _summed(self, local: Mapping[str, int]) -> dict[str, int]:
        parameters = self._parameters()
        checksums = list(local.values())
        sharded = next((parameters[name] for name in local if is_sharded(parameters[name])), None)
        if self._group and sharded is not None:
            shards = sharded.device_mesh.size()  # type: ignore[attr-defined]
            checksums = [sum(terms) for terms in zip(*self._group.gather(checksums)[:shards], strict=True)]
        return {name: checksum % 2**64 for name, checksum in zip(local, checksums, strict=True)}

    def unchanged(self) -> dict[str, int]:
        """Return the checksums of the parameters that are still frozen, and still have their first values."""
        here = self._local_checksums(self._initial.keys() & self._frozen_names()) if self._initial else {}
        if self._group and self._group.lost.is_set() and here.items() <= self._initial_here.items():
            return {name: self._initial[name] for name in here}  # each surviving shard can answer only for itself
        current = self._summed(here)
        return {name: checksum for name, checksum in current.items() if checksum == self._initial[name]}

    def differing(self, saved: Mapping[str, int]) -> list[str]:
        """Return the names in `saved` whose parameters are missing, or have another checksum."""
        current = self._checksums(saved) if saved else {}
        return [name for name in saved if current.get(name) != saved[name]]

    def require(self, saved: Mapping[str, int]) -> None:
        """Refuse a state that was trained on another base."""
        if other := self.differing(saved):
            raise InputError(
                f"The checkpoint holds only what was trained, and the frozen weight {listed(other)} is no longer the "
                "one that it was trained on. Load the same base model, in the same `frozen_dtype`."
            )


def _checksum(tensor: Tensor) -> int:
    tensor = tensor.cpu() if tensor.device.type == "xla" else tensor
    return sum(int(piece.sum()) for piece in bits(tensor).reshape(-1).split(1 << 22))
