"""A run folder that is moved, deleted, damaged or cached, and checkpoints of many or large tensors."""

import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lab import caching, workload
from lab.processes import last_step, rows, summary, wait_until
from tests.support import faulty
from tests.support.oracle import TRACE, adamw, dataset, network, train
from vbtrain import Engine, Trainer
from vbtrain.checkpoint import tensorfile
from vbtrain.checkpoint.tensorfile import write_tensors


@pytest.fixture
def live(project):
    project.write(faulty.CONFIG)
    command = project.start("run", "config.yaml", "output=run", "stop=100000", env={"FAULT": "slow:0:0"})
    wait_until(lambda: last_step(project / "run") > 2, "training")
    return command


def test_a_run_follows_its_folder_when_that_is_moved_also_through_a_restart(project, live):
    (project / "run").rename(project / "moved")
    project.run("run", "batch.size=8")
    live.workers()[1].kill()
    wait_until(lambda: rows(project / "moved", "restart", "events.jsonl"), "the restart")
    project.vbtrain("stop", "moved")
    assert "vbtrain resume " in live.wait(0).stdout and live.stdout.strip().endswith("moved")
    steps = summary(project / "moved")["steps"]
    assert [row["step"] for row in rows(project / "moved")] == list(range(1, steps + 1))
    assert [row["batch_size"] for row in rows(project / "run")] == [8] * 12 and summary(project / "run")["steps"] == 12


def test_a_run_whose_folder_is_deleted_saves_beside_it_and_leaves_its_successor_alone(project, live):
    live.signal_all(signal.SIGSTOP)
    shutil.rmtree(project / "run")
    project.run("run", "batch.size=8")
    before = {path: path.stat().st_mtime_ns for path in (project / "run").rglob("*")}
    live.signal_all(signal.SIGCONT)
    assert "run was deleted while the run trained" in live.wait(1).stderr
    assert {path: path.stat().st_mtime_ns for path in (project / "run").rglob("*")} == before
    (rescued,) = project.path.glob("run-rescued-*")
    project.vbtrain("resume", rescued, "stop=40")
    assert summary(rescued)["samples"] == 16 * summary(rescued)["steps"]


def test_the_folder_is_the_launchers_even_without_its_lock_file(project, live):
    (project / "run/.lock").unlink()
    assert "Another run is writing" in project.run("run", "--resume", status=2).stderr


@pytest.mark.parametrize("damage", ["missing", "cut", "only the best"])
def test_one_whole_checkpoint_is_enough(project, damage):
    project.write(faulty.CONFIG | {"exact": True, "checkpoint": {"every": 2, "best": "val_loss"}})
    project.run("unbroken")
    project.run("run", "--stop-after", 8)
    whole = project / "run/checkpoints" / ("best" if damage == "only the best" else "step-00000006")
    for path in [each for each in (project / "run").rglob("*") if each.is_file() and each.parent != whole]:
        if damage == "cut":
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        else:
            path.unlink()
    project.vbtrain("status", "run")
    project.vbtrain("resume", "run")
    assert summary(project / "run")["weights_sha256"] == summary(project / "unbroken")["weights_sha256"]
    assert (project / "run/trace.csv").read_text() == (project / "unbroken/trace.csv").read_text()
    project.vbtrain("report", "run")


def test_logs_that_cannot_be_written_stop_nothing(project):
    project.write(faulty.CONFIG | {"log": {"tensorboard": True}})
    project.run("run", "--stop-after", 4, "log.tensorboard=false")
    for name in ("metrics.jsonl", "trace.csv", "events.jsonl", "tensorboard"):
        (project / "run" / name).unlink(missing_ok=True)
        (project / "run" / name).symlink_to("/dev/full")
    said = project.vbtrain("resume", "run", "log.tensorboard=true").stderr
    assert said.count("Training goes on") == 4 and summary(project / "run")["status"] == "finished"


KILLED_EARLY = """
import os, signal
from tests.support.faulty import model as faulty_model, _first_time
from vbtrain.trainer.folder import RunFolder

def model():
    def open_and_die(*arguments, open=RunFolder.open):
        open(*arguments)
        if _first_time():
            os.kill(os.getpid(), signal.SIGKILL)

    RunFolder.open = open_and_die
    return faulty_model()
"""


def test_a_worker_that_is_killed_just_after_the_logs_open_is_replaced(project):
    project.write(KILLED_EARLY, "own.py")
    project.write(faulty.CONFIG | {"model": "own.py:model"})
    assert "Replacing it" in project.run("run").stderr
    (project / "struck").unlink()
    assert "Replacing it" in project.vbtrain("resume", "run/checkpoints/step-00000008", "output=branch").stderr
    assert summary(project / "branch")["weights_sha256"] == summary(project / "run")["weights_sha256"]


@pytest.mark.slow
def test_nodes_whose_file_systems_cache_go_on_without_the_first(project):
    """Each node sees the folder through a mount of its own, which remembers missing names for 3 seconds."""
    if not caching.available():
        pytest.skip("needs root, FUSE and bindfs")
    project.write(workload.config(100_000))
    (project / "slow").write_text("0.05")
    run = project / "server/run"
    with caching.clients(project / "server", 3, seconds=3) as mounts:
        nodes = [
            project.start("run", "config.yaml", f"output={mount}/run", "--nodes", "1:3", "--rendezvous", f"{mount}/run")
            for mount in mounts
        ]

        def trains_on(workers):
            latest = rows(run, ("start", "restart"), "events.jsonl")[-1:]
            return latest and latest[0]["workers"] == workers and last_step(run) > latest[0]["step"] + 6

        wait_until(lambda: trains_on(3), "three nodes")
        (first,) = [node for node in nodes if _writes(node)]
        first.kill()
        wait_until(lambda: trains_on(2), "the others to go on")
        (mount,) = [mount for mount, node in zip(mounts, nodes, strict=True) if node is not first and _writes(node)]
        project.vbtrain("stop", mount / "run")  # all share a host name, so only there does the run count as live
        assert sorted(node.wait(None).status for node in nodes) == [-9, 0, 0]
    (project / "slow").unlink()
    project.run("alone", "checkpoint.every=1000", "--stop-after", summary(run)["steps"])
    assert summary(run)["weights_sha256"] == summary(project / "alone")["weights_sha256"]
    assert summary(run)["restarts"] == summary(run)["restarts_from_memory"] and not (run / "rendezvous").exists()


def _writes(node):
    return any(file.path.endswith("metrics.jsonl") for worker in node.workers() for file in worker.open_files())


def test_a_checkpoints_header_is_parsed_once_for_any_number_of_tensors(tmp_path, monkeypatch):
    model, opened, safe_open = torch.nn.ParameterList(torch.ones(3, 2) for _ in range(200)), [], tensorfile.safe_open
    engine = Engine(model, torch.optim.Adam(model.parameters()), [2])
    train(engine, model, dataset(), lambda model, _: sum(model).sum())
    engine.save(tmp_path / "saved")
    monkeypatch.setattr(tensorfile, "safe_open", lambda *arguments: opened.append(arguments) or safe_open(*arguments))
    engine.load(tmp_path / "saved")
    assert len(opened) == 1


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.nbytes)
        return result


def test_a_state_that_has_no_room_for_a_copy_is_saved_without_one_and_may_change_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("vbtrain.checkpoint.staging.free_memory", lambda *_, **__: 0)
    model = torch.nn.Conv2d(1000, 700, 3).to(memory_format=torch.channels_last)
    expected, engine = model.weight.detach().clone(), Engine(model, torch.optim.SGD(model.parameters()), 1)
    with Allocations() as seen:
        engine.save(tmp_path / "saved", wait=False)
    model.weight.data.zero_()
    engine.close()
    assert seen.largest < expected.nbytes / 4
    assert load_file(tmp_path / "saved/part-00000.safetensors")["model/weight"].equal(expected)


def test_safetensors_reads_what_we_write(tmp_path):
    values = torch.randn(2, 1_200_000, generator=torch.Generator().manual_seed(0))
    tensors = {str(dtype): values[:, :7].to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.int8, torch.float64)}
    tensors |= {"large": values, "turned": values.T, "scalar": values[0, 0], "empty": values[:0], 'é"': values[0, ::9]}
    write_tensors(tmp_path / "file", tensors, {"format": "pt"})
    assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_steps_that_exact_mode_does_twice_are_counted_and_told_of(caplog):
    def jumping(model, batch):
        return model(batch[0]).sum() * 1e6 ** (engine.step % 2), len(batch[0])

    model = network()
    with Engine(model, adamw(model), TRACE * 3, exact=True) as engine:
        result = Trainer(engine, jumping, dataset()).fit()
    assert result["redone_steps"] >= 20 and result["goodput"] < 1 and "being done twice" in caplog.text
