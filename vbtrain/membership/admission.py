"""Compare a newcomer with the members of an elastic run or a swarm, before it joins. Nothing here imports torch."""

from dataclasses import dataclass, field
from typing import Any

ANY = "any value"  # stands for a setting that has been changed live, which overrules a newcomer's
_MOST_DIFFERENCES = 6


@dataclass
class Credentials:
    """What a worker would train with. All fields are JSON values, and only keys that both sides have are compared."""

    # Each key lists the values that mean the same, such as a setting at the launch and after a live change.
    values: dict[str, list[Any]] = field(default_factory=dict)
    # Each key has a measured number, and how far that of another processor may be from it.
    measures: dict[str, list[float]] = field(default_factory=dict)
    # The probe batch's loss, as such a pair, by a checksum of the weights that gave it.
    probes: dict[str, list[float]] = field(default_factory=dict)

    def add(self, values: dict[str, Any]) -> None:
        """Accept these values too."""
        for key, value in values.items():
            if value not in self.values.setdefault(key, []):
                self.values[key].append(value)

    def differences(self, members: "Credentials") -> str:
        """Say how this worker differs from the members. Return an empty string if it may join them."""
        found = [
            f"{key} is {members.values[key][-1]} in the run and {values[-1]} here"
            for key, values in self.values.items()
            if key in members.values and not _agree(values, members.values[key])
        ]
        found += [f"{key} differ from the run's" for key in _unequal(self.measures, members.measures)]
        found += [
            f"the loss of a probe batch is {members.probes[key][0]:.9g} in the run and {self.probes[key][0]:.9g} here"
            for key in _unequal(self.probes, members.probes)
        ]
        return "; ".join(found[:_MOST_DIFFERENCES])


def _agree(ours: list[Any], theirs: list[Any]) -> bool:
    return ANY in ours + theirs or any(value in theirs for value in ours)


def _unequal(ours: dict[str, list[float]], theirs: dict[str, list[float]]) -> list[str]:
    """Return the keys whose numbers are further apart than either side allows."""
    shared = [key for key in ours if key in theirs]
    return [key for key in shared if abs(ours[key][0] - theirs[key][0]) > max(ours[key][1], theirs[key][1])]
