"""A gossip method's options: which go together, the default rates, and the operators that they make."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vbtrain.errors import InputError, require_choice
from vbtrain.fields import take_options
from vbtrain.strategies.gossip import compressors, operators
from vbtrain.strategies.gossip.operators import Operator, Place
from vbtrain.strategies.gossip.options import MixingOptions
from vbtrain.strategies.gossip.power import Power, PowerOptions
from vbtrain.strategies.gossip.topology import DIRECTED, NAMES, Topology

_OPTIONS = {
    "simple": (),
    "average": (),
    "choco": ("compressor", "only_large"),
    "deepsqueeze": ("compressor", "only_large"),
    "moniqua": ("theta", "only_large"),
    "power": (*PowerOptions.__dataclass_fields__, "only_large"),
}


class Method:
    def __init__(self, given: Mapping[str, Any]) -> None:
        common, options = take_options(MixingOptions, given)
        algorithm, topology, rate = common.algorithm, common.topology, common.rate
        require_choice("gossip algorithm", algorithm, _OPTIONS)
        if isinstance(topology, str):
            require_choice("topology", topology, NAMES)
        self.compressor = compressors.make_compressor(options.get("compressor", "sign"))
        for name in sorted(options.keys() - _OPTIONS[algorithm]):
            if name != "compressor" or not isinstance(self.compressor, compressors.Sign):  # the default may stand
                raise InputError(f"The algorithm `{algorithm}` has no `{name}`. Remove it.")
        if topology in DIRECTED and algorithm != "simple":
            raise InputError(
                f"`{algorithm}` needs the same neighbours both ways, which `{topology}` lacks. Use `simple`."
            )
        if algorithm == "average" and topology not in ("ring", "complete"):
            raise InputError("`average` is an all-reduce among all workers and follows no topology. Remove `topology`.")
        self.algorithm, self._shape, self._rate = algorithm, "complete" if algorithm == "average" else topology, rate
        self.theta = options.get("theta", 0.25)
        self._only_large = options.get("only_large", algorithm == "power")
        self._power = PowerOptions(**{key: options[key] for key in PowerOptions.__dataclass_fields__ if key in options})

    def topology(self, size: int) -> Topology:
        topology = Topology(self._shape, size)
        topology.require_stable(self.rate(topology))
        return topology

    def rate(self, topology: Topology) -> float:
        """docs/gossip.md gives the reasons for the defaults."""
        if self._rate != "auto":
            return float(self._rate)
        if self.algorithm == "average":
            return 1.0
        if self.algorithm == "power":
            return min(1.07 * topology.fastest_rate(), (topology.fastest_rate() + topology.rate_limit()) / 2)
        plain, compressor, choco = min(1.0, topology.fastest_rate()), self.compressor, self.algorithm == "choco"
        if self.algorithm == "moniqua":
            return 0.3 * plain
        if self.algorithm == "simple" or isinstance(compressor, compressors.Identity):
            return plain
        if isinstance(compressor, compressors.Sign):
            return (0.8 if choco else 0.25) * plain
        if isinstance(compressor, compressors.TopK):
            return (0.65 * math.sqrt(compressor.ratio) if choco else 0.5 * compressor.ratio) * plain
        if isinstance(compressor, compressors.RandomK):
            return (0.8 if choco else 0.1) * compressor.ratio * plain
        return (0.1 if choco else 0.01) * plain

    def operators(
        self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, rank: int, topology: Topology, seed: int
    ) -> list[tuple[list[int], Operator]]:
        """Each operator, with the numbers of the tensors that it mixes."""
        filled = [index for index, shape in enumerate(shapes) if math.prod(shape)]
        small = [index for index in filled if self._only_large and len(shapes[index]) < 2]
        large = sorted(set(filled) - set(small))

        def place(indices: list[int], rate: float) -> Place:
            return Place(rank, topology, [shapes[index] for index in indices], dtype, rate, seed)

        found = [(large, self._operator(place(large, self.rate(topology))))] if large else []
        return [*found, (small, operators.Simple(place(small, 1.0)))] if small else found

    def _operator(self, place: Place) -> Operator:
        match self.algorithm:
            case "average":
                return operators.Average(place)
            case "choco":
                return operators.Choco(place, self.compressor)
            case "deepsqueeze":
                return operators.DeepSqueeze(place, self.compressor)
            case "moniqua":
                return operators.Moniqua(place, self.theta)
            case "power":
                return Power(place, self._power)
        return operators.Simple(place)
