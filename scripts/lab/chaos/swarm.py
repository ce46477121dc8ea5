"""Faults of a swarm's peers."""

import random
import signal
import time
from collections import defaultdict
from pathlib import Path

from lab.chaos.checks import check, leaves_nothing, unbroken_hash
from lab.processes import Command, last_step, processes_in, rows, summary, wait_until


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

    def kill_and_resume_all(self) -> None:
        """Until they train as one swarm again."""
        for command in self.peers.values():
            command.kill()
        wait_until(lambda: not processes_in(self.folder), "the peers to die", 30)
        told = {peer: len(rows(peer, "members", "events.jsonl")) for peer in self.peers}
        for peer in self.peers:
            self.peers[peer] = Command("resume", peer, cwd=self.folder, env={"TMPDIR": str(self.folder / "tmp")})
            self._started.append(self.peers[peer])

        def reunited(peer: Path) -> bool:
            check(self.peers[peer].status is None, f"{peer.name} has ended:\n{self.peers[peer].stderr}")
            newer = rows(peer, "members", "events.jsonl")[told[peer] :]
            return bool(newer) and len(newer[-1]["members"]) == len(self.peers)

        wait_until(lambda: all(map(reunited, self.peers)), "one swarm again")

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


@leaves_nothing
def churn_swarm(
    folder: Path, events: int, seed: int, transport: str, mid_round: bool, every_kind: bool = False
) -> dict[str, list[float]]:
    """Returns the seconds from each event until training went on. Kills take the oldest peer, so all are replaced."""
    chance, seconds = random.Random(seed), defaultdict(list)
    expected = unbroken_hash(folder, 60 + 20 * events)
    (folder / "slow").write_text("0.08")
    kinds = ["kill", "kill", "freeze", "join", *(["hang-up", "all killed", "slow micro-batches"] if every_kind else [])]
    with Swarm(folder, f"sync.transport={transport}") as swarm:
        for _ in range(3):
            swarm.advance([swarm.add()], 1)
        founders = set(swarm.peers)
        while (done := sum(map(len, seconds.values()))) < events or founders & set(swarm.peers):
            kind = "kill" if mid_round or done >= events else chance.choice(kinds)
            if len(swarm.peers) < 3 or (kind == "join" and len(swarm.peers) < 4):
                started = time.monotonic()
                swarm.advance([swarm.add()], 1)
                seconds["join"] += [] if mid_round else [time.monotonic() - started]
                continue
            time.sleep(0.2 * chance.random())
            if kind in ("all killed", "slow micro-batches"):
                started = time.monotonic()
                if kind == "all killed":
                    swarm.kill_and_resume_all()
                else:
                    (folder / "slow").write_text(str(Swarm.TIMEOUT + 2))
                    time.sleep(1)
                    (folder / "slow").write_text("0.08")
                swarm.advance(list(swarm.peers))
                seconds[kind].append(time.monotonic() - started)
                continue
            victim = chance.choice(list(swarm.peers)) if kind == "freeze" else next(iter(swarm.peers))
            command, others = swarm.peers[victim], [peer for peer in swarm.peers if peer != victim]
            if kind == "freeze":
                command.signal_all(signal.SIGSTOP)
            elif kind == "hang-up":
                command.signal_all(signal.SIGHUP)
                command.wait(129)
            elif mid_round:
                (folder / "order").write_text(str(chance.randrange(4)))
                (folder / "order").rename(folder / f"die-{command.pid}")
                command.wait(-signal.SIGKILL)
            else:
                command.kill()
            started = time.monotonic()
            swarm.advance(others)
            seconds["kill" if kind == "join" else kind].append(time.monotonic() - started)
            if kind == "freeze":
                command.signal_all(signal.SIGCONT)
                swarm.advance(list(swarm.peers))
            else:
                del swarm.peers[victim]
        check(swarm.finish() == {expected}, "the swarm ended in another hash")
    return {kind: times for kind, times in seconds.items() if times}
