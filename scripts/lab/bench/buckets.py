"""What a run in a bucket costs, beside one on a local disk. The store is a MinIO server on this machine."""

import json
import os
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import yaml

from lab import stores, workload
from lab.bench.common import spread
from lab.processes import Command, wait_until
from lab.proxy import Proxy
from vbtrain import Callback
from vbtrain.buckets.index import read_index
from vbtrain.buckets.url import Url

_LAYERS = 20
_WIDTH = 2048  # 84 million parameters, which with Adam's two moments make 1.007 GB
_EVERY = 8
_SAVES = 3
_STEP_SECONDS = 2.0  # of sleep, as if a GPU were busy


def model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(_LAYERS)))


def data(split: str) -> torch.utils.data.Dataset | None:
    return torch.utils.data.TensorDataset(torch.ones(8, _WIDTH)) if split == "train" else None


def loss(model: torch.nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    return (model(batch[0]) - 1).square().mean(1).sum(), len(batch[0])


class Clock(Callback):
    """Logs when each step begins and ends. Checkpoints are saved between the steps."""

    def on_step_start(self, trainer, step) -> None:
        self._began = time.time()
        time.sleep(_STEP_SECONDS)

    def on_step_end(self, trainer, report) -> None:
        if trainer.engine.rank == 0:
            with open(os.environ["STEP_TIMES"], "a") as file:
                print(json.dumps([self._began, time.time()]), file=file)


def _measure(folder: Path, output: Path | Url, variables: dict[str, str]) -> list[str]:
    """Train with several saves, send SIGTERM, and return the row of the table."""
    log = folder / "times.jsonl"
    log.write_text("")
    env = variables | {"STEP_TIMES": str(log), "XDG_CACHE_HOME": str(folder)}
    run = Command("run", "config.yaml", f"output={output}", cwd=folder, env=env)
    last = _EVERY * (_SAVES + 1) - 1

    def has_last_checkpoint() -> bool:
        if isinstance(output, Url):
            names = [name for name in read_index(output)[0].records if name.startswith("checkpoints/")]
        else:
            names = [path.name for path in output.glob("checkpoints/step-*")]
        return any(int(name.partition("step-")[2][:8]) >= last for name in names)

    try:
        wait_until(lambda: log.read_text().count("\n") >= last or run.status is not None, "the steps", 1200)
        signalled = time.time()
        run.signal_all(signal.SIGTERM)
        wait_until(has_last_checkpoint, "the last checkpoint", pause=0.1)
        committed = time.time() - signalled
        run.wait(128 + signal.SIGTERM)
        exited = time.time() - signalled
    finally:
        run.kill()
    if not (output / "model.safetensors").stat():
        raise AssertionError(f"the model was not saved:\n{run.stderr}")
    times = [json.loads(line) for line in log.read_text().splitlines()]
    pauses = sorted(times[step][0] - times[step - 1][1] for step in range(1, last))[-_SAVES:]
    steps = statistics.fmean(ended - began for began, ended in times[_EVERY:last])
    return [spread(pauses, ".2f"), f"{steps:.2f}", f"{committed:.1f}", f"{exited:.1f}", f"{os.getloadavg()[0]:.1f}"]


def large_state(folder: Path) -> Iterator[list]:
    here = Path(__file__).resolve()
    config = {"model": {"name": f"{here}:model"}, "data": {"name": f"{here}:data"}, "loss": f"{here}:loss"}
    config |= {"callbacks": [{"name": f"{here}:Clock"}], "batch": {"size": 2, "micro": 1}, "workers": 2, "stop": 1000}
    config |= {"optimizer": {"name": "adam", "lr": 1e-6}, "checkpoint": {"every": _EVERY, "keep": 1}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    yield ["output", "pause for a save, s", "mean step, s", "SIGTERM to commit, s", "SIGTERM to exit, s", "load"]
    with stores.minio() as variables, mock.patch.dict(os.environ, variables):
        yield ["local disk", *_measure(folder, folder / "run", variables)]
        yield ["bucket", *_measure(folder, Url("s3", stores.BUCKET, "run"), variables)]


def requests(folder: Path) -> Iterator[list]:
    """Count the requests of two small nodes with default settings, over two minutes of steady training."""
    config = {key: value for key, value in workload.config(10**6).items() if key != "checkpoint"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "slow").write_text("0.1")
    run = Url("s3", stores.BUCKET, "run")
    arguments = ["run", "config.yaml", f"output={run}", "--resume", "--nodes", "2", "--rendezvous", run]
    yield ["node", "requests a minute", "PUT", "GET", "LIST", "DELETE"]
    with stores.minio() as variables, Proxy(variables) as first, Proxy(variables) as second:
        nodes = [
            Command(*arguments, cwd=folder, env=proxy.variables | {"XDG_CACHE_HOME": str(folder / str(number))})
            for number, proxy in enumerate((first, second))
        ]
        try:
            time.sleep(120)  # until checkpoints are pruned
            before = [len(proxy.requests) for proxy in (first, second)]
            time.sleep(120)
            counted = [proxy.requests[start:] for proxy, start in zip((first, second), before, strict=True)]
        finally:
            for node in nodes:
                node.kill()
    for name, made in zip(("the first", "each other"), sorted(counted, key=len, reverse=True), strict=True):
        kinds = Counter(_kind(method, path) for method, path, _, _ in made)
        yield [name, len(made) / 2, *(kinds[kind] / 2 for kind in ("PUT", "GET", "LIST", "DELETE"))]


def _kind(method: str, path: str) -> str:
    if "list-type" in path:
        return "LIST"
    return "DELETE" if path.endswith("?delete") else method
