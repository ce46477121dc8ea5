"""Edited code is noticed, another experiment is not continued, and a moved project still works."""

import json

import yaml

from lab.processes import rows, summary
from vbtrain.checkpoint.manifest import latest_checkpoint

RUN = ("run", "home/config.yaml", "output=home/runs/a")


def edit_layers(project):
    path = project / "home/layers.py"
    path.write_text(path.read_text().replace("Tanh", "ReLU"))


def test_a_resume_and_an_audit_name_the_file_that_changed(own):
    own.vbtrain(*RUN, "--stop-after", 3)
    assert latest_checkpoint(own / "home/runs/a/checkpoints").content["vbtrain"] == "0.2.0"
    assert "changed" not in own.vbtrain("resume", "home/runs/a", "--stop-after", 4).stderr
    edit_layers(own)
    assert "layers.py" in own.vbtrain("audit", "home/runs/a", status=1).stderr
    said = own.vbtrain("resume", "home/runs/a").stderr
    assert "layers.py" in said and "task.py," not in said
    assert "layers.py" in own.vbtrain("audit", "home/runs/a", status=1).stderr
    assert "layers.py" not in own.vbtrain("audit", "home/runs/a", "--steps", "5:6").stderr


def test_compare_runs_again_after_an_edit_of_code_or_data_and_only_then(own):
    def trained():
        return own.vbtrain("compare", "home/config.yaml", "seed=0", "output=grid").stderr.count("Training")

    assert (trained(), trained()) == (1, 0)
    edit_layers(own)
    assert trained() == 1
    own.write("2", "home/scale.txt")
    assert trained() == 1


def test_the_cells_of_a_grid_share_the_reference_batch_and_keep_micro(project):
    config = {"model": "mlp", "data": "digits", "batch": {"size": 16, "micro": 5}, "stop": 2}
    project.write(config | {"optimizer": {"lr": 0.01}, "lr": {"rule": "linear"}})
    project.vbtrain("compare", "config.yaml", "batch=32,{size: 64}", "output=grid")
    runs = [path.parent for path in project.path.glob("grid/*/config.yaml")]
    assert {rows(run)[0]["batch_size"]: rows(run)[0]["lr"] for run in runs} == {32: 0.02, 64: 0.04}
    assert [yaml.safe_load((run / "config.yaml").read_text())["batch"]["micro"] for run in runs] == [5, 5]


def test_a_project_that_was_moved_with_its_runs_still_works(own):
    own.vbtrain("run", "home/config.yaml", "output=whole")
    own.vbtrain(*RUN, "--stop-after", 3)
    (own / "home").rename(own / "moved")
    assert json.loads(own.vbtrain("eval", "moved/runs/a", "--json").stdout)["step"] == 3
    own.vbtrain("audit", "moved/runs/a")
    assert "warning" not in own.vbtrain("resume", "moved/runs/a", "--stop-after", 4).stderr
    (own / "moved").rename(own / "again")
    assert "warning" not in own.vbtrain("run", "again/config.yaml", "output=again/runs/a", "--resume").stderr
    assert "Steps 1 to 6 are as logged" in own.vbtrain("audit", "again/runs/a").stdout
    assert summary(own / "again/runs/a")["weights_sha256"] == summary(own / "whole")["weights_sha256"]


def test_run_with_resume_continues_only_the_same_experiment(own):
    own.vbtrain(*RUN, "--stop-after", 3)
    before = rows(own / "home/runs/a")
    config = yaml.safe_load((own / "home/config.yaml").read_text())
    own.write(config | {"optimizer": {"lr": 0.5}}, "home/other.yaml")
    said = own.vbtrain("run", "home/other.yaml", "output=home/runs/a", "--resume", status=2).stderr
    assert "another experiment" in said and "optimizer.lr is 0.1 there and 0.5 here" in said
    assert "seed" in own.vbtrain(*RUN, "--resume", "seed=5", status=2).stderr
    assert rows(own / "home/runs/a") == before
    own.vbtrain(*RUN, "--resume", "stop=8", "workers=2")
    assert summary(own / "home/runs/a")["steps"] == 8
