"""Nothing is overwritten that the command did not write, and a URL is never taken for a path."""

import os

import pytest
import torch

from lab.processes import summary
from tests.support.oracle import dataset, network, sgd
from vbtrain import Engine, InputError, Trainer
from vbtrain.checkpoint.manifest import list_steps, read_manifest, remove
from vbtrain.launcher.board import FolderBoard

CONFIG = {"model": "mlp", "data": "digits", "batch": 16, "stop": 4, "optimizer": {"lr": 0.1}}


def engine(stop=2):
    return Engine(model := network(width=4), sgd(model), 8, stop=stop)


@pytest.mark.parametrize(
    "arguments",
    [
        "run config.yaml output=https://example.org/run",
        "run config.yaml batch.trace=https://example.org/trace.csv",
        "run config.yaml model.weights=https://example.org/model.safetensors",
        "run config.yaml data.name=mnist data.args.root=ftp://example.org/data",
        "resume hdfs://bucket/run",
        "export run az://bucket/model",
        "compare config.yaml seed=0,1 output=s3://bucket/grid",
        "report run -o s3://bucket/report.html",
        "init s3://bucket/project",
        "trace make ramp --start 2 --end 4 --over 2 -o s3://bucket/trace.csv",
    ],
)
def test_a_url_is_refused(project, arguments):
    project.write(CONFIG)
    assert "is a URL" in project.vbtrain(*arguments.split(), status=2).stderr
    assert os.listdir(project.path) == ["config.yaml"]


def test_the_library_refuses_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with engine() as made:
        for call in (made.save, made.load, lambda url: Trainer(made, "cross-entropy", dataset(), output=url)):
            with pytest.raises(InputError, match="is a URL"):
                call("hdfs://bucket/run")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["best.safetensors", "ema.safetensors", "history.json", "events.jsonl", "metrics.jsonl", "peer.key", ".lock"],
)
def test_a_new_run_leaves_the_files_of_others(tmp_path, name):
    (tmp_path / name).write_text('{"epoch": 1}\n')
    with engine() as made, pytest.raises(InputError, match=f"would overwrite {name}"):
        Trainer(made, "cross-entropy", dataset(), output=tmp_path).fit()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"epoch": 1}\n'}


def test_files_in_folders_named_like_ours_are_left(tmp_path):
    mine = [tmp_path / name for name in ("control/2024.csv", "control/a.request", "rendezvous/notes.json")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
        os.utime(path, (0, 0))
    FolderBoard(tmp_path)
    with engine() as made:
        Trainer(made, "cross-entropy", dataset(), output=tmp_path).fit()
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_report_replaces_only_a_report(project):
    project.write(CONFIG)
    project.run("run")
    project.write("<html>mine</html>", "index.html")
    project.vbtrain("report", "run", "-o", "index.html", status=2)
    assert (project / "index.html").read_text() == "<html>mine</html>"
    for _ in range(2):
        project.vbtrain("report", "run")


def test_a_resume_takes_the_latest_step_and_going_back_takes_best_along(project):
    project.write(
        CONFIG | {"stop": 12, "eval": {"every": 2}, "checkpoint": {"every": 3, "keep": 9, "best": "val_loss"}}
    )
    project.run("run")
    checkpoints = project / "run/checkpoints"
    late = read_manifest(checkpoints / "best").step
    assert late > 8
    for step in (6, 9, 12):
        remove(list_steps(checkpoints)[step])
    assert f"from step {late}" in project.vbtrain("resume", "run", "stop=14").stderr

    model = (project / "run/model.safetensors").read_bytes()
    project.vbtrain("resume", checkpoints / "step-00000003", "stop=8")
    assert read_manifest(checkpoints / "best").step <= summary(project / "run")["steps"] == 8
    (aside,) = (project / "run/set-aside").iterdir()
    assert read_manifest(aside / "best").step >= late and (aside / "best.safetensors").exists()
    assert (aside / "model.safetensors").read_bytes() == model


def test_a_resume_that_would_drop_learnt_tensors_is_refused(tmp_path):
    with engine() as made:
        made.save(tmp_path / "saved")
    model = network(width=4)
    model[2].bias = None
    smaller = Engine(model, torch.optim.SGD(model.parameters(), 0.1), 8, stop=2)
    with smaller, pytest.raises(InputError, match=r"2\.bias.*would be lost"):
        smaller.load(tmp_path / "saved")
