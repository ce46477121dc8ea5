"""Test the decisions that depend on a machine's GPUs, using mock GPUs."""

import logging

import pytest
import torch

from lab.processes import ROOT, on_ranks
from vbtrain import InputError
from vbtrain.comm.allreduce.collective import CollectiveRoute
from vbtrain.comm.gloo import StagedCommunicator
from vbtrain.comm.nccl import nccl_environment
from vbtrain.devices import placement
from vbtrain.devices.base import Device, is_out_of_memory
from vbtrain.errors import PeerLost
from vbtrain.membership.fixed import FixedMembership
from vbtrain.run import check_config
from vbtrain.run.job import new_job
from vbtrain.run.plan import plan

DIGITS = ROOT / "configs/digits.yaml"


@pytest.fixture
def install_gpus(monkeypatch):
    def install(count, start=lambda: None):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "init", start)
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: False)  # an earlier test may have asked the driver
        placement.find_gpus.cache_clear()

    yield install
    placement.find_gpus.cache_clear()


@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_every_shipped_config_is_accepted(install_gpus, gpus):
    install_gpus(gpus)
    for path in [*ROOT.glob("configs/*.yaml"), ROOT / "vbtrain/cli/template/config.yaml"]:
        job = new_job(path, [])
        assert check_config.check_job(job, check_config.local_workers(job.config)) == job
        assert check_config.count_gpus(job.config) == gpus


@pytest.mark.parametrize(
    ("gpus", "override", "where", "sharing"),
    [
        (0, "workers=2", "2 on cpu", False),
        (1, "workers=2", "2 on cuda", True),
        (1, "device=cpu", "2 on cpu", False),
        (4, "workers=2", "2 on cuda", False),
        (4, "workers=null", "4 on cuda", False),
    ],
)
def test_the_plan_places_the_workers(install_gpus, gpus, override, where, sharing):
    install_gpus(gpus)
    job = new_job(DIGITS, [override])
    workers = check_config.local_workers(job.config)
    lines = plan(job, workers, workers, Device())[0]
    assert lines["workers"].startswith(where) and ("2 workers share 1 GPU" in lines.get("sharing", "")) == sharing


def test_a_gpu_that_the_driver_cannot_run_is_named_and_not_used(install_gpus, caplog):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old. Please update it.")

    install_gpus(2, fail)
    job = check_config.check_job(new_job(DIGITS, []), 2)
    assert check_config.count_gpus(job.config) == 0 and "too old), so the run is on the CPU" in caplog.text
    with pytest.raises(InputError, match=r"no usable GPU .*too old"):
        check_config.check_job(new_job(DIGITS, ["device=cuda"]), 2)


def connect(group, gpus):
    class StandIn(Device):
        accelerator_id = gpus[group.rank]

    said, handler = [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("vbtrain").addHandler(handler)
    logging.getLogger("vbtrain").setLevel(logging.INFO)
    FixedMembership().connect(group, StandIn())
    if group.uses_nccl:
        asked = []
        group.communicator = lambda name, ranks, where: asked.append(list(ranks))
        CollectiveRoute(group, 1, torch.zeros(1))
        return "nccl", asked, said
    values = torch.full((3,), group.rank + 1.0)
    comm = group.communicator("sums", range(group.size), values.device)
    comm.all_reduce(values)
    return type(comm), values.tolist(), said


def test_workers_that_share_a_gpu_stage_their_sums_and_say_so_once():
    for kind, values, (note,) in on_ranks(connect, 3, "aba"):
        assert (kind, values) == (StagedCommunicator, [6, 6, 6]) and note.startswith("3 workers share 2 GPU")


def test_gpus_on_several_hosts_make_one_nccl_all_reduce():
    assert on_ranks(connect, (2, 1), "abc") == [("nccl", [[0, 1, 2]], [])] * 3


def test_nccl_uses_the_route_to_the_others_and_leaves_no_key_that_aborts_a_restart():
    settings = nccl_environment("127.0.0.1")
    assert (settings["NCCL_SOCKET_IFNAME"], settings["TORCH_NCCL_DUMP_ON_TIMEOUT"]) == ("=lo", "0")


def test_which_errors_are_a_micro_batch_running_out_of_memory():
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"))
    assert not is_out_of_memory(PeerLost("NCCL error. Last error: Cuda failure 'out of memory'"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
