"""Where parameters keep their values, so that a move is seen and an edit can be taken back."""

from collections.abc import Iterable

from torch import Tensor


class Homes:
    def __init__(self, parameters: dict[str, Tensor], known: dict[str, Tensor] | None = None) -> None:
        """A home that is not `known` is where the parameter is now."""
        self.parameters = parameters
        self.tensors = {name: parameter.data for name, parameter in parameters.items()} | (known or {})
        self._places = _places(self.tensors)

    def away(self) -> list[str]:
        """The parameters that were lent a copy, or whose `.data` was assigned."""
        places = _places(self.parameters)
        if places == self._places:
            return []
        return [name for name, now, home in zip(self.parameters, places, self._places, strict=True) if now != home]

    def lend(self, names: Iterable[str]) -> None:
        """Whatever is done to these parameters now happens to copies."""
        for name in names:
            self.parameters[name].data = self.tensors[name].clone()

    def fits(self, name: str) -> bool:
        parameter = self.parameters[name]
        home = self.tensors[name]
        return (parameter.shape, parameter.dtype, parameter.device) == (home.shape, home.dtype, home.device)

    def bring_back(self, name: str) -> Tensor:
        """Returns the values that the parameter had while it was away."""
        parameter = self.parameters[name]
        values = parameter.data
        parameter.data = self.tensors[name]
        return values

    def settle(self, names: list[str]) -> None:
        """These parameters stay where they are now."""
        if names:
            self.tensors |= {name: self.parameters[name].data for name in names}
            self._places = _places(self.tensors)


def _places(tensors: dict[str, Tensor]) -> list[object]:
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors.values()]
