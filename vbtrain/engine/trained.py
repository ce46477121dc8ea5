"""Tracks which parameters are trained, and rebuilds the flat buffers on all workers when that changes."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.engine.checks import check_trained
from vbtrain.errors import UsageError
from vbtrain.modes import set_modes
from vbtrain.names import listed, unwrapped
from vbtrain.optim.parameters import optimized_parameters, special_parameters
from vbtrain.params.watch import named_parameters

if TYPE_CHECKING:
    from vbtrain.engine.state import TrainingState


class TrainedSet:
    """The trained parameters. One that is frozen again keeps its place in the buffers, and its optimizer's state."""

    def __init__(self, state: "TrainingState") -> None:
        self._state = state
        self._first_flags = self._flags()
        self._first_modes = {name: module.training for name, module in self._modules().items()}
        self._first: set[str] = set()

    def _modules(self) -> dict[str, nn.Module]:
        return {unwrapped(f"{name}."): module for name, module in self._state.model.named_modules()}

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in named_parameters(self._state.model).items()}

    def lay_out(self, names: Collection[str], unshare: bool = False) -> None:
        """Build the buffers for the parameters with these names. With `unshare`, workers stop sharing one copy."""
        state = self._state
        optimizers = state.optimizers
        present = {id(parameter): name for name, parameter in named_parameters(state.model).items()}
        renames = {old: present.get(id(parameter), old) for old, parameter in state.weights.trained.items()}
        names = {renames.get(name, name) for name in names}
        self._first = {renames.get(name, name) for name in self._first}
        optimizers.rename(renames)
        parameters = optimized_parameters(state.model, optimizers.given)
        parameters |= {renames[old]: parameter for old, parameter in state.weights.trained.items()}
        if missing := [name for name in names if name not in parameters]:
            raise UsageError(f"Another worker trains {listed(missing)}, which no optimizer of this worker has.")
        order = [*named_parameters(state.model), *parameters]
        trained = {name: parameters[name] for name in order if name in names}
        check_trained(trained)
        if state.weights.trained:
            optimizers.release()
        self._first = self._first or set(trained)
        state.weights.lay_out(trained, special_parameters(state.model, optimizers.given, state.options), unshare)
        optimizers.attach(state.weights)
        state.strategy.attach(state.weights, state.membership, state.options.seed)

    @property
    def outdated(self) -> bool:
        return self._state.weights.outdated or bool(self._state.optimizers.unfrozen())

    def report_unfrozen(self, stats: StepStats) -> None:
        """Tell the other workers of any parameter that has been unfrozen here, and have the step retried."""
        if names := self._state.optimizers.unfrozen():
            stats.add_finding(Finding.UNFROZEN, names)
            stats.retry(Retry.LAYOUT)

    def apply_findings(self, stats: StepStats) -> None:
        """Rebuild the buffers if any worker has found them outdated. All call this with the same statistics."""
        unfrozen = stats.names_with(Finding.UNFROZEN)
        unshare = bool(stats.names_with(Finding.UNSHARE))
        if unfrozen or unshare or stats.names_with(Finding.RENAMED):
            for name, parameter in named_parameters(self._state.model).items():
                parameter.requires_grad |= name in unfrozen  # a worker without a micro-batch may not have seen it
            self.lay_out({*self._state.weights.trained, *unfrozen}, unshare)

    def settle_names(self) -> None:
        """Adopt the names that the parameters have now, before a save. All workers call this between steps."""
        state = self._state
        parameters = named_parameters(state.model)
        if any(parameters.get(name) is not each for name, each in state.weights.trained.items()):
            state.weights.check()
            self.lay_out(state.weights.trained.keys())

    def state_dict(self) -> dict[str, Any]:
        """Return what was frozen, unfrozen or put in another mode since the engine was made, for a resume to redo."""
        flags = {name: flag for name, flag in self._flags().items() if flag != self._first_flags.get(name, flag)}
        # A model that is saved in evaluation mode says nothing of how it trains.
        modes = {name: each.training for name, each in self._modules().items() if self._state.model.training}
        modes = {name: mode for name, mode in modes.items() if mode != self._first_modes.get(name, mode)}
        return {
            "requires_grad": flags,
            "modes": modes,
            "unfrozen": sorted(self._state.weights.trained.keys() - self._first),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = self._state
        parameters = named_parameters(state.model)
        state.optimizers.restore_groups(saved)
        names = self._first | (optimized_parameters(state.model, state.optimizers.given).keys() & saved["unfrozen"])
        flags = dict.fromkeys(state.weights.trained.keys() - names, False) | saved["requires_grad"]
        for name in flags.keys() & parameters.keys():
            parameters[name].requires_grad_(flags[name])
        if saved["modes"]:
            set_modes({each: saved["modes"].get(name, each.training) for name, each in self._modules().items()})
        if names != state.weights.trained.keys():
            self.lay_out(names)
