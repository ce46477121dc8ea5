"""Frozen weights that checkpoints leave out, as the program that resumes loads them again."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.names import listed, unwrapped
from vbtrain.params.base import Weights
from vbtrain.params.bits import bits


class BaseWeights:
    """The parameters that were frozen at the start, for as long as they keep their values."""

    def __init__(self, model: nn.Module, leave_out: bool, params: Weights | None = None) -> None:
        self._model, self._params, self._first = model, params, dict[str, int]()
        if leave_out:
            self._first = self._checksums(lambda _, each: not each.requires_grad)

    def _checksums(self, wanted: Callable[[str, Tensor], bool]) -> dict[str, int]:
        """All workers call this, as each may hold only a part."""
        named = ((unwrapped(name), each) for name, each in self._model.named_parameters(remove_duplicate=False))
        chosen, params = {name: each for name, each in named if wanted(name, each)}, self._params
        sums = [_checksum(params.local(each) if params else each) for each in chosen.values()]
        return {
            name: n % 2**64 for name, n in zip(chosen, params.sum_over_shards(sums) if params else sums, strict=True)
        }

    def unchanged(self) -> dict[str, int]:
        """With their checksums."""
        now = self._checksums(lambda name, each: name in self._first and not each.requires_grad) if self._first else {}
        return {name: checksum for name, checksum in now.items() if checksum == self._first[name]}

    def differing(self, saved: Mapping[str, int]) -> list[str]:
        now = self._checksums(lambda name, _: name in saved) if saved else {}
        return [name for name in saved if now.get(name) != saved[name]]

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
