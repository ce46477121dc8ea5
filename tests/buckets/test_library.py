"""Engine.save, Engine.load and the Trainer, with URLs."""

import logging
import os
import threading

import pytest
import torch
from safetensors.torch import load

import vbtrain
from lab.processes import on_ranks
from vbtrain.buckets.index import read_index
from vbtrain.comm.group import WorkerGroup
from vbtrain.errors import InputError, TrainingError

DATA = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 8 * 16).view(16, 8))


def make_engine(stop, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))
    return vbtrain.Engine(
        model, torch.optim.Adam(model.parameters()), 4, stop=stop, micro=1, **{"exact": True} | options
    )


def loss(model, batch):
    return model(batch[0]).square().sum(), len(batch[0])


def digest(engine):
    return [parameter.tolist() for parameter in engine.model.parameters()]


def _save_and_go_on(group, url, cache, options):
    os.environ["XDG_CACHE_HOME"] = f"{cache}/{group.rank}"
    with make_engine(4, group=group.sibling(), **options()) as engine:
        vbtrain.Trainer(engine, loss, DATA, stop_after=2).fit()
        engine.save(url)
        vbtrain.Trainer(engine, loss, DATA).fit()
        unbroken = digest(engine)
    with make_engine(4, group=group.sibling(), **options()) as engine:
        engine.load(url)
        vbtrain.Trainer(engine, loss, DATA).fit()
        return unbroken, digest(engine)


def _replicas():
    return {"shards": 1}


def _gossip():
    return {"backend": vbtrain.Gossip(), "exact": False}


def _diloco():
    return {"backend": vbtrain.AllReduce(diloco={"every": 3})}


@pytest.mark.parametrize(
    "options", [_replicas, *(pytest.param(each, marks=pytest.mark.slow) for each in (_gossip, _diloco))]
)
def test_workers_without_a_shared_disk_each_upload_a_share(bucket, tmp_path, options):
    for unbroken, resumed in on_ranks(_save_and_go_on, [1, 1], str(bucket / "saved"), str(tmp_path), options):
        assert unbroken == resumed
    first, second = (stat.size for name, stat in (bucket / "saved").list().items() if name.startswith("part-"))
    assert 0.7 < first / second < 1.4


def test_a_save_replaces_a_checkpoint_and_nothing_else(bucket):
    (bucket / "notes/mine.txt").put(b"mine")
    with make_engine(2) as engine:
        engine.save(str(bucket / "saved"))
        vbtrain.Trainer(engine, loss, DATA).fit()
        engine.save(str(bucket / "saved"))
        with pytest.raises(InputError, match="holds something that is not a checkpoint"):
            engine.save(str(bucket / "notes"))
    _, part = (bucket / "saved").list()
    assert load((bucket / "saved" / part).get()[0])["model/0.bias"].tolist() == digest(engine)[1]


def test_a_damaged_checkpoint_is_passed_over(bucket, monkeypatch, tmp_path):
    with make_engine(4) as engine:
        vbtrain.Trainer(engine, loss, DATA, output=str(bucket), checkpoint={"every": 2}).fit()
    (bucket / max(name for name in bucket.list() if "/part-" in name)).put(b"damaged")
    with make_engine(4) as engine:
        engine.load(str(bucket))
        assert engine.step == 2


class Outage(vbtrain.Callback):
    """From step 2 until step 60, no request is answered. A step that waited for one would hang."""

    def __init__(self, proxy):
        self.proxy, self.over, self.most_waiting = proxy, threading.Event(), 0

    def on_step_end(self, trainer, report):
        if report["step"] == 2:
            self.proxy.fault = lambda method, path: "pass" if self.over.wait(200) else "fail"
        if report["step"] == 60:
            self.over.set()
        self.most_waiting = max(self.most_waiting, trainer.engine.state.writer.uploads)
        if report["step"] == 30:
            (trainer.output / "samples.txt").write_text("the user's own")


def test_a_silent_store_holds_up_no_step(bucket, proxied, monkeypatch, caplog):
    monkeypatch.setattr("vbtrain.trainer.callbacks.checkpoint._QUEUED_PARAMETERS", 0)  # as for a large model
    outage = Outage(proxied)
    with make_engine(61) as engine, caplog.at_level(logging.WARNING):
        options = {"checkpoint": {"every": 1, "keep_every": 10}, "callbacks": [outage]}
        vbtrain.Trainer(engine, loss, DATA, output=str(bucket), **options).fit()
    assert outage.most_waiting == 3 and "step 40 is not saved for `checkpoint.keep_every`" in caplog.text
    records = read_index(bucket)[0].records
    assert {f"checkpoints/step-{step:08d}/manifest.json" for step in (10, 61)} < records.keys()
    assert (bucket / "samples.txt").get()[0] == b"the user's own"


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["/part-", "model.safetensors"])
def test_a_run_whose_results_are_not_in_the_bucket_fails(bucket, proxied, monkeypatch, caplog, failing):
    monkeypatch.setattr("vbtrain.buckets.patience.WARN_AFTER_SECONDS", 0)
    monkeypatch.setattr("vbtrain.buckets.patience._warned_at", None)
    proxied.fault = lambda method, path: "fail" if failing in path else "pass"
    with (
        make_engine(2, group=WorkerGroup(timeout=4)) as engine,
        pytest.raises(TrainingError, match="results are not in the bucket"),
    ):
        vbtrain.Trainer(engine, loss, DATA, output=str(bucket)).fit()
    assert "The run keeps trying" in caplog.text
    summary = read_index(bucket)[0].records.get("summary.json")
    assert summary is None or '"failed"' in summary.tail
