"""The public callback, which holds the options and the state. recovery.py acts on them."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from vbtrain.errors import InputError
from vbtrain.membership.base import Membership
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.schedule.skips import NO_SKIPS, Skips
from vbtrain.strategies.base import Strategy
from vbtrain.strategies.gossip.strategy import GossipStrategy
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.rollback.journal import Decision, Journal, Mark
from vbtrain.trainer.rollback.spikes import SpikeDetector

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

_MOST_STEPS = 10_000
_MOST_TRIES = 10


class Rollback(Callback):
    """After a spike of the loss, this callback goes back, finds the cause, and skips the samples if they are to blame.

    It goes back by up to `steps` steps, and gives up after `tries` tries without progress. A spike must be
    `deviations` standard deviations of its batch's noise above the loss's level, besides a margin for outliers.
    """

    def __init__(self, steps: int = 100, tries: int = 5, deviations: float = 6.0) -> None:
        for name, value, most in (("steps", steps, _MOST_STEPS), ("tries", tries, _MOST_TRIES)):
            if type(value) is not int or not 1 <= value <= most:
                raise InputError(f"`{name}` of `rollback` is a whole number from 1 to {most:,}, not {value!r}.")
        if not (isinstance(deviations, int | float) and 0 <= deviations < 1e6):
            raise InputError(f"`deviations` of `rollback` is a number from 0 to a million, not {deviations!r}.")
        self.steps = steps
        self.tries = tries
        self.deviations = deviations
        self.reset()

    def reset(self) -> None:
        """Forget the run."""
        self.journal = Journal()
        # Unlike the journal, these go back with the run.
        self.detector = SpikeDetector()
        self.marks: list[Mark] = []  # of the recent steps
        self.applied: Skips = NO_SKIPS  # the positions that the engine skips only for this callback

    @property
    def decisions(self) -> list[Decision]:
        """The decisions so far, as events.jsonl has them."""
        return list(self.journal.decisions)

    def on_end(self, trainer: "Trainer") -> None:
        skipped = sum(end - start for start, end in self.applied.ranges)
        trainer.log({"rollbacks": len(self.journal.decisions), "rollback_skipped_samples": skipped})

    def state_dict(self) -> dict[str, Any]:
        return {
            "journal": asdict(self.journal),
            "detector": asdict(self.detector),
            "marks": list(map(list, self.marks)),
            "applied": self.applied.plain(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.journal = Journal(**state["journal"])
        self.detector = SpikeDetector(**state["detector"])
        self.marks = [Mark(*each) for each in state["marks"]]
        self.applied = Skips.of(state["applied"])


def check_rollback(
    callbacks: Sequence[Callback], strategy: Strategy, membership: Membership, train: Any = None
) -> None:
    """Refuse a `Rollback` among the callbacks of a run that could not go back."""
    count = sum(isinstance(callback, Rollback) for callback in callbacks)
    if not count:
        return
    if count > 1:
        raise InputError("`rollback` is among the callbacks twice. Keep one.")
    if isinstance(strategy, GossipStrategy):
        raise InputError("`rollback` needs each step's whole loss, which no worker has under gossip. Use all-reduce.")
    if isinstance(membership, SwarmMembership):
        raise InputError("`rollback` needs earlier states, which a swarm's newcomers lack. Use elastic nodes.")
    if isinstance(train, Iterator):
        raise InputError("`rollback` must read the data again, which a generator cannot. Give an iterable that can.")
