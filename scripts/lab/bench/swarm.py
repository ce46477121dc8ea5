"""The swarm against hivemind's own averager and optimizer, and with peers of unequal speed."""

import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from lab.bench import own, rivals
from lab.bench.common import engine_steps, median_seconds
from lab.bench.links import bare_engine, sum_gradients
from lab.processes import on_ranks, processes_in
from vbtrain import Engine, Swarm
from vbtrain.devices.malloc import keep_freed_memory

# With the group's size known, hivemind starts a round as soon as all have come.
TUNED = {"target_group_size": 3, "min_group_size": 3, "request_timeout": 0.5}


def our_backend(group: Any, **options: Any) -> Swarm:
    keep_freed_memory()
    return Swarm(peers=[group.store.get("address").decode()] if group.rank else [], min_peers=group.size, **options)


def announce(group: Any, address: object) -> None:
    if group.rank == 0:
        group.store.set("address", str(address))


def their_dht(group: Any, folder: Path) -> Any:
    import hivemind

    multiprocessing.set_start_method("fork", force=True)  # its processes cannot be pickled
    os.chdir(folder)
    peers = [group.store.get("address").decode()] if group.rank else None
    dht = hivemind.DHT(
        peers, start=True, host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, auto_nat=False, use_relay=False
    )
    announce(group, dht.get_visible_maddrs()[0])
    return dht


def on_hivemind(function: Any, folder: Path, *arguments: Any) -> float:
    """hivemind's processes outlive their parent. They are the ones in this benchmark's own folder."""
    try:
        return on_ranks(function, 3, folder, *arguments)[0]
    finally:
        for process in processes_in(folder):
            process.kill()


def our_round(group: Any, megabytes: int, transport: str) -> float:
    backend = our_backend(group, transport=transport)
    with bare_engine(megabytes, backend=backend) as engine:
        engine.steps(range(8))
        announce(group, backend.address)
        backend.membership.assign()
        seconds = median_seconds(lambda: sum_gradients(engine), 20, lambda: group.gather(None))
        group.gather(None)
    return seconds


def their_round(group: Any, folder: Path, megabytes: int) -> float:
    import hivemind

    tensors, dht = [torch.zeros(megabytes * 250_000)], their_dht(group, folder)
    averager = hivemind.DecentralizedAverager(
        tensors, dht, start=True, prefix="bench", min_matchmaking_time=1.0, **TUNED
    )
    return median_seconds(lambda: averager.step(timeout=60), 10, lambda: group.gather(None))


def rounds(folder: Path) -> Iterator[list]:
    yield ["a round of 3 peers", "gloo, ms", "p2p, ms", "hivemind's tuned averager, ms", "hivemind / gloo"]
    for megabytes in (4, 44):
        gloo, p2p = (on_ranks(our_round, 3, megabytes, transport)[0] for transport in ("gloo", "p2p"))
        theirs = on_hivemind(their_round, folder, megabytes)
        yield [f"{megabytes} MB", *(f"{1000 * seconds:.1f}" for seconds in (gloo, p2p, theirs)), f"{theirs / gloo:.1f}"]


def throughput(group: Any, slowdowns: tuple[int, ...]) -> float:
    """A slow peer sleeps after each micro-batch, for a multiple of the time that it took."""
    torch.manual_seed(0)
    model, backend, marks = own.cnn().to(memory_format=torch.channels_last), our_backend(group), []
    with Engine(model, torch.optim.SGD(model.parameters()), [1024] * 16, micro=32, backend=backend) as engine:
        steps = engine.steps(own.noise("train", (1, 28, 28)))
        announce(group, backend.address)
        for step in steps:
            started = time.perf_counter()
            for batch in step:
                engine.backward(rivals.mean_loss(model, batch) * len(batch[1]), len(batch[1]))
                time.sleep((time.perf_counter() - started) * (slowdowns[group.rank] - 1))
                started = time.perf_counter()
            marks.append(engine.update().seconds)
        group.gather(None)
    return 1024 * 12 / (marks[-1] - marks[-13])


def shares(_: Path) -> Iterator[list]:
    found = [[on_ranks(throughput, len(peers), peers)[0] for peers in ((1,), (3,), (1, 3))] for _ in range(3)]
    fast, slow, pair = map(statistics.median, zip(*found, strict=True))
    yield ["fast peer alone, samples/s", "slow peer alone", "the pair", "pair / sum"]
    yield [f"{fast:,.0f}", f"{slow:,.0f}", f"{pair:,.0f}", f"{pair / (fast + slow):.0%}"]


def our_step(group: Any, compression: str) -> float:
    torch.manual_seed(0)
    model, backend = own.mlp(), our_backend(group, transport="p2p", compression=compression)
    with Engine(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), 384, backend=backend) as engine:
        step = engine_steps(engine, model, own.noise("train", (784,)))
        announce(group, backend.address)
        seconds = median_seconds(step, 20)
        group.gather(None)
    return seconds


def their_step(group: Any, folder: Path) -> float:
    import hivemind

    torch.manual_seed(0)
    model, batch = own.mlp(), own.noise("train", (784,))[:32]
    optimizer = hivemind.Optimizer(
        dht=their_dht(group, folder),
        run_id="bench",
        target_batch_size=384,
        batch_size_per_step=32,
        optimizer=torch.optim.SGD(model.parameters(), 0.01, 0.9),
        matchmaking_time=1.0,
        averaging_timeout=10.0,
        average_state_every=10**6,
        averager_opts=TUNED,
        tracker_opts={"min_refresh_period": 0.02, "default_refresh_period": 0.05, "max_refresh_period": 0.1},
    )

    def step() -> None:
        epoch, deadline = optimizer.local_epoch, time.monotonic() + 60
        while optimizer.local_epoch == epoch and time.monotonic() < deadline:
            rivals.mean_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    group.gather(None)
    return median_seconds(step, 10)


def p2p_steps(folder: Path) -> Iterator[list]:
    yield ["the MLP, batch 384, 3 peers", "ms a step"]
    for compression in ("none", "fp16", "8bit"):
        yield [f"vbtrain over p2p, compression {compression}", f"{1000 * on_ranks(our_step, 3, compression)[0]:.0f}"]
    yield ["hivemind.Optimizer", f"{1000 * on_hivemind(their_step, folder):.0f}"]
