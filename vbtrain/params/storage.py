"""Track the storage of each parameter, so that an assignment to `.data` is detected and an edit can be undone."""

from collections.abc import Iterable

from torch import Tensor


class ParameterStorage:
    """Records the tensor in which each parameter is expected to keep its values."""

    def __init__(self, parameters: dict[str, Tensor], known: dict[str, Tensor] | None = None) -> None:
        """Record the storage given in `known`, and the current `.data` of every other parameter."""
        self.parameters = parameters
        self.tensors = {name: parameter.data for name, parameter in parameters.items()} | (known or {})
        self._addresses = _addresses(self.tensors)

    def displaced(self) -> list[str]:
        """Return the parameters that are not in their recorded storage: they were cloned, or `.data` was assigned."""
        addresses = _addresses(self.parameters)
        if addresses == self._addresses:
            return []
        current = zip(*addresses, strict=True)
        stored = zip(*self._addresses, strict=True)
        return [name for name, now, before in zip(self.parameters, current, stored, strict=True) if now != before]

    def clone(self, names: Iterable[str]) -> None:
        """Point these parameters at clones, so that edits do not reach the recorded storage."""
        for name in names:
            self.parameters[name].data = self.tensors[name].clone()

    def is_compatible(self, name: str) -> bool:
        """Return whether the parameter still has the shape, dtype and device of its recorded storage."""
        parameter = self.parameters[name]
        stored = self.tensors[name]
        return (parameter.shape, parameter.dtype, parameter.device) == (stored.shape, stored.dtype, stored.device)

    def restore(self, name: str) -> Tensor:
        """Point the parameter at its recorded storage again, and return the tensor that it held until now."""
        parameter = self.parameters[name]
        values = parameter.data
        parameter.data = self.tensors[name]
        return values

    def adopt(self, names: list[str]) -> None:
        """Record the current `.data` of these parameters as their storage."""
        if names:
            self.tensors |= {name: self.parameters[name].data for name in names}
            self._addresses = _addresses(self.tensors)


def _addresses(tensors: dict[str, Tensor]) -> tuple[list[int], list[tuple[int, ...]]]:
    """Return where each tensor begins, and its strides. This runs several times in a step, so it has no Python loop."""
    return list(map(Tensor.data_ptr, tensors.values())), list(map(Tensor.stride, tensors.values()))
