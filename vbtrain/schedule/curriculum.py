"""Record what a run has trained on, and decide what it trains on from here."""

from typing import Any

from vbtrain.schedule.skips import NO_SKIPS, Skips


class Curriculum:
    """The positions that a run skips.

    What lies before the run's offset in the sample stream is a record, and never changes. The rest follows the
    settings in force.
    """

    def __init__(self) -> None:
        self.skips = NO_SKIPS  # of the whole run, past and future
        self.configured_skips: Skips | None = None  # `data.skip`, once it is known
        self.added_skips = NO_SKIPS  # by `Engine.skip`
        self.audited: dict[str, Any] | None = None  # in an audit, this `record` overrides the settings
        self._applied_skips = NO_SKIPS  # the configured ones at the last `apply`

    def skips_with(self, configured: Skips, offset: int) -> Skips:
        """Return the whole run's skips, if `configured` were `data.skip` from `offset` on."""
        return self.skips.within(0, offset) | (configured | self.added_skips).within(offset)

    def too_late(self, configured: Skips, offset: int) -> Skips:
        """Return the positions that `configured` newly names, but that the run has already taken."""
        return configured.within(0, offset) - self.skips - self._applied_skips

    def apply(self, offset: int) -> None:
        """Let the settings decide about all positions from `offset` on."""
        if self.audited:
            self.skips = Skips.of(self.audited["skips"])
            return
        configured = self._applied_skips if self.configured_skips is None else self.configured_skips
        self.skips = self.skips_with(configured, offset)
        self._applied_skips = configured

    def record(self) -> dict[str, Any]:
        """Return what an audit needs to take the same samples."""
        return {"skips": self.skips.plain()}

    def state_dict(self) -> dict[str, Any]:
        return self.record() | {"configured": self._applied_skips.plain(), "added": self.added_skips.plain()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skips = Skips.of(state["skips"])
        self._applied_skips = Skips.of(state["configured"])
        self.added_skips = Skips.of(state["added"])


def describe_too_late(late: Skips) -> str:
    return (
        f"The run is past the positions {late.plain()}, so they cannot be skipped any more. To undo their steps, "
        "resume from an earlier checkpoint with this `data.skip`."
    )
