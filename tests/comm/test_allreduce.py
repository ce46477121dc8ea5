import itertools
import logging
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support import oracle
from vbtrain.comm.allreduce import shared
from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.gloo import gloo_backend
from vbtrain.comm.nccl import NcclCommunicator
from vbtrain.comm.stats import StepStats, to_fixed


def test_tallies_merge_to_the_same_bits_in_any_order():
    chance = random.Random(0)
    values = [chance.uniform(-1, 1) * 10.0 ** chance.randint(-30, 30) for _ in range(5)]
    all_stats = [StepStats(count=1) for _ in values]
    for stats, value in zip(all_stats, values, strict=True):
        stats.sums["loss"] = stats.sums.get("loss", 0) + to_fixed(value)
    means = {
        StepStats.merge(stats.pack() for stats in order).means()["loss"] for order in itertools.permutations(all_stats)
    }
    assert means == {math.fsum(values) / 5}


def without_shared_memory(group):
    shared.FOLDER, lines = "/no/such/folder", []
    logging.getLogger("vbtrain.comm.allreduce.reducer").warning = lines.append
    return oracle.with_engine(group, "root"), lines


@pytest.mark.parametrize("hosts", [3, (2, 2)])
def test_gloo_stands_in_for_shared_memory_with_one_line(hosts):
    result, (line,) = on_ranks(without_shared_memory, hosts)[-1]
    assert_close(result, oracle.by_formula("root", 3))
    assert "gloo" in line and "\n" not in line


def collectives(group, native):
    backend = gloo_backend(dist.PrefixStore("test", group.store), group.rank, group.size, "127.0.0.1", 60)
    comm = NcclCommunicator(backend, group.traffic, 60) if native else group.communicator("test", range(group.size))
    for codec in (PLAIN, Codec(torch.bfloat16)):
        summed, reduced, sliced, short = (torch.arange(size * 1.0) * (group.rank + 1) for size in (7, 7, 6, 2))
        comm.all_reduce(summed, codec)
        comm.all_reduce(short, codec)
        comm.reduce(reduced, codec)
        comm.broadcast(reduced, codec)
        comm.reduce_scatter(dict(enumerate(sliced.chunk(3))), codec)
        comm.all_gather(dict(enumerate(sliced.chunk(3))), codec)
        for found in (summed, reduced, sliced, short):
            assert found.equal(torch.arange(len(found)) * 6.0)
    assert comm.gather("x" * 900 * group.rank) == ["", "x" * 900, "x" * 1800]
    assert group.gather("y" * 500_000 * group.rank) == ["", "y" * 500_000, "y" * 1_000_000]


@pytest.mark.parametrize("native", [False, True], ids=["exchanges", "the calls that NCCL gets"])
def test_collectives(native):
    on_ranks(collectives, (2, 1), native)
