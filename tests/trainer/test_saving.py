"""Training pauses only for a copy of a checkpoint, and the write in the background keeps every guarantee."""

import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import vbtrain
from lab.processes import last_step, on_ranks, summary, wait_until
from tests.support import elastic
from vbtrain.checkpoint import part, staging
from vbtrain.checkpoint.manifest import latest_checkpoint, list_steps, read_verified
from vbtrain.checkpoint.tensorfile import write_tensors
from vbtrain.devices.base import Device

MB = 1 << 20


def large_engine(group=None, megabytes=20, **options):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(MB // 4) for _ in range(megabytes))
    return vbtrain.Engine(model, torch.optim.SGD(model.parameters()), 1, group=group, shards=1, **options)


@pytest.fixture
def disk(monkeypatch):
    """A write in the background begins only when this event is set."""
    is_open = threading.Event()
    write_copy = part.Part.write_copy
    monkeypatch.setattr(part.Part, "write_copy", lambda *arguments: is_open.wait(60) and write_copy(*arguments))
    monkeypatch.setattr(staging, "free_memory", lambda *_, **__: 1 << 50)
    yield is_open
    is_open.set()


def test_nothing_is_written_in_the_pause_and_the_memory_is_used_again(tmp_path, disk, monkeypatch):
    sizes, host_tensor = [], Device.host_tensor
    with large_engine() as engine:
        monkeypatch.setattr(
            Device, "host_tensor", lambda self, *how: sizes.append(how[0][0]) or host_tensor(self, *how)
        )
        expected = engine.model[3].detach().clone()
        engine.save(tmp_path / "first", wait=False)
        assert not list(tmp_path.iterdir())
        engine.model[3].data.zero_()
        disk.set()
        engine.save(tmp_path / "second", wait=False)
        engine.load(tmp_path / "second")  # it waits for the save
        assert not engine.model[3].any()
        engine.load(tmp_path / "first")
        assert engine.model[3].equal(expected) and [size // MB for size in sizes] == [20]


def _refuse(*_):
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


def test_a_copy_that_cannot_be_allocated_is_not_needed(tmp_path, disk, monkeypatch):
    with large_engine() as engine:
        monkeypatch.setattr(Device, "host_tensor", _refuse)
        engine.save(tmp_path / "saved", wait=False)
    assert not disk.is_set() and read_verified(tmp_path / "saved")


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_has_the_bytes_of_the_file_that_is_streamed(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(staging, "_BLOCK_BYTES", 5 * MB)
    dice, copies = random.Random(seed), staging.Staging(Device())
    dtypes = [torch.bool, torch.bfloat16, torch.int8, torch.float32, torch.complex64, torch.complex128]
    views = [lambda t: t, lambda t: t.T, lambda t: t[:, ::3], lambda t: t[0, 0], lambda t: t[:0], torch.conj]
    for _ in range(3):
        shapes = [(dice.choice([1, 3]), dice.choice([1, 7, 150_001])) for _ in range(12)]
        tensors = {
            f"{i}": dice.choice(views)(torch.randn(each).to(dice.choice(dtypes))) for i, each in enumerate(shapes)
        }
        write_tensors(tmp_path / "streamed", tensors)
        assert b"".join(copies.copy(tensors)) == (tmp_path / "streamed").read_bytes()
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.dtype != torch.complex128}
    (tmp_path / "copied").write_bytes(b"".join(copies.copy(tensors)))
    assert_close(load_file(tmp_path / "copied"), tensors, rtol=0, atol=0)


def _save_with_little_memory(group, folder):
    live = []
    part.write_tensors = lambda *arguments: live.append(free) or write_tensors(*arguments)
    staging.Staging._memory_of_a_step = lambda _: 0
    with large_engine(group, 36) as engine:
        for free in (60, 80, 40, 30):  # two copies need 72, and the 36 that they keep count as free
            staging.free_memory = lambda *_, free=free, **__: free * MB
            engine.save(folder / str(free), wait=False)
        engine.state.save(folder / "shared", {}, is_shared=True)
    return live


@pytest.mark.slow
def test_replicas_share_the_write_and_copy_only_if_their_host_has_room_for_all(tmp_path):
    first, second, elsewhere = on_ranks(_save_with_little_memory, [2, 1], tmp_path)
    assert first == second == [60, 30, 30] and elsewhere == [30]
    for name, shares in (("60", [18, 18]), ("80", [18, 18]), ("shared", [12, 12, 12])):
        files = read_verified(tmp_path / name).content["files"]
        assert [(tmp_path / name / file).stat().st_size // MB for file in files] == shares


class StalledDisk(vbtrain.Callback):
    """The second worker's write of step 4 stops half way until the file `go` appears, or then finds the disk full."""

    def on_start(self, trainer):
        write_copy = part.Part.write_copy

        def stalling(pieces):
            yield pieces[0]
            Path("stalled").write_text(str(os.getpid()))
            wait_until(Path("go").exists, "the disk")
            if os.path.exists("full"):
                raise OSError(28, "No space left on device")
            yield from pieces[1:]

        def write(self, path, pieces, abandoned):
            stalls = trainer.engine.rank == 1 and "step-00000004" in str(path) and not os.path.exists("stalled")
            write_copy(self, path, stalling(pieces) if stalls else pieces, abandoned)

        part.Part.write_copy = write


@pytest.mark.parametrize(
    "fault", ["kill", *(pytest.param(each, marks=pytest.mark.slow) for each in ("kill a worker", "SIGTERM", "full"))]
)
def test_a_fault_during_the_write_in_the_background(project, fault):
    settings = {"stop": 8, "workers": 2, "checkpoint": {"every": 2, "keep": 1}, "optimizer": {"shards": 1, "lr": 0.1}}
    project.write(elastic.CONFIG | settings | {"callbacks": [{"name": f"{__file__}:StalledDisk"}]})
    checkpoints = project / "run/checkpoints"
    run = project.start("run", "config.yaml", "output=run")
    writer = wait_until(lambda: (project / "stalled").exists() and (project / "stalled").read_text(), "the write")
    wait_until(lambda: last_step(project / "run") >= 5, "training to go on beside it")
    assert list(list_steps(checkpoints)) == [2]
    if fault == "kill":
        run.signal_all(signal.SIGKILL)
        run.wait(None)
    elif fault == "kill a worker":
        os.kill(int(writer), signal.SIGKILL)
        run.wait(0)
    elif fault == "SIGTERM":
        run.signal_all(signal.SIGTERM)
        (project / "go").touch()
        run.wait(128 + signal.SIGTERM)
        assert latest_checkpoint(checkpoints).step == summary(project / "run")["steps"]
    else:
        (project / "full").touch()
        (project / "go").touch()
        assert "Cannot write" in run.wait(1).stderr
    assert fault not in ("kill", "full") or latest_checkpoint(checkpoints).step == 2
    project.run("run", "--resume", "workers=1")
    project.run("unbroken", "workers=1")
    assert summary(project / "run")["weights_sha256"] == summary(project / "unbroken")["weights_sha256"]
    assert not list(checkpoints.glob(".*"))


class LosesAWorkerWhileBestIsWritten(vbtrain.Callback):
    def on_start(self, trainer):
        write_copy = part.Part.write_copy

        def write(self, path, *arguments):
            if trainer.engine.rank == 1 and ".best" in str(path) and not os.path.exists("stalled"):
                Path("stalled").touch()
                threading.Event().wait(60)
            write_copy(self, path, *arguments)

        part.Part.write_copy = write

    def on_eval_end(self, trainer, metrics):
        metrics["val_loss"] = trainer.engine.step  # so the first evaluation is the best

    def on_step_start(self, trainer, step):
        if trainer.engine.rank == 1 and trainer.engine.step == 2 and not os.path.exists("killed"):
            wait_until(Path("stalled").exists, "the write")
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_the_survivors_make_up_for_a_best_that_was_cut_short(project):
    settings = {"stop": 4, "workers": 2, "checkpoint": {"every": 9, "best": "val_loss"}, "eval": {"every": 2}}
    settings |= {"optimizer": {"shards": 1}, "callbacks": [{"name": f"{__file__}:LosesAWorkerWhileBestIsWritten"}]}
    project.write(elastic.CONFIG | settings)
    project.run("run")
    assert summary(project / "run")["restarts_from_memory"] == 1
    assert read_verified(project / "run/checkpoints/best").step == 2
