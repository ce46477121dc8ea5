"""The real wandb, offline, and MLflow on a local store."""

import json
import random
import subprocess
import sys
import threading
import zlib

import pytest

from lab import workload
from lab.processes import ROOT, last_step, rows, wait_until
from tests.support.oracle import dataset, network, sgd
from vbtrain import Engine, Trainer
from vbtrain.trainer.trackers import feed
from vbtrain.trainer.trackers.mlflow import _allowed


def wandb_records(path):
    """Its file is a LevelDB log: blocks of 32 kB, with a header of 7 bytes before each piece of a record."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        if zlib.crc32(data[at + 6 : at + 7 + size]) != int.from_bytes(data[at : at + 4], "little"):
            return
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(record)
            record = b""


def sent(run, name):
    record = run / f".tracked-{name}.json"
    return json.loads(record.read_text())["sent"] if record.exists() else 0


@pytest.mark.slow
def test_one_tracked_run_over_a_kill_and_a_resume(project):
    from mlflow import MlflowClient

    uri, run = f"sqlite:///{project / 'tracked.db'}", project / "run"
    project.write(workload.config(10**4) | {"log": {"wandb": {"project": "p"}, "mlflow": {"uri": uri}}})
    (project / "slow").write_text("0.02")
    command = project.start("run", "config.yaml", "output=run")
    wait_until(lambda: sent(run, "mlflow") > 5 and (run / ".tracked-wandb.json").exists(), "both trackers")
    command.kill()
    (project / "slow").unlink()
    assert "cannot be" not in project.vbtrain("resume", "run", "workers=2", "--stop-after", last_step(run) + 26).stderr
    expected = {row["step"]: (row["loss"], row["samples"], row["tokens"]) for row in rows(run)}

    client = MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("vbtrain").experiment_id])
    names = ("train/loss", "train/samples", "train/tokens")
    series = [{each.step: each.value for each in client.get_metric_history(tracked.info.run_id, n)} for n in names]
    assert {step: tuple(each[step] for each in series) for step in series[0]} == expected
    assert (tracked.data.params["optimizer.lr"], tracked.data.tags["changed.workers"]) == ("0.01", "2")
    assert tracked.info.status == "FINISHED" and "eval/val_loss" in tracked.data.metrics

    records = [each for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for each in wandb_records(path)]
    starts = [each.run for each in records if each.HasField("run")]
    assert len({(each.run_id, each.project) for each in starts}) == 1
    assert "optimizer" in {item.key for item in starts[0].config.update}
    history = [{(i.key or i.nested_key[0]): json.loads(i.value_json) for i in each.history.item} for each in records]
    assert {r["step"]: (r["train/loss"], r["samples"], r["tokens"]) for r in history if "train/loss" in r} == expected


@pytest.mark.parametrize("fault", ["down", "stuck"])
def test_a_tracker_that_fails_holds_up_nothing_and_loses_nothing(tmp_path, monkeypatch, caplog, fault):
    got, over = [], threading.Event()

    class Flaky:
        buffers = False

        def __init__(self):
            self.broken = not (tmp_path / "summary.json").exists() and not over.is_set()

        def start(self, run):
            return run.id or "first"

        def log(self, rows):
            if self.broken:
                over.wait(60 if fault == "stuck" else 0)
                raise ConnectionError("no answer")
            got.extend(row["step"] for row in rows)

        def close(self, failed):
            pass

    def fit(**options):
        model = network()
        with Engine(model, sgd(model), [4] * 9) as engine:
            return Trainer(engine, "cross-entropy", dataset(), None, tmp_path, tensorboard=True, **options).fit()

    monkeypatch.setattr(feed, "TensorBoard", Flaky)
    with monkeypatch.context() as short:
        short.setattr(feed, "CLOSE_SECONDS", 0.1 if fault == "stuck" else 30)
        assert fit(stop_after=5)["steps"] == 5 and not got
    assert ("no answer" if fault == "down" else "has not taken every row") in caplog.text
    over.set()
    assert fit()["status"] == "finished" and got == list(range(1, 10))


SCRIPT_WITH_ITS_OWN_RUN = """
import wandb
from tests.support.oracle import dataset, network, sgd
from vbtrain import Engine, Trainer

mine = wandb.init(project="mine", dir="{folder}")
with Engine(model := network(), sgd(model), 8, stop=2) as engine:
    Trainer(engine, "cross-entropy", dataset(), output="{folder}/run", wandb={{}}).fit()
assert wandb.run is mine
mine.log({{"afterwards": 1}})
mine.finish()
"""


@pytest.mark.slow
def test_a_scripts_own_wandb_run_is_left_alone(tmp_path):
    script = SCRIPT_WITH_ITS_OWN_RUN.format(folder=tmp_path)
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=200)

    def logged(folder):
        (path,) = folder.glob("wandb/offline-run-*/*.wandb")
        return {item.key or item.nested_key[0] for each in wandb_records(path) for item in each.history.item}

    assert "afterwards" in logged(tmp_path) and "train/loss" not in logged(tmp_path)
    assert "train/loss" in logged(tmp_path / "run")


@pytest.mark.slow
def test_mlflow_accepts_every_name_that_it_is_given():
    from mlflow.utils.validation import _validate_metric_name

    generator = random.Random(0)
    for _ in range(2000):
        name = "".join(generator.choices(["/", ".", "a", " ", ":", "é", "\n", "x" * 99], k=generator.randint(1, 8)))
        assert _validate_metric_name(_allowed(name)) is None
    assert _allowed("eval/val_top-5 a.b") == "eval/val_top-5 a.b"
