"""Where parameters keep their values, so that a move is seen and an edit can be taken back."""

from collections.abc import Iterable

from torch import Tensor


class ParameterStorage:
    def __init__(self, parameters: dict[str, Tensor], known: dict[str, Tensor] | None = None) -> None:
        """A home that is not `known` is where the parameter is now."""
        self.parameters = parameters
        self.tensors = {name: parameter.data for name, parameter in parameters.items()} | (known or {})
        self._addresses = _addresses(self.tensors)

    def displaced(self) -> list[str]:
        """The parameters that were lent a copy, or whose `.data` was assigned."""
        addresses = _addresses(self.parameters)
        if addresses == self._addresses:
            return []
        return [
            name
            for name, current, stored in zip(self.parameters, addresses, self._addresses, strict=True)
            if current != stored
        ]

    def clone(self, names: Iterable[str]) -> None:
        """Whatever is done to these parameters now happens to copies."""
        for name in names:
            self.parameters[name].data = self.tensors[name].clone()

    def is_compatible(self, name: str) -> bool:
        parameter = self.parameters[name]
        stored = self.tensors[name]
        return (parameter.shape, parameter.dtype, parameter.device) == (stored.shape, stored.dtype, stored.device)

    def restore(self, name: str) -> Tensor:
        """Returns the values that the parameter had while it was away."""
        parameter = self.parameters[name]
        values = parameter.data
        parameter.data = self.tensors[name]
        return values

    def adopt(self, names: list[str]) -> None:
        """These parameters stay where they are now."""
        if names:
            self.tensors |= {name: self.parameters[name].data for name in names}
            self._addresses = _addresses(self.tensors)


def _addresses(tensors: dict[str, Tensor]) -> list[object]:
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors.values()]
