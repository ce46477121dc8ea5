"""The errors that vbtrain raises on purpose. Their messages are written to be shown without a traceback."""

import difflib
import logging
from collections.abc import Iterable, Mapping

# The command line shows only the first worker's log, as all say the same. A record with this `extra` is an exception.
OWN_NEWS = {"own_news": True}


class InputError(ValueError):
    """A config, trace, checkpoint or argument cannot be used. The command line exits with 2."""


class OptionError(InputError):
    """The value of one option cannot be used. The command line adds where that key was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key, self.problem = key, problem


class TrainingError(RuntimeError):
    """Training cannot go on. The command line exits with 1."""


class UsageError(RuntimeError):
    """The library was called in an order or a way that cannot work."""


class PeerLost(TrainingError):
    """Another worker died or stopped answering. The cause, if there is one, is that worker's to report."""


class WorkerFailed(PeerLost):
    """Another worker has met an error in the user's code. Starting the workers again would meet it too."""


class Abandoned(TrainingError):
    """Another worker has given up the step, so a pass of a sharded model cannot go on."""


class FolderGone(TrainingError):
    """The run folder was deleted."""


class Diverged(TrainingError):
    """The loss has blown up, or the gradient is no longer finite. Trying again would give the same."""


class Interrupted(Exception):
    """A signal ended a wait."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class EvaluationStopped(Exception):
    """A signal has come during an evaluation. All workers raise this together."""


class WarnOnce:
    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, message: str, topic: str = "", own_news: bool = False) -> None:
        """A message with a `topic` is the last on that topic."""
        if self.fresh([topic or message]):
            logging.getLogger("vbtrain").warning(message, extra=OWN_NEWS if own_news else None)

    def fresh(self, topics: Iterable[str]) -> list[str]:
        """Those that have not come up before. Now they have."""
        found = [topic for topic in topics if topic not in self._said]
        self._said.update(found)
        return found


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about a misspelt name."""
    known = sorted(set(choices))
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def require_choice(what: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {what} '{value}'. {suggest(str(value), choices)}")


def refuse(message: str, cases: Mapping[str, object]) -> None:
    """Raise for the first case whose value is true. Its key takes the place of `{}` in the message."""
    for case in filter(cases.get, cases):
        raise InputError(message.format(case))


def differences(first: Mapping[str, object], second: Mapping[str, object], first_place: str, second_place: str) -> str:
    """The keys that both have with unequal values, in words; empty if there are none."""
    changed = [key for key in second if key in first and first[key] != second[key]]
    said = []
    for key, one, other in ((key, first[key], second[key]) for key in changed):
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            ours, theirs = ({f"{key}.{name}": each for name, each in side.items()} for side in (one, other))
            said.append(differences(ours, theirs, first_place, second_place))
        else:
            said.append(f"{key} is {one} {first_place} and {other} {second_place}")
    return "; ".join(said)
