"""Turn the check's results into Markdown that names no user, host or folder."""

import getpass
import re
import socket
from collections import Counter
from dataclasses import dataclass

_MOST_LISTED = 10
_LONGEST_ERROR = 200


@dataclass
class Outcome:
    """What became of one part of the check."""

    results: list[dict]
    status: int | None  # the exit status, or None if the part's time ran out
    last_words: str = ""  # the likely cause, if the process failed

    def why_missing(self) -> str:
        return "did not fit in the time" if self.status is None else f"failed: {quoted(self.last_words)}"


def quoted(error: str) -> str:
    """Return an error as inline code, without folders, addresses, or the names of this user and host."""
    error = re.sub(r"(?<![\w.])~?/(?:[^/'\":,]*/)+", "…/", error)
    error = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b|\b(?:[0-9a-f]{1,4}::?){3,7}[0-9a-f]{1,4}\b", "ADDRESS", error)
    host = socket.gethostname().partition(".")[0]
    error = re.sub(rf"\b{re.escape(host)}(\.[\w-]+)*\b", "HOST", error, flags=re.IGNORECASE)
    error = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "USER", error)
    return "`" + re.sub(r"[`|]", "'", error)[:_LONGEST_ERROR] + "`"


def machine_lines(machine: dict, commit: str, driver: str) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return [
        f"## gpu-check of vbtrain {commit}",
        "",
        f"- GPU: {machine['gpu']}; driver {driver}",
        f"- Host: {machine['host']}",
        f"- {versions}",
    ]


def speed_lines(outcomes: dict[str, Outcome], trainers: dict[str, list[str]]) -> list[str]:
    lines = ["### Speed", "", "One short run each, in bf16.", ""]
    lines += ["| workload | trainer | samples/s | this / plain |", "|---|---|---|---|"]
    for workload, outcome in outcomes.items():
        results = {result["trainer"]: result for result in outcome.results}
        plain = results.get("plain", {}).get("speed")
        for label in trainers[workload]:
            result = results.get(label, {})
            if speed := result.get("speed"):
                cells = [f"{speed:,.0f}", f"{speed / plain:.2f}" if plain else ""]
            else:
                cells = [f"failed: {quoted(result['error'])}" if result else outcome.why_missing(), ""]
            lines.append(f"| {workload} | {label} | {' | '.join(cells)} |")
    return lines


def lines_on_tests(outcome: Outcome) -> list[str]:
    collected = {test for result in outcome.results for test in result.get("collected", ())}
    ended = {result["test"]: result for result in outcome.results if "test" in result}
    if not collected and not ended:
        return ["### Tests", "", f"The tests {outcome.why_missing()}."]
    counts = Counter(result["outcome"] for result in ended.values())
    unfinished = sorted(collected - ended.keys())
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    rest = f", and {len(unfinished)} {outcome.why_missing()}" if unfinished else ""
    listed = [f"- Failed: {_name(test)}: {quoted(each['error'])}" for test, each in ended.items() if each["error"]]
    listed += [f"- Not finished: {_name(test)}" for test in unfinished]
    more = [f"- And {len(listed) - _MOST_LISTED} more."] if len(listed) > _MOST_LISTED else []
    return ["### Tests", "", f"{totals}{rest}.", "", *listed[:_MOST_LISTED], *more]


def _name(test: str) -> str:
    return f"`{test.rpartition('::')[2]}`"
