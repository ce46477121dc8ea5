"""What summing costs, within a host and across rate-limited links."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lab.bench import own
from lab.bench.common import engine_steps, median_seconds, start_gloo
from lab.network import Network
from lab.processes import on_ranks
from vbtrain import AllReduce, Engine, Gossip, Swarm
from vbtrain.comm.stats import StepStats


def bare_engine(megabytes: float, **options: Any) -> Engine:
    """An engine whose strategy is used directly, to time its sums alone."""
    model = torch.nn.Linear(int(megabytes * 250_000), 1, bias=False)
    return Engine(model, torch.optim.SGD(model.parameters()), 8, **options)


def sum_gradients(engine: Engine) -> None:
    """Run the part of a step that sums the statistics and the gradients over the workers."""
    replica = engine.state.replica
    replica.stats = StepStats()
    replica.observers = []
    replica.has_gradient = False
    replica.square_norm = 0.0
    engine.state.strategy.reduce(StepStats(), [replica])


def all_reduce_seconds(group: Any, megabytes: int, ours: bool, repeats: int, interface: str = "lo") -> float:
    if ours:
        engine = bare_engine(megabytes, shards=1, backend=AllReduce(overlap=False), group=group.sibling())
        return median_seconds(lambda: sum_gradients(engine), repeats, lambda: group.gather(None))
    start_gloo(group, interface)
    values = torch.zeros(megabytes * 250_000)
    return median_seconds(lambda: dist.all_reduce(values), repeats, lambda: group.gather(None))


def shared_memory(_: Path) -> Iterator[list]:
    yield ["all-reduce on 2 workers", "vbtrain, ms", "gloo, ms", "ratio"]
    for megabytes in (4, 44):
        ours, gloo = (on_ranks(all_reduce_seconds, 2, megabytes, which, 60)[0] for which in (True, False))
        yield [f"{megabytes} MB", f"{1000 * ours:.2f}", f"{1000 * gloo:.2f}", f"{gloo / ours:.1f}"]


def two_hosts(_: Path) -> Iterator[list]:
    yield ["8 MB, 2 hosts of 2 workers, 200 Mbit/s", "MB across the link, each way", "ms"]
    for name, ours in (("vbtrain", True), ("flat gloo all-reduce", False)):
        with Network(2, "200mbit") as network:
            seconds = on_ranks(all_reduce_seconds, (2, 2), 8, ours, 5, "eth0", network=network)[0]
            yield [name, f"{network.bytes_sent(0) / 6e6:.2f}", f"{1000 * seconds:.0f}"]


def step_seconds(
    group: Any, widths: tuple[int, ...], batch: int, make_backend: Any, options: dict
) -> tuple[float, float]:
    """The median step, and the bytes that this worker sent in each."""
    torch.manual_seed(0)
    model, backend = own.mlp(widths), make_backend(group)
    with Engine(
        model,
        torch.optim.SGD(model.parameters()),
        batch,
        micro=batch // group.size,
        backend=backend,
        group=None if isinstance(backend, Swarm) else group.sibling(),
        **options,
    ) as engine:
        step = engine_steps(engine, model, own.noise("train", widths[:1]))
        if isinstance(backend, Swarm) and group.rank == 0:
            group.store.set("address", backend.address)
        step()
        seconds = median_seconds(step, 8)
        engine.state.weights.reducer.wait()
        group.gather(None)
        return seconds, engine.state.group.traffic.bytes / 10


def overlapped(_: Any) -> AllReduce:
    return AllReduce(overlap=True)


def in_turn(_: Any) -> AllReduce:
    return AllReduce(overlap=False)


def simple_gossip(_: Any) -> Gossip:
    return Gossip(overlap=False)


def sign_gossip(_: Any) -> Gossip:
    return Gossip("choco", overlap=False)


def swarm(group: Any) -> Swarm:
    os.environ["VBTRAIN_SWARM_SECRET"] = "benchmark"
    return Swarm(
        peers=[group.store.get("address").decode()] if group.rank else [],
        listen=Network.address(group.rank),
        min_peers=group.size,
    )


def wire(_: Path) -> Iterator[list]:
    yield ["2.1M parameters, 2 shards on 2 hosts, 200 Mbit/s", "MB a step at the interface", "ms a step"]
    for dtype in ("fp32", "bf16"):
        for name, backend in (("no overlap", in_turn), ("overlap", overlapped)):
            options = {"shards": 2, "gradient_dtype": dtype, "parameter_dtype": dtype}
            with Network(2, "200mbit") as network:
                seconds, _ = on_ranks(
                    step_seconds, (1, 1), (512,) * 9 + (10,), 2048, backend, options, network=network
                )[0]
                yield [f"{dtype}, {name}", f"{network.bytes_sent(0) / 10e6:.2f}", f"{1000 * seconds:.0f}"]


def step_model(_: Path) -> Iterator[list]:
    """The model of docs/performance.md: the step on a fast link, plus bytes over bandwidth."""
    widths = (784, 256, 10)
    size = sum(parameter.nbytes for parameter in own.mlp(widths).parameters())
    yield ["backend", "hosts", "Mbit/s", "predicted ms", "measured ms"]
    for hosts, megabits in ((3, 20), (6, 50)):
        summed = 2 * size * (hosts - 1) / hosts
        for name, backend, sent in (
            ("all-reduce", in_turn, summed),
            ("swarm", swarm, summed),
            ("gossip, simple", simple_gossip, 2 * size),
            ("gossip, sign", sign_gossip, 2 * size / 32),
        ):
            seconds = []
            for rate in (None, f"{megabits}mbit"):
                with Network(hosts, rate) as network:
                    seconds.append(
                        on_ranks(step_seconds, (1,) * hosts, widths, 32 * hosts, backend, {}, network=network)[0][0]
                    )
            yield [
                name,
                hosts,
                megabits,
                f"{1000 * (seconds[0] + 8 * sent / (megabits * 1e6)):.0f}",
                f"{1000 * seconds[1]:.0f}",
            ]
