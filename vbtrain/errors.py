"""Define the errors that vbtrain raises on purpose. Their messages are written to be shown without a traceback."""

import difflib
import logging
from collections.abc import Iterable, Mapping

# The command line shows only rank 0's log, as all ranks log the same. A record with this `extra` shows from any rank.
FROM_ANY_RANK = {"from_any_rank": True}
RELATIVE_PATHS = "A path in a config is relative to its folder, and one on the command line to the working folder."


class InputError(ValueError):
    """A config, trace, checkpoint or argument cannot be used. The command line exits with 2."""


class OptionError(InputError):
    """The value of one option cannot be used. The command line adds where that key was set."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")
        self.key = key
        self.problem = problem


class FolderTaken(InputError):
    """Another run is writing to the run folder."""


class TrainingError(RuntimeError):
    """Training cannot go on. The command line exits with 1."""


class UsageError(RuntimeError):
    """The library was called in an order or a way that cannot work."""


class PeerLost(TrainingError):
    """Another worker died or stopped answering. That worker reports the cause, if there is one."""


class LeaseLost(PeerLost):
    """Other workers have taken over the run folder, so this one must not write to it."""


class Regroup(PeerLost):
    """The workers have agreed to end their group, because a node joins or leaves."""


class WorkerFailed(PeerLost):
    """Another worker hit an error in the user's code. Restarting the workers would hit it again."""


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
    """A signal arrived during an evaluation. All workers raise this together."""


class WarnOnce:
    """Logs each warning only once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: str, topic: str = "", from_any_rank: bool = False) -> None:
        """Log a warning, unless the same `topic`, or without one the same message, has been seen.

        With `from_any_rank`, the command line shows it even if this worker is not rank 0.
        """
        if self.filter_new([topic or message]):
            logging.getLogger("vbtrain").warning(message, extra=FROM_ANY_RANK if from_any_rank else None)

    def filter_new(self, topics: Iterable[str]) -> list[str]:
        """Return the topics that have not been seen before, and mark them as seen."""
        unseen = [topic for topic in topics if topic not in self._seen]
        self._seen.update(unseen)
        return unseen


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a misspelt name: the closest choice, or else all of the choices."""
    known = sorted(set(choices))
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(known)}."


def require_choice(what: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise InputError(f"Unknown {what} '{value}'. {suggest(str(value), choices)}")


def refuse(message: str, cases: Mapping[str, object]) -> None:
    """Raise InputError for the first case whose value is true. Its key replaces `{}` in the message."""
    for case, applies in cases.items():
        if applies:
            raise InputError(message.format(case))


def differences(first: Mapping[str, object], second: Mapping[str, object], first_place: str, second_place: str) -> str:
    """Describe the keys that both mappings have with unequal values. Return an empty string if there are none."""
    changed = [key for key in second if key in first and first[key] != second[key]]
    descriptions = []
    for key in changed:
        first_value = first[key]
        second_value = second[key]
        if (
            isinstance(first_value, dict)
            and isinstance(second_value, dict)
            and first_value.keys() == second_value.keys()
        ):
            first_nested = {f"{key}.{name}": value for name, value in first_value.items()}
            second_nested = {f"{key}.{name}": value for name, value in second_value.items()}
            descriptions.append(differences(first_nested, second_nested, first_place, second_place))
        else:
            descriptions.append(f"{key} is {first_value} {first_place} and {second_value} {second_place}")
    return "; ".join(descriptions)
