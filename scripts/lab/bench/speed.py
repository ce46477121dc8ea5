"""Samples a second of vbtrain's command line and of its rivals, on 2 workers, in interleaved rounds."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import yaml

from lab.bench import rivals
from lab.bench.common import spread
from lab.processes import ROOT, Command, last_step, on_ranks, rows, wait_until
from lab.release.cases import RELEASES
from lab.release.compare import Version, unpack

ROUNDS = int(os.environ.get("ROUNDS", 11))
OWN = Path(__file__).with_name("own.py")
RIVALS = ["DDP", "Accelerate", "Lightning"]
TUNED = [f"{rival} channels_last" for rival in RIVALS]
BASE = {"workers": 2, "threads": 1, "stop": 10**6, "data": "fashion-mnist", "batch": {"size": 64, "micro": 32}}
BASE |= {"optimizer": {"lr": 0.01, "momentum": 0.9}, "lr": {"rule": "constant"}, "eval": {"every": "1 hour"}}
CHANGING = ["batch={trace: changing.csv, micro: 32, trace_end: repeat}"]

# For each workload: its config, its timed steps, vbtrain's variants, and the rivals.
WORKLOADS = {
    "mlp": ({"model": f"{OWN}:mlp"}, 160, {"exact": ["exact=true"]}, [*RIVALS, "limit"]),
    "cnn": (
        {"model": f"{OWN}:cnn"},
        120,
        {"exact": ["exact=true"], "linear": ["lr.rule=linear"], "adascale": ["lr.rule=adascale"]},
        [*RIVALS, *TUNED, "fairscale channels_last", "limit channels_last"],
    ),
    "resnet18": (
        {"model": f"{OWN}:resnet18", "data": f"{OWN}:noise"},
        10,
        {},
        [*RIVALS, *TUNED, "limit"],
    ),
    "gpt": (
        {"model": "gpt", "data": {"name": "text", "args": {"context": 64}}, "batch": {"size": 16, "micro": 8}}
        | {"optimizer": {"name": "adamw", "lr": 0.001}},
        30,
        {},
        [*RIVALS, "limit"],
    ),
    "accumulate": (
        {"model": f"{OWN}:cnn", "batch": {"size": 512, "micro": 32}},
        24,
        {},
        ["DDP channels_last", "limit channels_last"],
    ),
    "changing": ({"model": f"{OWN}:cnn", "batch": {"size": 256, "micro": 32}}, 64, {"changing": CHANGING}, []),
}


def vbtrain(folder: Path, overrides: list[str], warm: int, steps: int) -> tuple[float, float]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    Command("run", "config.yaml", "output=run", "--stop-after", steps, *overrides, cwd=folder).wait()
    return speed_and_loss(folder / "run", warm)


def speed_and_loss(run: Path, warm: int) -> tuple[float, float]:
    """Return the samples a second and the mean loss of a run's steps after the first `warm`."""
    before, *timed = rows(run)[warm - 1 :]
    speed = (timed[-1]["samples"] - before["samples"]) / (timed[-1]["seconds"] - before["seconds"])
    return speed, statistics.fmean(row["loss"] for row in timed)


def against_peers(name: str) -> Callable[[Path], Iterator[list]]:
    settings, timed, variants, others = WORKLOADS[name]
    warm = max(3, timed // 4)

    def benchmark(folder: Path) -> Iterator[list]:
        (folder / "config.yaml").write_text(yaml.safe_dump(BASE | settings))
        (folder / "changing.csv").write_text(
            "\n".join(str(256 + sign * gap) for gap in (3, 77, 40, 121, 18, 99, 55, 128) for sign in (1, -1))
        )
        own = {f"vbtrain {label}".strip(): overrides for label, overrides in {"": [], **variants}.items()}
        results = {label: [] for label in [*own, *others]}
        for number in range(ROUNDS):
            for label in random.Random(number).sample(list(results), len(results)):  # so that no place favours one
                results[label].append(
                    vbtrain(folder, own[label], warm, warm + timed)
                    if label in own
                    else on_ranks(rivals.run, 2, label, folder / "config.yaml", [], warm, warm + timed)[0]
                )
        ours, our_loss = map(statistics.median, zip(*results["vbtrain"], strict=True))
        yield ["trainer", "samples/s: median (range)", "vbtrain / this", "loss"]
        for label, found in results.items():
            speeds, losses = zip(*found, strict=True)
            if label.split()[0] in RIVALS and abs(losses[0] - our_loss) > 0.05 * our_loss:
                raise AssertionError(f"{label} reached a loss of {losses[0]}, and vbtrain {our_loss}")
            yield [
                label,
                spread(speeds),
                f"{ours / statistics.median(speeds):.2f}",
                "" if "limit" in label else f"{losses[0]:.3f}",
            ]

    return benchmark


def against_releases(folder: Path) -> Iterator[list]:
    """The working tree against each release, compared within each round."""
    with ExitStack() as servers:
        trees = {"working tree": ROOT} | {commit: unpack(commit, folder / commit) for commit in RELEASES}
        versions = {name: servers.enter_context(Version(tree, folder)) for name, tree in trees.items()}
        yield ["model", "version", "samples/s: median (range)", "working tree / this"]
        for model in ("mlp", "cnn"):
            settings, timed, _, _ = WORKLOADS[model]
            (folder / "config.yaml").write_text(yaml.safe_dump(BASE | settings))
            speeds: dict[str, list[float]] = {name: [] for name in versions}
            for number in range(ROUNDS):
                for name in random.Random(number).sample(list(versions), len(versions)):
                    shutil.rmtree(folder / "run", ignore_errors=True)
                    versions[name].run("vbtrain", "run", "config.yaml", "output=run", "--stop-after", timed * 5 // 4)
                    speeds[name].append(speed_and_loss(folder / "run", timed // 4)[0])
            for name, found in speeds.items():
                ratios = [ours / other for ours, other in zip(speeds["working tree"], found, strict=True)]
                yield [model, name, spread(found), spread(ratios, ".2f")]


DDP_SCRIPT = """
import numpy, torch, torch.distributed as dist, pathlib
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.randn(32, 64)).sum().backward()
optimizer.step()
pathlib.Path("stepped").touch()
dist.destroy_process_group()
"""


def startup(folder: Path) -> Iterator[list]:
    """Fresh interpreters, as from a shell."""
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"model": "mlp", "data": "digits", "batch": 64, "stop": 1, "workers": 2})
    )
    (folder / "ddp.py").write_text(DDP_SCRIPT)
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "ddp.py"]
    programs = {
        "vbtrain run": (["vbtrain", "run", "config.yaml", "output=run"], lambda: last_step(folder / "run")),
        "torchrun with a DDP script": (torchrun, (folder / "stepped").exists),
    }
    seconds = defaultdict(list)
    for _ in range(3):
        shutil.rmtree(folder / "run", ignore_errors=True)
        (folder / "stepped").unlink(missing_ok=True)
        for name, (words, stepped) in programs.items():
            started, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(
                [sys.executable, "-m", *words], cwd=folder, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, **quiet
            ):
                wait_until(stepped, "the first step")
                seconds[name].append(time.perf_counter() - started)
    yield ["command", "seconds to the first step"]
    yield from ([name, spread(times, ".1f")] for name, times in seconds.items())
