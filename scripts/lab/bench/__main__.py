"""Run benchmarks and print their tables. Those on links need root, for network namespaces."""

import argparse
import os
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from lab import network, processes, stores
from lab.bench import (
    buckets,
    diloco,
    embeddings,
    fsdp,
    gossip,
    gpu,
    growth,
    language,
    language_packed,
    links,
    operations,
    overhead,
    saving,
    sharding,
    speed,
    spot,
    swarm,
)

BENCHMARKS = {
    **{name: speed.against_peers(name) for name in speed.WORKLOADS},
    "releases": speed.against_releases,
    "overhead": overhead.against_plain_loop,
    "operations": operations.operations,
    "startup": speed.startup,
    "shared-memory": links.shared_memory,
    "sharding": sharding.against_zero,
    "fsdp": fsdp.against_fsdp2,
    "lm": language.against_trainer,
    "lm-packed": language_packed.against_trainer,
    "whole-batch": embeddings.against_cached_loss,
    "tokenise": language.tokenising,
    "growth": growth.growth,
    "saving": saving.saving,
    "input": growth.large_inputs,
    "gossip": gossip.operators,
    "gossip-cnn": gossip.operators_on_the_cnn,
    "diloco": diloco.quality,
    "swarm-round": swarm.rounds,
    "swarm-shares": swarm.shares,
    "swarm-p2p": swarm.p2p_steps,
}
ON_LINKS = {
    "hosts": links.two_hosts,
    "wire": links.wire,
    "model": links.step_model,
    "gossip-links": gossip.slow_links,
    "diloco-links": diloco.slow_link,
    "spot": spot.kills,
    "spot-replay": spot.replay,
}
ON_MINIO = {"bucket": buckets.large_state, "bucket-requests": buckets.requests}
ON_A_GPU = {f"gpu-{name}": gpu.against_plain(name) for name in gpu.WORKLOADS}


def main() -> None:
    known = BENCHMARKS | ON_LINKS | ON_MINIO | ON_A_GPU
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)}; default: all but gpu-*")
    names = parser.parse_args().names or [*BENCHMARKS, *ON_LINKS, *ON_MINIO]
    if unknown := set(names) - set(known):
        parser.error(f"unknown benchmark {min(unknown)}; choose from {', '.join(known)}")
    if set(names) - set(ON_A_GPU):
        if set(names) & set(ON_A_GPU):
            parser.error("the CPU's benchmarks hide the GPU, so run gpu-* in a command of their own")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peers = ["accelerate", "fairscale.optim", "lightning", "torchvision"] if set(names) & set(speed.WORKLOADS) else []
    processes.context.set_forkserver_preload([*processes.PRELOADED, *peers])
    print(f"{len(os.sched_getaffinity(0))} cores, {platform.machine()}, torch {metadata.version('torch')}")
    for name in names:
        print(f"\n## {name}\n", flush=True)
        if name in ON_LINKS and not network.available():
            print("Skipped: network namespaces need root and iproute2.")
            continue
        if name in ON_MINIO and not stores.minio_program():
            print("Skipped: it needs `minio`, which conda-forge has as minio-server.")
            continue
        if name in ON_A_GPU and not gpu.available():
            print("Skipped: there is no GPU.")
            continue
        with tempfile.TemporaryDirectory() as folder:
            for number, row in enumerate(known[name](Path(folder).resolve())):
                print(
                    "| " + " | ".join(map(str, row)) + " |" + ("" if number else "\n" + "|---" * len(row) + "|"),
                    flush=True,
                )


if __name__ == "__main__":
    main()
