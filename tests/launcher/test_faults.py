"""Signals, kills, freezes, errors, memory and disks, with real processes."""

import json
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from lab.processes import last_step, rows, summary, wait_until
from tests.support import faulty


@pytest.fixture
def project(project):
    project.write(faulty.CONFIG)
    return project


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def assert_same_as_unbroken(project, run="run"):
    project.run("unbroken")
    assert summary(project / run)["weights_sha256"] == summary(project / "unbroken")["weights_sha256"]
    for kind in ("train", "eval"):
        assert [row["step"] for row in rows(project / run, kind)] == [
            row["step"] for row in rows(project / "unbroken", kind)
        ]


@pytest.mark.parametrize(
    ("fault", "number", "step"),
    [
        ("SIGTERM:1:3", 15, 3),
        ("SIGINT:0:3", 2, 3),
        ("SIGUSR1:1:5", 10, 5),
        ("SIGHUP:1:5", 1, 5),
        ("SIGTERM-in-eval:1:2", 15, 6),
    ],
)
def test_a_signal_to_one_worker_saves_one_step_on_all(project, fault, number, step):
    project.run("run", env={"FAULT": fault}, status=128 + number)
    assert (summary(project / "run")["status"], saved_steps(project / "run")[-1]) == ("stopped", step)
    project.vbtrain("resume", "run")
    assert_same_as_unbroken(project)


@pytest.mark.parametrize("backend", ["all-reduce", "gossip"])
def test_ctrl_c_reaches_the_whole_group_and_spares_the_loaders(project, backend):
    settings = [
        "stop=100000",
        "data.loaders=1",
        "checkpoint.every=1 hour",
        "eval.every=1 hour",
        f"sync.backend={backend}",
    ]
    command = project.start("run", "config.yaml", "output=run", *settings, env={"FAULT": "slow:0:0"})
    wait_until(lambda: last_step(project / "run") > 2, "training")
    command.signal_all(signal.SIGINT)
    assert "vbtrain resume run" in command.wait(130).stdout
    assert saved_steps(project / "run") == [last_step(project / "run")]


def test_a_step_that_is_too_long_is_dropped(project):
    command = project.start("run", "config.yaml", "output=run", env={"FAULT": "endless:1:4"})
    wait_until((project / "struck").exists, "the endless step")
    command.workers()[0].terminate()
    command.wait(143)
    assert saved_steps(project / "run")[-1] == 3
    project.vbtrain("resume", "run")
    assert_same_as_unbroken(project)


@pytest.mark.parametrize(
    ("fault", "settings"), [("killed:1:6", []), ("frozen:0:6", []), ("endless:1:6", ["sync.timeout=5"])]
)
def test_a_lost_worker_is_replaced(project, fault, settings):
    assert "Going on from the last checkpoint" in project.run("run", *settings, env={"FAULT": fault}).stderr
    assert_same_as_unbroken(project)
    ours, unbroken = summary(project / "run"), summary(project / "unbroken")
    assert (ours["restarts"], unbroken["restarts"], unbroken["goodput"]) == (1, 0, 1)
    assert ours["redone_steps"] in (1, 3) and ours["lost_seconds"] > 0 and ours["goodput"] < 1


def test_a_signal_without_a_name_is_reported_by_its_number(project):
    message = project.run("run", "restarts=0", env={"FAULT": "unnamed-signal:1:1"}, status=1).stderr
    assert f"error: Worker 1 was killed by signal {signal.SIGRTMIN + 1}." in message


def test_restarts_are_bounded(project):
    message = project.run("run", "restarts=2", env={"FAULT": "always-killed:1:1"}, status=1).stderr
    assert message.count("Replacing it") == 2 and "error: Worker 1 was killed by SIGKILL" in message
    assert summary(project / "run")["status"] == "failed"


@pytest.mark.parametrize("worker", ["1", "all"])
def test_the_users_error_is_shown_once_and_not_retried(project, worker):
    message = project.run("run", env={"FAULT": f"raise:{worker}:3"}, status=1).stderr
    assert message.count("ZeroDivisionError: [bold]a mistake of the user's[/bold]") == 1
    assert worker == "all" or "Worker 1 failed with ZeroDivisionError" in message
    assert "faulty.py" in message and "Replacing" not in message and "vbtrain/engine" not in message


@pytest.mark.parametrize("settings", [[], ["sync.overlap=true", "data.loaders=1"], ["sync.backend=gossip"]])
def test_out_of_memory_in_backward_gives_the_same_update(project, settings):
    assert "at most 2" in project.run("run", *settings, env={"FAULT": "oom:1:3"}).stderr
    project.run("unbroken", *settings)
    assert_close(*(load_file(project / name / "model.safetensors") for name in ("run", "unbroken")))


def test_out_of_memory_in_exact_mode_names_the_micro_batch(project):
    assert "batch.micro=4" in project.run("run", "exact=true", env={"FAULT": "oom:1:3"}, status=1).stderr


@pytest.mark.parametrize("settings", [[], ["exact=true"], ["sync.backend=gossip"]])
def test_a_gradient_that_is_not_finite_is_skipped_and_logged(project, settings):
    project.run("run", *settings, env={"FAULT": "nan-once:1:3"})
    assert [row["loss"] for row in rows(project / "run") if row.get("skipped")] == [None]
    assert "NaN" not in (project / "run/metrics.jsonl").read_text() and summary(project / "run")["val_loss"] < 2


def test_a_run_of_them_ends_training_and_keeps_the_good_checkpoint(project):
    assert "Lower optimizer.lr" in project.run("run", "stop=100", env={"FAULT": "nan:0:5"}, status=1).stderr
    assert saved_steps(project / "run") == [2, 4] and summary(project / "run")["steps"] == 24


def test_verify_finds_the_first_step_and_tensor_that_differ(project):
    output = project.vbtrain(
        "verify", "config.yaml", "exact=true", "--steps", 3, env={"FAULT": "by-process:all:1"}, status=1
    ).stdout
    assert "after step 1, in 0.weight" in output


@pytest.mark.parametrize("damage", ["flip", "missing", "manifest"])
def test_a_damaged_checkpoint_is_passed_over(project, damage):
    project.run("run", "--stop-after", 8)
    newest = project / "run/checkpoints/step-00000008"
    part = sorted(newest.glob("part-*"))[0]
    if damage == "flip":
        part.write_bytes(part.read_bytes()[:-1] + b"\xaa")
    elif damage == "missing":
        part.unlink()
    else:
        (newest / "manifest.json").write_text(
            (newest / "manifest.json").read_text().replace('"updates": 8', '"updates": 9')
        )
    assert "damaged" in project.vbtrain("resume", newest, status=2).stderr
    with (project / "run/metrics.jsonl").open("a") as file:
        file.write('{"kind": "train", "st')
    message = project.vbtrain("resume", "run").stderr
    assert "step-00000008 is damaged" in message and "from step 6" in message
    assert_same_as_unbroken(project)


def test_a_newer_format_is_refused_by_name(project):
    project.run("run", "--stop-after", 4)
    path = project / "run/checkpoints/step-00000004/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "format 99" in project.vbtrain("resume", "run", status=2).stderr


def test_two_runs_cannot_write_to_one_folder(project):
    first = project.start("run", "config.yaml", "output=run", "stop=100000", env={"FAULT": "slow:0:0"})
    wait_until(lambda: last_step(project / "run") > 2, "training")
    assert "Another run is writing" in project.run("run", "--resume", status=2).stderr
    assert first.status is None and not (project / "run/summary.json").exists()


def test_a_full_disk_costs_only_the_steps_since_the_last_checkpoint(project, namespaces):
    disk = project / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=72k", "tmpfs", disk], check=True)
    try:
        message = project.run("disk/run", "checkpoint.keep=100", "checkpoint.every=1", status=1).stderr
        assert "make room and resume" in message and saved_steps(disk / "run")
        shutil.copytree(disk / "run", project / "run")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    project.vbtrain("resume", "run")
    assert_same_as_unbroken(project)


def test_torchrun_restarts_only_the_run_that_it_began(project):
    def attempt(number, *overrides, **how):
        """One worker, with the environment that torchrun would give it."""
        (project / f"launch/attempt_{number}/0").mkdir(parents=True, exist_ok=True)
        env = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "FAULT": "SIGTERM:all:9"}
        env |= {"TORCHELASTIC_ERROR_FILE": str(project / f"launch/attempt_{number}/0/error.json")}
        return project.vbtrain(
            "run", "config.yaml", *overrides, env=env | {"TORCHELASTIC_RESTART_COUNT": str(number)}, **how
        )

    project.run("old")
    assert "already holds a run" in attempt(1, "output=old", status=2).stderr
    attempt(0, status=143)
    assert "from step 5" in attempt(1, status=143).stderr and len(list(project.path.glob("runs/*"))) == 1
