"""One job for spot machines, as a vbtrain task, a torchft program and a DDP program.

A sleep in each micro-batch stands for an accelerator, so that the nodes do not compete for this machine's cores. Every
worker appends a line to `progress` for each step that it commits: the time, the samples kept so far, and the nodes.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

MICRO = 8
BATCH = 96
MICRO_SECONDS = 0.075  # so a step on three nodes takes 0.3 s
_CHECKPOINT_SECONDS = 2.0  # as often as vbtrain's default saves a model of this size


def model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def data(split: str) -> torch.utils.data.TensorDataset | None:
    inputs = torch.randn(9600, 64, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1)) if split == "train" else None


def loss(model: nn.Module, batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
    if model.training and torch.is_grad_enabled() and "NO_SLEEP" not in os.environ:
        time.sleep(MICRO_SECONDS * len(batch[1]) / MICRO)
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def record(samples: int, nodes: int) -> None:
    with open("progress", "a") as file:
        file.write(f"{time.time()} {samples} {nodes}\n")


def recorder() -> object:
    import vbtrain

    class Recorder(vbtrain.Callback):
        def on_log(self, trainer: vbtrain.Trainer, row: dict) -> None:
            record(row["samples"], trainer.engine.workers)

    return Recorder()


def _random_batch(dataset: torch.utils.data.TensorDataset, size: int) -> list[torch.Tensor]:
    return list(dataset[torch.randint(len(dataset), (size,))])


def train_with_torchft(lighthouse: str) -> None:
    """Each node takes a third of the batch. torchft drops the share of one that is missing."""
    import torchft

    net = model()
    optimizer = torch.optim.AdamW(net.parameters())
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state: dict) -> None:
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: {"model": net.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(os.getpid()),
        hostname="127.0.0.1",
    )
    dataset = data("train")
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        total, count = loss(net, _random_batch(dataset, BATCH // 3))
        (total / count).backward()
        for work in [manager.allreduce(parameter.grad) for parameter in net.parameters()]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            record(manager.batches_committed() * BATCH // 3, manager.num_participants())


def serve_lighthouse(port: str) -> None:
    from torchft.coordination import LighthouseServer

    _server = LighthouseServer(f"127.0.0.1:{port}", min_replicas=1, join_timeout_ms=10_000, heartbeat_timeout_ms=1000)
    time.sleep(3600)


def train_with_ddp() -> None:
    """torchrun restarts every worker at each change of the nodes, and they go on from the last checkpoint."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    net = model()
    optimizer = torch.optim.AdamW(net.parameters())
    samples = 0
    if os.path.exists("ddp.pt"):
        state = torch.load("ddp.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        samples = state["samples"]
    wrapped = nn.parallel.DistributedDataParallel(net)
    dataset = data("train")
    saved_at = time.monotonic()
    while True:
        optimizer.zero_grad()
        total, count = loss(wrapped, _random_batch(dataset, BATCH // dist.get_world_size()))
        (total / count).backward()
        optimizer.step()
        samples += BATCH
        record(samples, dist.get_world_size())
        if dist.get_rank() == 0 and time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
            torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "samples": samples}, "ddp.tmp")
            os.replace("ddp.tmp", "ddp.pt")
            saved_at = time.monotonic()


def serve_store(port: str) -> None:
    _store = dist.TCPStore("127.0.0.1", int(port), is_master=True, wait_for_workers=False)
    time.sleep(3600)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
