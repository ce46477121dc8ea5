"""Decide what to do about each spike, and keep the record of it. Nothing here imports torch.

No decision names the snapshot to go back to. A skip takes effect when the run reaches its first position, so every
state before that leads to the same result. This is why a crash, which loses the snapshots, changes nothing.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Decision = dict[str, Any]  # a row of events.jsonl

_FIRST_WIDTH = 2  # steps, whose samples the first try skips on either side of a spike
_GROWTH = 4  # of that width from try to try
_PROGRESS = 20  # so many steps beyond the furthest spike end its episode


class Mark(NamedTuple):
    """Where the run stood after a step."""

    step: int
    position: int  # in the stream of samples
    fingerprint: str  # empty outside exact mode


class Spike(NamedTuple):
    step: int
    loss: float
    limit: float  # the highest loss that would have been normal


@dataclass
class Journal:
    """The state of `Rollback` that stays when the run goes back. Its fields are plain values, and are saved.

    An episode is all the tries at one spike. It ends when the run is well past its furthest spike, when the tries run
    out, or when the floor rises.
    """

    decisions: list[Decision] = field(default_factory=list)
    skips: list[list[int]] = field(default_factory=list)  # ranges of positions; an episode may still widen the last
    floor: int = 0  # never go back before this step: the settings changed there, or no earlier state exists
    earliest: int = 0  # the oldest step that a try may go back to; it trails the run, except during an episode
    trusted_until: int = 0  # up to this step, no loss counts as a spike
    # Of the episode:
    tries: int = 0
    furthest_spike: int = 0
    widenings: int = 0  # how many skips it has tried, each wider than the last
    first_repeated_spike: int = 0  # the first that recurred in a replay, which is accepted on giving up
    skips_after: int = 0  # the step after which its skip begins
    # While steps are taken again to see whether a spike repeats:
    spike: tuple[int, float, float] | None = None
    expected: list[tuple[int, int, str]] = field(default_factory=list)  # the marks from before the replay

    def raise_floor(self, step: int) -> None:
        """Never go back before `step`. This ends any episode, and keeps its skip."""
        self.floor = step
        self.earliest = max(self.earliest, step)
        self._end_episode()

    def can_be_spike(self, step: int) -> bool:
        """Return whether a high loss in this step counts as a spike."""
        return step > max(self.earliest, self.trusted_until)

    def accept(self, step: int, reach: int) -> None:
        """Record a step that is not rolled back. `reach` is how many steps the run may go back."""
        if self.tries and step > self.furthest_spike + _PROGRESS:
            self._end_episode()
        if not self.tries:
            self.earliest = max(self.earliest, step - reach)

    def begin_replay(self, spike: Spike, marks: list[Mark]) -> int:
        """Begin a try, and return the step from which the steps must be taken again."""
        self.tries += 1
        self.furthest_spike = max(self.furthest_spike, spike.step)
        self.spike = spike
        self.expected = list(marks)
        return self.skips_after if self.widenings else self.earliest  # earlier tries have checked the steps before

    def differs(self, mark: Mark) -> bool:
        """Return whether a replayed step has taken the same samples as before, and has computed other bits."""
        expected = (Mark(*each) for each in self.expected)  # a checkpoint has them as plain lists
        earlier = next((each for each in expected if each.step == mark.step), None)
        if earlier and earlier.position != mark.position:  # the batch follows the workers, and those have changed
            self.expected = []
            return False
        return earlier is not None and earlier.fingerprint != mark.fingerprint

    def blame_hardware(self, step: int, workers: list[str]) -> None:
        """End a replay whose `step` has differed. `workers` describes those whose own results did."""
        self._end_replay("hardware", faulty_step=step, workers=workers)

    def blame_chance(self) -> None:
        """End a replay that had no spike, although no fingerprint says why."""
        self._end_replay("chance")

    def blame_data(self, spike: Spike, marks: list[Mark], batch_size: int) -> int:
        """End a replay that had the spike again, and skip the samples around it. Return the step to go back to."""
        width = _FIRST_WIDTH * _GROWTH**self.widenings
        step = max(self.earliest, spike.step - 1 - width)
        end = marks[-1].position + width * batch_size
        if self.widenings:
            step = min(step, self.skips_after)
            end = max(end, self.skips.pop()[1])
        else:
            self.first_repeated_spike = spike.step
        start = next(mark.position for mark in marks if mark.step == step)
        self.widenings += 1
        self.skips.append([start, end])
        self.skips_after = step
        self.trusted_until = step
        self._end_replay("data", skip=[start, end])
        return step

    def give_up(self, spike: Spike) -> int | None:
        """End an episode without progress, and take back its skip. Return the step to go back to, if it had one."""
        step = None
        self.trusted_until = spike.step
        if self.widenings:
            self.skips.pop()
            step = self.skips_after
            self.trusted_until = self.first_repeated_spike
        self._record(spike, "gave up", tries=self.tries, accepted_step=self.trusted_until)
        self._end_episode()
        return step

    def sets_new_level(self, step: int) -> bool:
        """Return whether this step has a spike that the run has given up on."""
        return any(decision.get("accepted_step") == step for decision in self.decisions)

    def _end_replay(self, cause: str, **details: Any) -> None:
        assert self.spike
        self._record(Spike(*self.spike), cause, **details)
        self.spike = None
        self.expected = []

    def _record(self, spike: Spike, cause: str, **details: Any) -> None:
        loss = spike.loss if math.isfinite(spike.loss) else None
        row = {"kind": "rollback", "step": spike.step, "cause": cause, "loss": loss, "limit": spike.limit}
        self.decisions.append(row | details)

    def _end_episode(self) -> None:
        self.tries = 0
        self.furthest_spike = 0
        self.widenings = 0
        self.spike = None
        self.expected = []


def describe_decision(decision: Decision) -> str:
    """Return a decision as the terminal and the report show it."""
    spike = f"The spike at step {decision['step']:,}"
    if decision["cause"] == "data":
        start, end = decision["skip"]
        return f"{spike} came again, so its cause is the data. The positions [{start}, {end}] are skipped."
    if decision["cause"] == "hardware":
        where = " and ".join(decision["workers"]) or "an unknown worker"
        return (
            f"{spike} came from faulty hardware: {where} computed other bits for step {decision['faulty_step']:,} "
            "when it was taken again. No data is skipped."
        )
    if decision["cause"] == "chance":
        return f"{spike} did not come again, so no data is skipped. In exact mode, a faulty worker would be named."
    return (
        f"{spike} is still there after {decision['tries']} tries, so `rollback` gives up on it. The run takes the "
        "samples that those tries skipped, and goes on with the higher loss."
    )
