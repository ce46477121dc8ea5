"""Tracks which parameters are trained, and rebuilds the flat buffers on all workers when that changes."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.engine.checks import check_trained
from vbtrain.errors import UsageError
from vbtrain.modes import set_modes
from vbtrain.names import listed, unwrapped
from vbtrain.optim.parameters import optimized_parameters, special_parameters
from vbtrain.options.engine import EngineOptions
from vbtrain.params.watch import named_parameters
from vbtrain.replica import Replica

log = logging.getLogger(__name__)


class TrainedSet:
    """The trained parameters. One that is frozen again keeps its place in the buffers, and its optimizer's state."""

    def __init__(self, model: nn.Module, replica: Replica, options: EngineOptions, on_bind: Callable[[], None]) -> None:
        """`on_bind` is called whenever the weights have been set up for other parameters."""
        self._model = model
        self._weights = replica.weights
        self._optimizers = replica.optimizers
        self._options = options
        self._on_bind = on_bind
        self._initial_flags = self._flags()
        self._initial_modes = {name: module.training for name, module in self._modules().items()}
        self._initial_names: set[str] = set()

    def _modules(self) -> dict[str, nn.Module]:
        return {unwrapped(f"{name}."): module for name, module in self._model.named_modules()}

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in named_parameters(self._model).items()}

    def bind(self, names: Collection[str], unshare: bool = False) -> None:
        """Build the buffers for the parameters with these names. With `unshare`, workers stop sharing one copy."""
        optimizers = self._optimizers
        present = {id(parameter): name for name, parameter in named_parameters(self._model).items()}
        renames = {old: present.get(id(parameter), old) for old, parameter in self._weights.trained.items()}
        names = {renames.get(name, name) for name in names}
        self._initial_names = {renames.get(name, name) for name in self._initial_names}
        optimizers.rename(renames)
        parameters = optimized_parameters(self._model, optimizers.given)
        parameters |= {renames[old]: parameter for old, parameter in self._weights.trained.items()}
        if missing := [name for name in names if name not in parameters]:
            raise UsageError(f"Another worker trains {listed(missing)}, which no optimizer of this worker has.")
        order = [*named_parameters(self._model), *parameters]
        trained = {name: parameters[name] for name in order if name in names}
        check_trained(trained)
        if self._weights.trained:
            optimizers.release()
        self._initial_names = self._initial_names or set(trained)
        self._weights.bind(trained, special_parameters(self._model, optimizers.given, self._options), unshare)
        optimizers.attach(self._weights)
        self._on_bind()

    def report_unfrozen(self, stats: StepStats) -> None:
        """Tell the other workers of any parameter that has been unfrozen here, and have the step retried."""
        if names := self._optimizers.unfrozen():
            stats.add_finding(Finding.UNFROZEN, names)
            stats.retry(Retry.LAYOUT)

    def apply_findings(self, stats: StepStats) -> None:
        """Rebuild the buffers if any worker has found them outdated. All call this with the same statistics."""
        unfrozen = stats.names_with(Finding.UNFROZEN)
        unshare = bool(stats.names_with(Finding.UNSHARE))
        if unshard := stats.names_with(Finding.UNSHARD):
            log.info(f"{listed(unshard)} is no longer sharded, since your code uses its `state` or hooks its step.")
            self._weights.reducer.max_shards = 1
        if unfrozen or unshare or unshard or stats.names_with(Finding.RENAMED):
            for name, parameter in named_parameters(self._model).items():
                parameter.requires_grad |= name in unfrozen  # a worker without a micro-batch may not have seen it
            self.bind({*self._weights.trained, *unfrozen}, unshare)

    def adopt_new_names(self) -> None:
        """Adopt the names that the parameters have now, before a save. All workers call this between steps."""
        parameters = named_parameters(self._model)
        if any(parameters.get(name) is not each for name, each in self._weights.trained.items()):
            self._weights.check()
            self.bind(self._weights.trained.keys())

    def state_dict(self) -> dict[str, Any]:
        """Return what was frozen, unfrozen or put in another mode since the engine was made, for a resume to redo."""
        flags = {name: flag for name, flag in self._flags().items() if flag != self._initial_flags.get(name, flag)}
        # A model that is saved in evaluation mode says nothing of how it trains.
        modes = {name: each.training for name, each in self._modules().items() if self._model.training}
        modes = {name: mode for name, mode in modes.items() if mode != self._initial_modes.get(name, mode)}
        return {
            "requires_grad": flags,
            "modes": modes,
            "unfrozen": sorted(self._weights.trained.keys() - self._initial_names),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        parameters = named_parameters(self._model)
        self._optimizers.restore_groups(saved)
        names = self._initial_names | (
            optimized_parameters(self._model, self._optimizers.given).keys() & saved["unfrozen"]
        )
        flags = dict.fromkeys(self._weights.trained.keys() - names, False) | saved["requires_grad"]
        for name in flags.keys() & parameters.keys():
            parameters[name].requires_grad_(flags[name])
        if saved["modes"]:
            set_modes({each: saved["modes"].get(name, each.training) for name, each in self._modules().items()})
        if names != self._weights.trained.keys():
            self.bind(names)
