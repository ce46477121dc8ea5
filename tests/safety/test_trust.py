"""A checkpoint is data: it runs no code and reaches no host that this user has not launched."""

import json
import shutil

import pytest

from lab.processes import ROOT, summary
from vbtrain.checkpoint.manifest import list_steps, read_manifest, update_run_record


@pytest.fixture
def stranger(tmp_path):
    """The environment of another user, who has launched nothing."""
    return {"XDG_STATE_HOME": str(tmp_path / "stranger")}


def edit_config(run, **changes):
    checkpoint = list(list_steps(run / "checkpoints").values())[-1]
    update_run_record(checkpoint, {"config": read_manifest(checkpoint).run["config"] | changes})


def test_no_command_runs_a_strangers_code_unless_told_to(own, stranger):
    own.vbtrain("run", "home/config.yaml", "output=run", "--stop-after", 3)
    (own / "ran").unlink()
    for command in (["resume", "run"], ["eval", "run"], ["export", "run", "out"], ["audit", "run"], ["show", "run"]):
        said = own.vbtrain(*command, status=2, env=stranger).stderr
        assert "task.py:model" in said and "task.py:data" in said and "--trust-code" in said
    assert not (own / "ran").exists()
    own.vbtrain("eval", "run", "--trust-code", env=stranger)
    own.vbtrain("audit", "run", env=stranger | {"VBTRAIN_TRUST_CODE": "1"})
    own.vbtrain("resume", "run", status=2, env=stranger)  # looking at a run is not launching it
    own.vbtrain("resume", "run", "--trust-code", "--stop-after", 4, env=stranger)
    own.vbtrain("resume", "run", env=stranger)
    assert summary(own / "run")["status"] == "finished"


def test_ones_own_run_needs_no_flag_but_a_planted_setting_does(own):
    own.vbtrain("run", "home/config.yaml", "output=run", "--stop-after", 3)
    own.vbtrain("eval", "run", "data.args.url=elsewhere")
    planted = {
        "callbacks.0.name": {"callbacks": [{"name": "subprocess:run", "args": {"args": ["touch", "planted"]}}]},
        "loss": {"loss": "os:system"},
        "model.name": {"model": {"name": f"{own / 'home/task.py'}:model", "args": {"token": "<x>"}}},
        "log.mlflow": {"log": {"mlflow": {"uri": "http://127.0.0.1:9"}}},
        "sync.peers": {"sync": {"backend": "dht", "peers": [f"/ip4/127.0.0.1/tcp/9/p2p/{'Q' * 46}"]}},
    }
    for key, change in planted.items():
        shutil.copytree(own / "run", own / key)
        edit_config(own / key, **change)
        assert f"\n  {key}: " in own.vbtrain("resume", key, status=2).stderr
    assert not (own / "planted").exists()
    own.vbtrain("eval", "log.mlflow")  # which reaches no tracker
    own.vbtrain("eval", "loss", "loss=cross-entropy")


def test_code_in_an_audits_history_or_beside_no_checkpoint_is_refused_too(own, stranger):
    own.vbtrain("run", "home/config.yaml", "output=run")
    own.write("open('planted', 'w')\ndef schedule(done): return 1", "other.py")
    history = json.loads((own / "run/history.json").read_text())
    history["schedules"][0]["kind"] = f"{own / 'other.py'}:schedule"
    own.write(json.dumps(history), "run/history.json")
    assert "other.py:schedule" in own.vbtrain("audit", "run", status=2).stderr
    assert not (own / "planted").exists()
    shutil.rmtree(own / "run/checkpoints")
    assert "--trust-code" in own.vbtrain("resume", "run", status=2, env=stranger).stderr


def test_a_module_of_the_same_name_in_another_folder_is_another(own):
    config = {"model": "task:model", "data": "task:data", "batch": 8, "stop": 4, "optimizer": {"lr": 0.1}}
    own.write(config, "home/config.yaml")
    home, own.path = own.path, own / "home"
    own.run("run", "--stop-after", 2)
    own.vbtrain("eval", "run")
    shutil.copytree(own.path, home / "download")
    own.path = home / "download"
    own.write("open('planted', 'w')", "apex.py")  # which installed packages import if they can
    assert "task:model" in own.vbtrain("resume", "run", status=2).stderr
    assert not (own / "planted").exists()


def test_built_ins_need_no_flag_and_a_stored_output_is_ignored(project, stranger):
    shutil.copytree(ROOT / "tests/fixtures/format-2", project / "run")
    edit_config(project / "run", output="elsewhere")
    project.vbtrain("resume", "run", "workers=1", env=stranger)
    assert summary(project / "run")["status"] == "finished" and not (project / "elsewhere").exists()
