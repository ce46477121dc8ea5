"""What a run keeps of its speed while its nodes are killed, beside torchft and torchrun, and on a replayed log.

Nodes are real commands that import torch anew. All run in a network namespace, as torchft listens on every address.
"""

import compileall
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from lab.bench import spot_programs
from lab.bench.common import spread
from lab.network import Network
from lab.processes import ROOT, summary, wait_until
from vbtrain.schedule.availability import read_availability

_PROGRAMS = spot_programs.__file__
_PERIOD_SECONDS = 15.0
_KILLS = 6
_FREEZES = 3
_REPLAY_SECONDS = 240.0
_REPLAY_NODES = 4
# torchft needs a version of opentelemetry that wandb does not accept, so it is installed beside the environment.
_TORCHFT = ["torchft==0.2.0", "opentelemetry-exporter-otlp-proto-http~=1.39.0"]
_TORCHFT_FOLDER = Path(sys.prefix) / "torchft"

_CONFIG = {
    "exact": True,
    "stop": 1_000_000,
    "output": "run",
    "loss": f"{_PROGRAMS}:loss",
    "model": {"name": f"{_PROGRAMS}:model"},
    "data": {"name": f"{_PROGRAMS}:data"},
    "batch": {"size": spot_programs.BATCH, "micro": spot_programs.MICRO},
    "optimizer": {"name": "adamw", "lr": 0.001},
    "callbacks": [{"name": f"{_PROGRAMS}:recorder"}],
}
_VBTRAIN = ["-m", "vbtrain", "run", "config.yaml", "--resume", "--nodes", "1:4", "--rendezvous", "./meet"]
_TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1:3", "--max-restarts=1000", "--local-addr=127.0.0.1"]
_TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--rdzv-id=spot"]
_TORCHRUN += ["--rdzv-conf=is_host=false,last_call_timeout=1,keep_alive_interval=1"]
# Each system's command for a node, and that of the coordinator which it needs. Coordinators are never killed.
_SYSTEMS = {
    "vbtrain": (_VBTRAIN, None),
    "torchft": ([_PROGRAMS, "train_with_torchft", "http://127.0.0.1:29400"], [_PROGRAMS, "serve_lighthouse", "29400"]),
    "torchrun with DDP": ([*_TORCHRUN, _PROGRAMS, "train_with_ddp"], [_PROGRAMS, "serve_store", "29400"]),
}


class Trial:
    """The nodes of one system, in a folder of their own."""

    def __init__(self, folder: Path, system: str, namespace: str) -> None:
        compileall.compile_dir(ROOT / "vbtrain", quiet=1)  # as pip does, or each node's start would include this
        self.folder = folder / system.split()[0]
        self.folder.mkdir()
        (self.folder / "config.yaml").write_text(yaml.safe_dump(_CONFIG))
        (self.folder / "progress").touch()
        paths = [str(ROOT), *([str(_TORCHFT_FOLDER)] if system == "torchft" else [])]
        self._env = os.environ | {"PYTHONPATH": ":".join(paths), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self._namespace = namespace
        self._command, coordinator = _SYSTEMS[system]
        self.nodes: list[subprocess.Popen] = []
        self._coordinators = [self._start(coordinator)] if coordinator else []

    def _start(self, arguments: list[str], **env: str) -> subprocess.Popen:
        with (self.folder / "output").open("a") as output:
            command = ["ip", "netns", "exec", self._namespace, sys.executable, *arguments]
            return subprocess.Popen(command, cwd=self.folder, env=self._env | env, stdout=output, stderr=output)

    def add(self) -> None:
        self.nodes.append(self._start(self._command))

    def signal(self, node: subprocess.Popen, number: int) -> None:
        """Signal all of a node's processes, as losing the machine would end them all."""
        with suppress(psutil.Error):
            for process in [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]:
                with suppress(psutil.Error):
                    process.send_signal(number)

    def kill(self, node: subprocess.Popen) -> None:
        self.signal(node, signal.SIGKILL)
        node.wait(30)
        self.nodes = [other for other in self.nodes if other is not node]

    def progress(self) -> list[tuple[float, int, int]]:
        lines = (self.folder / "progress").read_text().split("\n")[:-1]
        return [(float(at), int(samples), int(nodes)) for at, samples, nodes in map(str.split, lines)]

    def samples(self) -> int:
        return self.progress()[-1][1]

    def trains_on(self, count: int, since: float) -> float:
        """Wait for a step of `count` nodes, and return how long after `since` it was committed."""
        found = wait_until(
            lambda: [at for at, _, nodes in self.progress() if at > since and nodes == count], "a step", 180, 0.1
        )
        return found[0] - since

    def unhurt_rate(self, count: int) -> float:
        """Start `count` nodes, and return their samples a second."""
        for _ in range(count):
            self.add()
        self.trains_on(count, time.time())
        time.sleep(3)
        first = self.progress()[-1]
        time.sleep(_PERIOD_SECONDS)
        last = self.progress()[-1]
        return (last[1] - first[1]) / (last[0] - first[0])

    def has_unbroken_hash(self) -> bool:
        """Stop a vbtrain run, and compare it with one on a single worker that nothing has disturbed."""
        self._start(["-m", "vbtrain", "stop", "run"]).wait(300)
        ours = summary(self.folder / "run")
        alone = ["output=unbroken", "callbacks=[]", "--stop-after", str(ours["steps"])]
        self._start(["-m", "vbtrain", "run", "config.yaml", *alone], NO_SLEEP="1").wait(600)
        return ours["weights_sha256"] == summary(self.folder / "unbroken")["weights_sha256"]

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        for process in [*self.nodes, *self._coordinators]:
            self.kill(process)


def kills(folder: Path) -> Iterator[list]:
    """Kill the oldest of three nodes every 15 s, and start it again at once."""
    if not _TORCHFT_FOLDER.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", _TORCHFT_FOLDER]
        subprocess.run([*pip, _TORCHFT[1]], check=True)
        subprocess.run([*pip, "--no-deps", _TORCHFT[0]], check=True)
    yield ["3 nodes", "unhurt samples/s", "kept", "s from a kill to the next step", "from a freeze", "unbroken hash"]
    for system in _SYSTEMS:
        with Network(1) as network, Trial(folder, system, network.names[0]) as trial:
            rate = trial.unhurt_rate(3)
            before = trial.samples()
            killed_at = []
            for _ in range(_KILLS):
                killed_at.append(time.time())
                trial.kill(trial.nodes[0])
                trial.add()
                time.sleep(killed_at[-1] + _PERIOD_SECONDS - time.time())
            kept = (trial.samples() - before) / (time.time() - killed_at[0]) / rate
            # A step that ends within moments of the kill was already complete.
            pauses = [
                min((at - kill for at, _, _ in trial.progress() if at > kill + 0.05), default=None)
                for kill in killed_at
            ]
            measured = [pause for pause in pauses if pause is not None]
            row = [system, f"{rate:.0f}", f"{kept:.1%}", spread(measured, ".2f") if measured else "never"]
            if system == "vbtrain":
                yield [*row, spread(_freezes(trial), ".2f"), "yes" if trial.has_unbroken_hash() else "NO"]
            else:
                yield [*row, "", ""]


def _freezes(trial: Trial) -> list[float]:
    pauses = []
    for node in trial.nodes[:_FREEZES]:
        trial.trains_on(3, time.time())
        frozen_at = time.time()
        trial.signal(node, signal.SIGSTOP)
        pauses.append(trial.trains_on(2, frozen_at))
        trial.signal(node, signal.SIGCONT)
    trial.trains_on(3, time.time())
    return pauses


def replay(folder: Path) -> Iterator[list]:
    """Kill and start nodes as a log of available machines says. SPOT_LOG may name a log other than spot_log.csv.

    Goodput is the samples that the run has kept, as a share of what its nodes could do in the time that they were up.
    That time includes each node's start.
    """
    path = Path(os.environ.get("SPOT_LOG") or Path(__file__).with_name("spot_log.csv"))
    times, machines = read_availability(path)
    counts = [round(_REPLAY_NODES * count / max(machines)) for count in machines]
    moments = [_REPLAY_SECONDS * (at - times[0]) / (times[-1] - times[0]) for at in times]
    with Network(1) as network, Trial(folder, "vbtrain", network.names[0]) as trial:
        rate_of_one = trial.unhurt_rate(max(1, counts[0])) / max(1, counts[0])
        before = trial.samples()
        began = time.time()
        node_seconds = 0.0
        losses = 0
        for count, next_moment in zip(counts, moments[1:], strict=False):
            while len(trial.nodes) > count:
                trial.kill(trial.nodes[-1] if losses % 2 else trial.nodes[0])
                losses += 1
            while len(trial.nodes) < count:
                trial.add()
            changed_at = time.time()
            time.sleep(max(0, began + next_moment - changed_at))
            node_seconds += count * (time.time() - changed_at)
        goodput = (trial.samples() - before) / (node_seconds * rate_of_one)
        mean_nodes = node_seconds / (time.time() - began)
        if not trial.nodes:
            trial.add()
        trial.trains_on(len(trial.nodes), time.time())
        has_hash = trial.has_unbroken_hash()
        ended = summary(trial.folder / "run")
        restarts = ended["restarts"] - ended["restarts_from_memory"]
    yield ["log", "mean nodes", "nodes lost", "returns to a checkpoint", "goodput", "unbroken hash"]
    yield [path.name, f"{mean_nodes:.2f}", losses, restarts, f"{goodput:.1%}", "yes" if has_hash else "NO"]
