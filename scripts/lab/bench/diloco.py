"""DiLoCo on configs/diloco.yaml: its loss and its bytes against all-reduce, and its time on a slow link."""

from collections.abc import Iterator
from pathlib import Path

from lab.bench.common import spread
from lab.network import Network
from lab.processes import ROOT, Command, rows, summary

CONFIG = ROOT / "configs/diloco.yaml"
STEPS, AFTER = 1200, 300  # of that config
SHORT, SHORT_AFTER = 360, 90
ON_LINKS = {
    "all-reduce": "{backend: all-reduce}",
    "gossip, Choco with sign": "{backend: gossip, algorithm: choco}",
    "DiLoCo, 4 bits": "{diloco: {replicas: 4, bits: 4}}",
    "DiLoCo, 4 bits, 3 fragments": "{diloco: {replicas: 4, bits: 4, fragments: 3}}",
}


def quality(folder: Path) -> Iterator[list]:
    """The replicas are virtual, so one worker gives the losses of four. The bytes are from four."""
    methods = {"all-reduce": "sync.diloco=false", "DiLoCo, 4 bits": "sync.diloco.replicas=4"}
    losses = {name: [] for name in methods}
    for seed in range(3):
        settings = ["workers=1", "threads=1", f"seed={seed}"]
        runs = {n: Command("run", CONFIG, f"output={n}{seed}", m, *settings, cwd=folder) for n, m in methods.items()}
        for name, command in runs.items():
            command.wait(timeout=1800)
            losses[name].append(summary(folder / f"{name}{seed}")["val_loss"])
    sent = []
    for number, method in enumerate(("sync.diloco=false", "sync.diloco.after=0")):
        Command("run", CONFIG, f"output={number}", method, "--stop-after", 60, cwd=folder).wait()
        sent.append(summary(folder / str(number))["bytes_sent"] / 60)
    totals = STEPS * sent[0], AFTER * sent[0] + (STEPS - AFTER) * sent[1]
    yield ["", "validation loss", "mean", "bytes a step from each worker", "MB in the whole run"]
    for (name, found), each, total in zip(losses.items(), sent, totals, strict=True):
        yield [name, spread(found, ".3f"), f"{sum(found) / 3:.4f}", f"{each:,.0f}", f"{total / 1e6:,.0f}"]


def _on_links(folder: Path, run: Path, sync: str, *more: object) -> dict:
    with Network(2, "20mbit") as network:
        words = ["run", CONFIG, f"output={run}", f"sync={sync}", "workers=1", "threads=1", f"stop={SHORT}", "--resume"]
        words += [
            "eval.every=30",
            "data.args.val_fraction=0.001",
            "--nodes",
            2,
            "--rendezvous",
            f"{network.address(0)}:29400",
        ]
        nodes = [Command(*words, *more, cwd=folder, namespace=namespace) for namespace in network.names]
        try:
            for node in nodes:
                node.wait(timeout=1800)
        finally:
            for node in nodes:
                node.kill()
    return summary(run)


def slow_link(folder: Path) -> Iterator[list]:
    """Each run stops once where DiLoCo's local steps begin, so that the later ones can be told apart."""
    runs = {name: folder / str(number) for number, name in enumerate(ON_LINKS)}
    found = {
        n: [_on_links(folder, runs[n], s, *more) for more in (("--stop-after", SHORT_AFTER), ())]
        for n, s in ON_LINKS.items()
    }
    goal = max(last["val_loss"] for _, last in found.values())
    yield [
        "2 hosts, 20 Mbit/s",
        f"seconds to {goal:.3f}",
        "final loss",
        "seconds",
        "MB",
        "later steps: computing",
        "kB each",
    ]
    for name, (first, last) in found.items():
        step = next(row["step"] for row in rows(runs[name], "eval") if row["val_loss"] <= goal)
        phases = {phase: seconds - first["seconds"][phase] for phase, seconds in last["seconds"].items()}
        yield [
            name,
            f"{rows(runs[name])[step - 1]['seconds']:.0f}",
            f"{last['val_loss']:.3f}",
            f"{last['total_seconds']:.0f}",
            f"{last['bytes_sent'] / 1e6:.0f}",
            f"{1 - phases['sync'] / sum(phases.values()):.0%}",
            f"{(last['bytes_sent'] - first['bytes_sent']) / (SHORT - SHORT_AFTER) / 1e3:.1f}",
        ]
