"""Saving from GPUs. Run as a program, this file is one of the two ranks."""

import threading
import warnings
from pathlib import Path

import pytest
import torch

import vbtrain
from vbtrain.checkpoint import part
from vbtrain.checkpoint.manifest import read_verified

pytestmark = pytest.mark.gpu
MB = 1 << 20


def test_each_rank_copies_half_into_pinned_memory_and_writes_it_after_the_pause(project, python):
    python(__file__, nccl=True)
    files = read_verified(project / "saved").content["files"]
    assert [(project / "saved" / name).stat().st_size // MB for name in files] == [20, 20]


def main():
    disk, pinned, write_copy = threading.Event(), [], part.Part.write_copy
    part.Part.write_copy = lambda *arguments: disk.wait(60) and write_copy(*arguments)
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(MB // 4) for _ in range(40))
    expected = [each.detach().clone() for each in model]
    model.to("cuda:0")
    with vbtrain.Engine(model, torch.optim.SGD(model.parameters()), 2) as engine:
        device = engine.state.device
        host_tensor = device.host_tensor
        device.host_tensor = lambda shape, dtype: pinned.append(shape[0] // MB) or host_tensor(shape, dtype)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            engine.save("saved", wait=False)
        torch.cuda.set_sync_debug_mode("default")
        assert len(waits) <= 1, [str(each.message) for each in waits]
        assert not list(Path().glob("*saved*"))
        engine.state.group.barrier()
        for parameter in model:
            parameter.data.zero_()
        disk.set()
        engine.save("zeros", wait=False)
        engine.load("saved")
        assert pinned == [20]
        assert all(each.cpu().equal(value) for each, value in zip(model, expected, strict=True))


if __name__ == "__main__":
    main()
