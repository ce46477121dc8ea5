"""Kill, freeze and restart an exact run at seeded random moments. It must end in the unbroken run's hash."""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from lab import workload
from lab.processes import Command, last_step, processes_in, rows, summary, wait_until


def unbroken_hash(folder: Path, steps: int) -> str:
    (folder / "config.yaml").write_text(yaml.safe_dump(workload.config(steps)))
    Command("run", "config.yaml", "output=unbroken", "checkpoint.every=1000", cwd=folder).wait(timeout=600)
    return summary(folder / "unbroken")["weights_sha256"]


def check(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def require_nothing_left(folder: Path, shared_memory_before: set[str]) -> None:
    wait_until(lambda: not processes_in(folder), "every process to end", 30)
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory_before, "shared memory to be freed", 30)
    check(not (left := list((folder / "tmp").glob("vbtrain*"))), f"socket files are left: {left}")


def kill_all_reduce(folder: Path, kills: int, seed: int) -> Counter:
    """A run that finishes before the kills are used up is checked, and another begins."""
    chance, steps, done, before = random.Random(seed), 20 + 3 * kills, Counter(), set(os.listdir("/dev/shm"))
    expected, number = unbroken_hash(folder, steps), 0
    while done.total() < kills:
        number += 1
        run = folder / f"run-{number}"
        while not (run / "summary.json").exists():
            settings = [f"output={run}", f"workers={chance.randint(1, 4)}", f"data.loaders={chance.choice([0, 0, 1])}"]
            command = Command("run", "config.yaml", "--resume", "restarts=1000", *settings, cwd=folder)
            try:
                while command.status is None and done.total() < kills:
                    done.update(_strike(command, run, chance))
                check(command.wait(None).status in (0, -signal.SIGKILL), f"the run failed:\n{command.stderr}")
            finally:
                command.kill()
            wait_until(lambda: not processes_in(folder), "the workers to die with their launcher", 30)
        check(summary(run)["weights_sha256"] == expected, f"{run} has another hash")
        check([row["step"] for row in rows(run)] == list(range(1, steps + 1)), f"{run} has missing or repeated steps")
    require_nothing_left(folder, before)
    return done


def _strike(command: Command, run: Path, chance: random.Random) -> list[str]:
    moment, victim = chance.choice(["at any time", "in a step", "in a save"]), chance.choice(["launcher", "worker"])
    delay, pick, target = chance.random(), chance.random(), last_step(run) + chance.randint(1, 4)
    if moment == "in a step":
        wait_until(lambda: last_step(run) >= target or command.status is not None, "a step", pause=0.002)
    elif moment == "in a save":
        wait_until(lambda: any(run.glob("checkpoints/.*.tmp-*")) or command.status is not None, "a save", pause=0.0005)
    time.sleep(delay * {"at any time": 0.5, "in a step": 0.02, "in a save": 0.002}[moment])
    workers = command.workers()
    if command.status is not None or (victim == "worker" and not workers):
        return []
    with suppress(psutil.NoSuchProcess):
        if victim == "launcher":
            command.kill()
        else:
            workers[int(pick * len(workers))].kill()
            wait_until(lambda: not set(workers) & set(command.workers()), "the workers to be replaced")
        return [f"{victim} {moment}"]
    return []


class Swarm:
    """Peers that were each started by a command of their own."""

    TIMEOUT = 4

    def __init__(self, folder: Path, *settings: str) -> None:
        self.folder, self.settings = folder, ["sync.backend=dht", f"sync.timeout={self.TIMEOUT}", *settings]
        self.peers: dict[Path, Command] = {}
        self._started: list[Command] = []
        (folder / "tmp").mkdir(exist_ok=True)

    def add(self, *settings: str, **how: object) -> Path:
        run = self.folder / f"peer-{len(self._started)}"
        addresses = [(peer / "peer.txt").read_text().strip() for peer in self.peers if (peer / "peer.txt").exists()]
        words = [*self.settings, "checkpoint.every=50", f"sync.peers={addresses[-1:]}", f"output={run}", *settings]
        env = {"TMPDIR": str(self.folder / "tmp")} | how.pop("env", {})
        self.peers[run] = Command("run", "config.yaml", *words, cwd=self.folder, env=env, **how)
        self._started.append(self.peers[run])
        return run

    def advance(self, peers: list[Path], steps: int = 2) -> None:
        """Wait until these peers have all gone beyond the furthest."""
        target = max(map(last_step, self.peers)) + steps

        def there() -> bool:
            for peer in peers:
                check(self.peers[peer].status is None, f"{peer.name} has ended:\n{self.peers[peer].stderr}")
            return min(map(last_step, peers)) >= target

        wait_until(there, f"step {target}")

    def finish(self) -> set[str]:
        (self.folder / "slow").unlink(missing_ok=True)
        for command in self.peers.values():
            command.wait(timeout=600)
        return {summary(peer)["weights_sha256"] for peer in self.peers}

    def __enter__(self) -> "Swarm":
        return self

    def __exit__(self, *_: object) -> None:
        for command in self._started:
            command.kill()


def churn_swarm(folder: Path, events: int, seed: int, transport: str, mid_round: bool) -> dict[str, list[float]]:
    """Returns the seconds from each event until training went on. Kills take the oldest peer, so all are replaced."""
    chance, seconds, before = random.Random(seed), defaultdict(list), set(os.listdir("/dev/shm"))
    expected = unbroken_hash(folder, 60 + 20 * events)
    (folder / "slow").write_text("0.08")
    with Swarm(folder, f"sync.transport={transport}") as swarm:
        for _ in range(3):
            swarm.advance([swarm.add()], 1)
        founders = set(swarm.peers)
        while (done := sum(map(len, seconds.values()))) < events or founders & set(swarm.peers):
            kind = "kill" if mid_round or done >= events else chance.choice(["kill", "kill", "freeze", "join"])
            if len(swarm.peers) < 3 or (kind == "join" and len(swarm.peers) < 4):
                started = time.monotonic()
                swarm.advance([swarm.add()], 1)
                seconds["join"] += [] if mid_round else [time.monotonic() - started]
                continue
            time.sleep(0.2 * chance.random())
            victim = chance.choice(list(swarm.peers)) if kind == "freeze" else next(iter(swarm.peers))
            command, others = swarm.peers[victim], [peer for peer in swarm.peers if peer != victim]
            if kind == "freeze":
                command.signal_all(signal.SIGSTOP)
            elif mid_round:
                (folder / "order").write_text(str(chance.randrange(4)))
                (folder / "order").rename(folder / f"die-{command.pid}")
                command.wait(-signal.SIGKILL)
            else:
                command.kill()
            started = time.monotonic()
            swarm.advance(others)
            seconds["freeze" if kind == "freeze" else "kill"].append(time.monotonic() - started)
            if kind == "freeze":
                command.signal_all(signal.SIGCONT)
                swarm.advance(list(swarm.peers))
            else:
                del swarm.peers[victim]
        check(swarm.finish() == {expected}, "the swarm ended in another hash")
    require_nothing_left(folder, before)
    return {kind: times for kind, times in seconds.items() if times}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("scenario", nargs="?", choices=["all", "kills", "swarm", "p2p"], default="all")
    parser.add_argument("--events", type=int, help="default: 100 kills, 50 swarm events, 30 mid-round kills over p2p")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for scenario, events in {"kills": 100, "swarm": 50, "p2p": 30}.items():
        if arguments.scenario not in ("all", scenario):
            continue
        with tempfile.TemporaryDirectory() as name:
            folder, events = Path(name).resolve(), arguments.events or events
            if scenario == "kills":
                found = [
                    f"{count} of a {kind}"
                    for kind, count in sorted(kill_all_reduce(folder, events, arguments.seed).items())
                ]
            else:
                times = churn_swarm(
                    folder, events, arguments.seed, *(("p2p", True) if scenario == "p2p" else ("gloo", False))
                )
                found = [
                    f"{len(each)} x {kind} (training again within {max(each):.1f} s)" for kind, each in times.items()
                ]
        print(f"{scenario}: the unbroken run's hash, and nothing left behind, after {', '.join(found)}", flush=True)


if __name__ == "__main__":
    main()
