"""The gossip algorithms on configs/gossip.yaml: 8 workers on a ring."""

import signal
import statistics
from collections.abc import Iterator
from pathlib import Path

from lab.network import Network
from lab.processes import ROOT, Command, rows, summary, wait_until

CONFIG = ROOT / "configs/gossip.yaml"
EVALUATE_EVERY = 50
METHODS = {
    "all-reduce": "{backend: all-reduce}",
    "simple": "{backend: gossip, algorithm: simple}",
    "Choco, sign": "{backend: gossip, algorithm: choco}",
    "Choco, top 1%": "{backend: gossip, algorithm: choco, compressor: top-k}",
    "PowerGossip, rank 1": "{backend: gossip, algorithm: power}",
    "DeepSqueeze, sign": "{backend: gossip, algorithm: deepsqueeze}",
    "Moniqua": "{backend: gossip, algorithm: moniqua}",
}


def operators(folder: Path, *overrides: str) -> Iterator[list]:
    yield ["algorithm", "accuracy %", "MB from each worker", "seconds"]
    for number, (name, sync) in enumerate(METHODS.items()):
        Command("run", CONFIG, f"output={number}", f"sync={sync}", "eval.every=1 hour", *overrides, cwd=folder).wait(
            timeout=900
        )
        facts = summary(folder / str(number))
        yield [
            name,
            f"{100 * facts['val_accuracy']:.2f}",
            f"{facts['bytes_sent'] / 1e6:,.1f}",
            f"{facts['total_seconds']:.0f}",
        ]


def operators_on_the_cnn(folder: Path) -> Iterator[list]:
    return operators(folder, "model={name: cnn}", "stop=1 epoch", "optimizer.lr=0.05", "lr.warmup=20")


def slow_links(folder: Path) -> Iterator[list]:
    """Eight nodes, each run from the command line in a namespace of its own."""
    yield ["50 Mbit/s", "steps to 86%", "seconds", "without evaluations", "bytes_sent / interface counters"]
    for number, name in enumerate(("Choco, sign", "all-reduce")):
        run = folder / str(number)
        with Network(8, "50mbit") as network:
            words = ["run", CONFIG, f"output={run}", f"sync={METHODS[name]}", "workers=1", "threads=1"]
            words += [f"eval.every={EVALUATE_EVERY}", "--nodes", 8, "--rendezvous", f"{network.address(0)}:29400"]
            nodes = [Command(*words, cwd=folder, namespace=namespace) for namespace in network.names]
            try:
                reached = wait_until(
                    lambda run=run: [row for row in rows(run, "eval") if row["val_accuracy"] >= 0.86], "86%", 900, 0.5
                )
                for node in nodes:
                    node.signal_all(signal.SIGTERM)
                for node in nodes:
                    node.wait(None)
            finally:
                for node in nodes:
                    node.kill()
            counted = sum(map(network.bytes_sent, range(8))) / 8
        step = reached[0]["step"]
        clock = [0.0, *(row["seconds"] for row in rows(run)[:step])]
        # An evaluation of the mean model needs an uncompressed all-reduce, and is timed with the step that follows it.
        plain = [clock[done + 1] - clock[done] for done in range(step) if done % EVALUATE_EVERY]
        times = f"{clock[-1]:.1f}", f"{step * statistics.fmean(plain):.1f}"
        yield [name, step, *times, f"{summary(run)['bytes_sent'] / counted:.3f}"]
