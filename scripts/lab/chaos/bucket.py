"""Three nodes that share nothing but a bucket on a real MinIO server. A fourth machine steers and audits the run."""

import json
import os
import random
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from lab import stores
from lab.chaos.checks import check, unbroken_hash
from lab.network import Network
from lab.processes import Command, processes_in, rows, summary, wait_until
from lab.proxy import Proxy, at_random
from vbtrain.buckets.local import is_held
from vbtrain.buckets.pull import WRITER
from vbtrain.buckets.url import Url

_RUN = Url("s3", stores.BUCKET, "run")
_NODES = 3
_OUTSIDER = 3  # the number of the fourth machine
_WAIT_SECONDS = 240


def _workers(host: int) -> int:
    return 2 if host == 1 else 1


class _Cloud:
    """Machines in network namespaces. Each reaches the store through a proxy on its own loopback address."""

    def __init__(self, folder: Path, network: Network, proxies: list[Proxy]) -> None:
        self.folder, self.network, self.proxies = folder, network, proxies
        self.nodes: dict[int, Command] = {}
        self.started: list[Command] = []

    def command(self, host: int, *arguments: object) -> Command:
        disk = self.folder / f"disk-{host}"
        if not disk.exists():
            disk.mkdir()
            shutil.copy(self.folder / "config.yaml", disk)
            (disk / "slow").symlink_to(self.folder / "slow")
        places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME"), str(disk))
        env = self.proxies[host].variables | places
        self.started.append(Command(*arguments, cwd=disk, env=env, namespace=self.network.names[host]))
        return self.started[-1]

    def start(self, host: int) -> None:
        settings = [f"output={_RUN}", f"workers={_workers(host)}", "--nodes", f"2:{_NODES}", "--rendezvous", _RUN]
        self.nodes[host] = self.command(host, "run", "config.yaml", "--resume", *settings)

    def destroy(self, host: int) -> None:
        """Take a node away, with its disk."""
        self.nodes.pop(host).kill()
        disk = self.folder / f"disk-{host}"
        wait_until(lambda: not processes_in(disk), "a node's processes to end", 30)
        shutil.rmtree(disk)

    def is_writer(self, host: int) -> bool:
        return any(map(is_held, (self.folder / f"disk-{host}").rglob(WRITER)))

    def ask(self, *arguments: object) -> str:
        return self.command(_OUTSIDER, *arguments).wait(timeout=600).stdout

    def wait_until_training(self, workers: int) -> None:
        """Wait until the fourth machine has twice seen this many workers take further steps."""
        steps: set[int] = set()

        def trains() -> bool:
            for node in self.nodes.values():
                check(node.status is None, f"a node has ended:\n{node.stderr}")
            answer = self.command(_OUTSIDER, "status", _RUN, "--json").wait(None)
            state = json.loads(answer.stdout) if answer.status == 0 else {}
            if state.get("status") == "running" and state["workers"] == workers:
                steps.add(state["step"])
            return len(steps) > 2

        wait_until(trains, f"{workers} workers to train", _WAIT_SECONDS, pause=1)


def replace_nodes(folder: Path, rounds: int, seed: int, faulty: bool = False) -> Counter:
    """In each round, freeze the writer, replace each node in turn, and then all. `faulty` spoils some requests."""
    chance, steps, done = random.Random(seed), 400 * rounds, Counter()
    expected = unbroken_hash(folder, steps)
    (folder / "slow").write_text("0.3")
    with ExitStack() as cleanup:
        variables = cleanup.enter_context(stores.minio())
        network = cleanup.enter_context(Network(_NODES + 1))
        proxies = [cleanup.enter_context(Proxy(variables, name)) for name in network.names]
        for number, proxy in enumerate(proxies if faulty else ()):
            proxy.fault = at_random(seed + number, share=0.1)
        cloud = _Cloud(folder, network, proxies)
        cleanup.callback(lambda: [command.kill() for command in cloud.started])
        try:
            done += _strike(cloud, rounds, chance)
        except (AssertionError, TimeoutError) as error:
            error.add_note("\n".join(f"--- node {host}\n{node.stderr}" for host, node in cloud.nodes.items()))
            raise
        check(f"Steps 1 to {steps} are as logged" in cloud.ask("audit", _RUN, "--trust-code"), "the audit has failed")
        with mock.patch.dict(os.environ, variables):
            for name in ("summary.json", "metrics.jsonl"):
                (_RUN / name).download(folder / name)
    check(summary(folder)["weights_sha256"] == expected, "the run has another hash")
    check([row["step"] for row in rows(folder)] == list(range(1, steps + 1)), "the log has missing or repeated steps")
    faults = Counter(fault for proxy in proxies for _, _, fault, _ in proxy.requests if fault != "pass")
    return done + Counter({f"request with the fault '{fault}'": count for fault, count in faults.items()})


def _strike(cloud: _Cloud, rounds: int, chance: random.Random) -> Counter:
    done: Counter = Counter()
    everyone = range(_NODES)
    for host in everyone:
        cloud.start(host)
    cloud.wait_until_training(workers=4)
    check("took the change" in cloud.ask("set", _RUN, "checkpoint.every=5"), "the run has not taken a change")
    for _ in range(rounds):
        first = next(filter(cloud.is_writer, everyone))
        cloud.nodes[first].signal_all(signal.SIGSTOP)
        cloud.wait_until_training(workers=4 - _workers(first))
        cloud.nodes[first].signal_all(signal.SIGCONT)
        cloud.wait_until_training(workers=4)
        done["frozen writer"] += 1
        for host in everyone:
            time.sleep(chance.random())
            kind = chance.choice(["killed node", "killed node", "node that got SIGTERM"])
            if kind != "killed node":
                cloud.nodes[host].signal_all(signal.SIGTERM)
                cloud.nodes[host].wait(128 + signal.SIGTERM)
            cloud.destroy(host)
            cloud.start(host)
            cloud.wait_until_training(workers=4)
            done[kind] += 1
        for node in cloud.nodes.values():
            node.kill()
        for host in everyone:
            cloud.destroy(host)
        for host in everyone:
            cloud.start(host)
        cloud.wait_until_training(workers=4)
        done["loss of all nodes"] += 1
    for host, proxy in enumerate(cloud.proxies[:_NODES]):
        check(
            any("/part-" in path for method, path, _, _ in proxy.requests if method == "PUT"), f"{host} saved nothing"
        )
    (cloud.folder / "slow").unlink()
    for node in cloud.nodes.values():
        node.wait(timeout=600)
    state = json.loads(cloud.ask("status", _RUN, "--json"))
    check(state["status"] == "finished" and len(state["changes"]) == 1, f"the run's status is {state}")
    return done
