"""Faults of elastic nodes that meet in the run folder."""

import random
import signal
import time
from collections import Counter
from pathlib import Path

from lab.chaos.checks import check, leaves_nothing, unbroken_hash
from lab.processes import Command, last_step, rows, summary, wait_until

_KINDS = ["killed node", "killed first node", "signal", "signal", "killed worker", "join", "join"]


@leaves_nothing
def churn_nodes(folder: Path, faults: int, seed: int) -> Counter:
    chance, steps, done = random.Random(seed), 60 + 70 * faults, Counter()
    expected, run, nodes, started = unbroken_hash(folder, steps), folder / "run", {}, []
    (folder / "slow").write_text("0.06")

    def add() -> None:
        workers = chance.randint(1, 2)
        settings = [f"output={run}", f"workers={workers}", "restarts=1000", "--nodes", "1:3", "--rendezvous", run]
        started.append(Command("run", "config.yaml", "--resume", *settings, cwd=folder))
        nodes[started[-1]] = workers

    def settle(formations: int) -> None:
        """Until there is a newer formation, of all the nodes, and it has trained."""

        def trains() -> bool:
            for node in nodes:
                check(node.status is None, f"a node has ended:\n{node.stderr}")
            newer = _formations(run)[formations:]
            return (
                bool(newer) and newer[-1]["workers"] == sum(nodes.values()) and last_step(run) > newer[-1]["step"] + 3
            )

        wait_until(trains, "the nodes to train again")

    try:
        add()
        add()
        settle(0)
        while done.total() < faults:
            kind, formations = chance.choice(_KINDS), len(_formations(run))
            kind = "join" if len(nodes) == 1 else "signal" if kind == "join" and len(nodes) == 3 else kind
            victim = next(filter(_is_first, nodes)) if kind == "killed first node" else chance.choice(list(nodes))
            time.sleep(0.2 * chance.random())
            if kind == "join":
                add()
            elif kind == "killed worker":
                victim.workers()[0].kill()
            else:
                victim.signal_all(signal.SIGTERM) if kind == "signal" else victim.kill()
                del nodes[victim]
            settle(formations)
            done[kind] += 1
        (folder / "slow").unlink()
        for node in nodes:
            node.wait(timeout=600)
    finally:
        for node in started:
            node.kill()
    check(summary(run)["weights_sha256"] == expected, "the run has another hash")
    check([row["step"] for row in rows(run)] == list(range(1, steps + 1)), "the log has missing or repeated steps")
    return done


def _formations(run: Path) -> list[dict]:
    return [row for kind in ("start", "restart") for row in rows(run, kind, "events.jsonl")]


def _is_first(node: Command) -> bool:
    return any(file.path.endswith("metrics.jsonl") for worker in node.workers() for file in worker.open_files())
