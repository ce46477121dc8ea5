"""Record what a run has trained on, and decide what it trains on from here."""

from collections.abc import Mapping
from typing import Any

from vbtrain.schedule.mixture import MixtureHistory, WeightSchedule
from vbtrain.schedule.sampling import SampleOrder
from vbtrain.schedule.skips import NO_SKIPS, Skips


class Curriculum:
    """The positions that a run skips, and the shares of its mixture.

    What lies before the run's offset in the sample stream is a record, and never changes. The rest follows the
    settings in force.
    """

    def __init__(self) -> None:
        self.skips = NO_SKIPS  # the result that planning reads: all past and future skips of the run
        self.configured_skips: Skips | None = None  # the present `data.skip`, which the next `apply` puts in force
        self.added_skips = NO_SKIPS  # from `Engine.skip` and from `Rollback`
        self.mixture = MixtureHistory()
        self.weights: WeightSchedule | None = None  # those in force, if the data has sources
        self.audited: dict[str, Any] | None = None  # in an audit, the run's `record()`, which replaces the settings
        self._applied_skips = NO_SKIPS  # `data.skip` at the last `apply`, so that a resume can tell its new ranges
        self._applied_quotas: list[int] = []

    def skips_with(self, configured: Skips, offset: int) -> Skips:
        """Return the whole run's skips, if `configured` were `data.skip` from `offset` on."""
        return self.skips.within(0, offset) | (configured | self.added_skips).within(offset)

    def too_late(self, configured: Skips, offset: int) -> Skips:
        """Return the positions that `configured` newly names, but that the run has already taken."""
        return configured.within(0, offset) - self.skips - self._applied_skips

    def apply(self, offset: int, done: Mapping[str, float], order: SampleOrder | None) -> None:
        """Compute the skips and the mixture anew from `offset` on. `done` is the run's progress in each unit."""
        if self.configured_skips is not None:
            self._applied_skips = self.configured_skips
        self.skips = Skips.of(self.audited["skips"]) if self.audited else self.skips_with(self._applied_skips, offset)
        if not (order and order.sources and self.weights):
            return
        self._applied_quotas = self.weights.quotas(done[self.weights.unit])
        if self.audited:
            self.mixture = MixtureHistory.from_plain(self.audited["mixture"]).recognising(order.sources)
        else:
            quotas = {source.name: quota for source, quota in zip(order.sources, self._applied_quotas, strict=True)}
            self.mixture = self.mixture.recognising(order.sources).continued(offset, quotas)
        order.follow(self.mixture)

    def is_due(self, done: Mapping[str, float]) -> bool:
        """Return whether the run has reached a change in the schedule of the weights since the last `apply`."""
        return self.weights is not None and self.weights.quotas(done[self.weights.unit]) != self._applied_quotas

    def record(self) -> dict[str, Any]:
        """Return what an audit needs to take the same samples."""
        return {"skips": self.skips.plain(), "mixture": self.mixture.plain()}

    def state_dict(self) -> dict[str, Any]:
        return self.record() | {"configured": self._applied_skips.plain(), "added": self.added_skips.plain()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips = Skips.of(state["skips"])
        self._applied_skips = Skips.of(state["configured"])
        self.added_skips = Skips.of(state["added"])
        self.mixture = MixtureHistory.from_plain(state["mixture"])


def describe_too_late(late: Skips) -> str:
    return (
        f"The run is past the positions {late.plain()}, so they cannot be skipped any more. To undo their steps, "
        "resume from an earlier checkpoint with this `data.skip`."
    )
