"""This module validates the gossip options, chooses the default rates, and builds the mixing operators."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from vbtrain.errors import InputError, require_choice
from vbtrain.fields import take_options
from vbtrain.strategies.gossip import compressors, operators
from vbtrain.strategies.gossip.operators import MixingContext, Operator
from vbtrain.strategies.gossip.options import MixingOptions
from vbtrain.strategies.gossip.power import Power, PowerOptions
from vbtrain.strategies.gossip.topology import DIRECTED, NAMES, Topology

_OPTIONS_BY_ALGORITHM = {
    "simple": (),
    "average": (),
    "choco": ("compressor", "only_large"),
    "deepsqueeze": ("compressor", "only_large"),
    "moniqua": ("theta", "only_large"),
    "power": (*PowerOptions.__dataclass_fields__, "only_large"),
}


class Algorithm:
    """A gossip algorithm with its validated options. It builds the operators that run it."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        common, options = take_options(MixingOptions, given)
        algorithm = common.algorithm
        topology = common.topology
        require_choice("gossip algorithm", algorithm, _OPTIONS_BY_ALGORITHM)
        if isinstance(topology, str):
            require_choice("topology", topology, NAMES)
        self.compressor = compressors.make_compressor(options.get("compressor", "sign"))
        for name in sorted(options.keys() - _OPTIONS_BY_ALGORITHM[algorithm]):
            # Any algorithm accepts the default compressor, even one that does not use it.
            if name != "compressor" or not isinstance(self.compressor, compressors.Sign):
                raise InputError(f"The algorithm `{algorithm}` has no `{name}`. Remove it.")
        if topology in DIRECTED and algorithm != "simple":
            raise InputError(
                f"`{algorithm}` needs an undirected topology, with the same neighbours both ways, and `{topology}` is "
                "directed. Use the algorithm `simple`, or another topology."
            )
        if algorithm == "average" and topology not in ("ring", "complete"):
            raise InputError("`average` is an all-reduce among all workers and follows no topology. Remove `topology`.")
        self.name = algorithm
        self._graph = "complete" if algorithm == "average" else topology
        self._rate = common.rate
        self.theta = options.get("theta", 0.25)
        self._only_large = options.get("only_large", algorithm == "power")
        self._power = PowerOptions(**{key: options[key] for key in PowerOptions.__dataclass_fields__ if key in options})

    def topology(self, size: int) -> Topology:
        """Return the topology for `size` workers. Raise InputError if the rate is unstable on it."""
        topology = Topology(self._graph, size)
        topology.require_stable(self.rate(topology))
        return topology

    def rate(self, topology: Topology) -> float:
        """Return the diffusion rate. docs/gossip.md gives the reasons for the defaults."""
        if self._rate != "auto":
            return float(self._rate)
        if self.name == "average":
            return 1.0
        if self.name == "power":
            return min(1.07 * topology.fastest_rate(), (topology.fastest_rate() + topology.rate_limit()) / 2)
        simple_rate = min(1.0, topology.fastest_rate())
        compressor = self.compressor
        choco = self.name == "choco"
        if self.name == "moniqua":
            return 0.3 * simple_rate
        if self.name == "simple" or isinstance(compressor, compressors.Identity):
            return simple_rate
        if isinstance(compressor, compressors.Sign):
            return (0.8 if choco else 0.25) * simple_rate
        if isinstance(compressor, compressors.TopK):
            return (0.65 * math.sqrt(compressor.ratio) if choco else 0.5 * compressor.ratio) * simple_rate
        if isinstance(compressor, compressors.RandomK):
            return (0.8 if choco else 0.1) * compressor.ratio * simple_rate
        return (0.1 if choco else 0.01) * simple_rate

    def operators(
        self, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, rank: int, topology: Topology, seed: int
    ) -> list[tuple[list[int], Operator]]:
        """Return the operators, each with the indices of the tensors that it mixes.

        With `only_large`, tensors of fewer than two dimensions are mixed by simple gossip, without compression.
        """
        non_empty = [index for index, shape in enumerate(shapes) if math.prod(shape)]
        small = [index for index in non_empty if self._only_large and len(shapes[index]) < 2]
        large = sorted(set(non_empty) - set(small))

        def make_context(indices: list[int], rate: float) -> MixingContext:
            return MixingContext(rank, topology, [shapes[index] for index in indices], dtype, rate, seed)

        result: list[tuple[list[int], Operator]] = []
        if large:
            result.append((large, self._operator(make_context(large, self.rate(topology)))))
        if small:
            result.append((small, operators.Simple(make_context(small, 1.0))))
        return result

    def _operator(self, context: MixingContext) -> Operator:
        match self.name:
            case "average":
                return operators.Average(context)
            case "choco":
                return operators.Choco(context, self.compressor)
            case "deepsqueeze":
                return operators.DeepSqueeze(context, self.compressor)
            case "moniqua":
                return operators.Moniqua(context, self.theta)
            case "power":
                return Power(context, self._power)
        return operators.Simple(context)
