"""Which parameters are trained. When more are, or shared weights must be given up, all workers lay them out anew."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from vbtrain.comm.stats import Finding, StepStats
from vbtrain.engine.checks import check_trained, optimized_parameters, treatment_of
from vbtrain.errors import UsageError
from vbtrain.names import listed
from vbtrain.params.watch import named_parameters

if TYPE_CHECKING:
    from vbtrain.engine.state import TrainingState


class TrainedSet:
    """A parameter that is frozen again keeps its place, and its optimizer's state."""

    def __init__(self, state: "TrainingState") -> None:
        self._state = state
        self._first_flags = self._flags()
        self._first: set[str] = set()

    def _flags(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in named_parameters(self._state.model).items()}

    def lay_out(self, names: Collection[str], unshare: bool = False) -> None:
        state, optimizers = self._state, self._state.optimizers
        parameters = optimized_parameters(state.model, optimizers.given) | state.params.trained
        if missing := [name for name in names if name not in parameters]:
            raise UsageError(f"Another worker trains {listed(missing)}, which no optimizer of this worker has.")
        order = [*named_parameters(state.model), *parameters]
        trained = {name: parameters[name] for name in order if name in names}
        check_trained(trained)
        if state.params.trained:
            optimizers.release()
        self._first = self._first or set(trained)
        state.params.lay_out(trained, treatment_of(state.model, optimizers.given, state.options), unshare)
        optimizers.attach(state.params)
        state.strategy.attach(state.params, state.membership, state.options.seed)

    @property
    def outdated(self) -> bool:
        return self._state.params.outdated or bool(self._state.optimizers.unfrozen())

    def note(self, stats: StepStats) -> None:
        if names := self._state.optimizers.unfrozen():
            stats.note(Finding.UNFROZEN, names)
            stats.redo = True

    def follow(self, stats: StepStats) -> None:
        """All workers call this with the same statistics."""
        unfrozen, unshare = stats.found(Finding.UNFROZEN), bool(stats.found(Finding.UNSHARE))
        if unfrozen or unshare:
            for name, parameter in named_parameters(self._state.model).items():
                parameter.requires_grad |= name in unfrozen  # a worker without a micro-batch may not have seen it
            self.lay_out({*self._state.params.trained, *unfrozen}, unshare)

    def state_dict(self) -> dict[str, Any]:
        """What has changed since the engine was made, which a program that resumes will not do again."""
        flags = {name: flag for name, flag in self._flags().items() if flag != self._first_flags.get(name, flag)}
        return {"requires_grad": flags, "unfrozen": sorted(self._state.params.trained.keys() - self._first)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state, parameters = self._state, named_parameters(self._state.model)
        state.optimizers.restore_groups(saved)
        names = self._first | (optimized_parameters(state.model, state.optimizers.given).keys() & saved["unfrozen"])
        flags = dict.fromkeys(state.params.trained.keys() - names, False) | saved["requires_grad"]
        for name in flags.keys() & parameters.keys():
            parameters[name].requires_grad_(flags[name])
        if names != state.params.trained.keys():
            self.lay_out(names)
