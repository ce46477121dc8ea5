"""Frozen weights that checkpoints leave out, as the program that resumes loads them again."""

from collections.abc import Mapping

from torch import Tensor, nn

from vbtrain.errors import InputError
from vbtrain.names import listed, unwrapped
from vbtrain.params.bits import bits


class BaseWeights:
    """The parameters that were frozen at the start, for as long as they keep their values."""

    def __init__(self, model: nn.Module, leave_out: bool) -> None:
        self._model, self._first = model, dict[str, int]()
        if leave_out:
            self._first = {name: _checksum(each) for name, each in self._parameters().items() if not each.requires_grad}

    def _parameters(self) -> dict[str, Tensor]:
        return {unwrapped(name): each for name, each in self._model.named_parameters(remove_duplicate=False)}

    def unchanged(self) -> dict[str, int]:
        """With their checksums."""
        now = self._parameters() if self._first else {}
        frozen = {name: each for name, each in now.items() if name in self._first and not each.requires_grad}
        return {name: self._first[name] for name, each in frozen.items() if _checksum(each) == self._first[name]}

    def require(self, saved: Mapping[str, int]) -> None:
        """Refuse a state that was trained on another base."""
        now = self._parameters() if saved else {}
        if other := [name for name in saved if name not in now or _checksum(now[name]) != saved[name]]:
            raise InputError(
                f"The checkpoint holds only what was trained, and the frozen weight {listed(other)} is no longer the "
                "one that it was trained on. Load the same base model, in the same `frozen_dtype`."
            )


def _checksum(tensor: Tensor) -> int:
    return sum(int(piece.sum()) for piece in bits(tensor).reshape(-1).split(1 << 22)) % 2**64
