"""Faults of elastic nodes that meet in the run folder. One node with the whole state always survives."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from lab import workload
from lab.chaos.checks import check, leaves_nothing
from lab.processes import Command, last_step, rows, summary, wait_until

_MOST_NODES = 4
_WEIGHTS = {
    "killed node": 5,
    "killed writer": 5,
    "killed worker": 3,
    "signal": 2,
    "frozen node": 0.5,
    "frozen writer": 1,
    "frozen worker": 0.5,
    "killed while regrouping": 3,
    "killed in a handover": 2,
}
_NEED_THREE_NODES = ("killed while regrouping",)


class Fleet:
    """The nodes of one run."""

    def __init__(self, folder: Path, chance: random.Random) -> None:
        self.folder = folder
        self.run = folder / "run"
        self.chance = chance
        self.nodes: list[Command] = []

    def add(self) -> Command:
        settings = [f"output={self.run}", f"workers={self.chance.choice([1, 1, 2])}", "--resume"]
        meeting = ["--nodes", f"1:{_MOST_NODES}", "--rendezvous", self.run]
        self.nodes.append(Command("run", "config.yaml", *settings, *meeting, cwd=self.folder))
        return self.nodes[-1]

    def formations(self) -> list[dict]:
        return rows(self.run, ("start", "restart"), "events.jsonl")

    def members(self) -> list[int]:
        """Return the process ids of the launchers in the latest group. The first is the writer."""
        formations = self.formations()
        return [int(name.rpartition(":")[2]) for name in formations[-1]["nodes"]] if formations else []

    def writer(self) -> Command:
        return next(node for node in self.nodes if node.pid == self.members()[0])

    def settle(self, since: int, nodes: list[Command] | None = None) -> None:
        """Wait until a group that is newer than `since` formations has exactly these nodes, and has taken steps."""
        expected = nodes or self.nodes

        def trains() -> bool:
            for node in expected:
                check(node.status is None, f"a node has ended with status {node.status}:\n{node.stderr}")
            formations = self.formations()
            is_complete = len(formations) > since and sorted(self.members()) == sorted(node.pid for node in expected)
            return is_complete and last_step(self.run) > formations[-1]["step"] + 1

        try:
            wait_until(trains, "the nodes to train again", pause=0.05)
        except TimeoutError as error:
            raise TimeoutError("\n\n".join([str(error), *(node.stderr[-1500:] for node in self.nodes)])) from None

    def kill(self, node: Command) -> None:
        node.kill()
        self.nodes.remove(node)

    def strike(self, kind: str) -> None:
        victim = self.writer() if kind.endswith("writer") else self.chance.choice(self.nodes)
        others = [node for node in self.nodes if node is not victim]
        since = len(self.formations())
        if kind == "killed worker":
            self.chance.choice(victim.workers()).kill()
        elif kind == "frozen worker":
            self.chance.choice(victim.workers()).suspend()
        elif kind in ("frozen node", "frozen writer"):
            victim.signal_all(signal.SIGSTOP)
            self.settle(since, others)
            since = len(self.formations())
            victim.signal_all(signal.SIGCONT)
        elif kind == "signal":
            victim.signal_all(signal.SIGTERM)
            self.nodes.remove(victim)
            victim.wait(143)
        elif kind == "killed in a handover":
            self._kill_in_handover(victim)
        else:
            self.kill(victim)
            if kind == "killed while regrouping":
                time.sleep(0.25 * self.chance.random())
                self.kill(self.chance.choice(others))
        self.settle(since)

    def _kill_in_handover(self, victim: Command) -> None:
        """Add a node, and have `victim` die if it sends a part of the state. If another sends it, kill the victim."""
        order = self.folder / f"die-in-handover-{victim.pid}"
        order.touch()
        newcomer = self.add()
        wait_until(lambda: victim.status is not None or newcomer.pid in self.members(), "the handover")
        self.kill(victim)
        order.unlink()  # a long trial uses each process id several times

    def close(self) -> None:
        for node in self.nodes:
            with suppress(psutil.Error):
                node.kill()


@leaves_nothing
def churn_nodes(folder: Path, faults: int, seed: int) -> Counter:
    """Strike `faults` times, and add nodes in between. Check that no step is lost, and that the bits are right."""
    config = workload.config(10**7) | {
        "callbacks": [{"name": f"{Path(__file__).with_name('commits.py')}:RecordCommits"}]
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | {"checkpoint": {"every": 10, "keep": 2}}))
    (folder / "slow").write_text("0.01")
    chance = random.Random(seed)
    fleet = Fleet(folder, chance)
    done = Counter()
    try:
        while done.total() < faults:
            kind = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))[0]
            wanted = 3 if kind in _NEED_THREE_NODES else chance.randint(2, 3)
            if len(fleet.nodes) < wanted:
                since = len(fleet.formations())
                while len(fleet.nodes) < wanted:
                    fleet.add()
                fleet.settle(since)
            time.sleep(0.1 * chance.random())
            fleet.strike(kind)
            done[kind] += 1
        Command("stop", fleet.run, cwd=folder).wait()
        for node in fleet.nodes:
            node.wait()
    finally:
        fleet.close()
    _check_no_step_was_lost(folder, fleet)
    steps = summary(fleet.run)["steps"]
    (folder / "slow").unlink()
    unbroken = ["output=unbroken", "checkpoint.every=1 hour", "callbacks=[]", "--stop-after", steps]
    Command("run", "config.yaml", *unbroken, cwd=folder).wait(timeout=3600)
    check(summary(fleet.run)["weights_sha256"] == summary(folder / "unbroken")["weights_sha256"], "another hash")
    for kind in ("train", "eval"):
        ours, expected = (_without_times(rows(run, kind)) for run in (fleet.run, folder / "unbroken"))
        check(ours == expected, f"the log's {kind} rows are not those of the unbroken run")
    return done


def _without_times(logged: list[dict]) -> list[dict]:
    return [{key: value for key, value in row.items() if key != "seconds"} for row in logged]


def _check_no_step_was_lost(folder: Path, fleet: Fleet) -> None:
    restarts = rows(fleet.run, "restart", "events.jsonl")
    went_back = [row for row in restarts if row["redone_steps"] or not row["from_memory"]]
    check(not went_back, f"the run went back to an earlier step: {went_back}")
    for file in folder.glob("commits-*"):
        steps = list(map(int, file.read_text().split()))
        check(steps == sorted(set(steps)), f"{file.name} has committed a step twice")
