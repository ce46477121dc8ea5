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
from vbtrain.comm.communicator import PLAIN, Wire
from vbtrain.comm.gloo import NativeLink, gloo_backend
from vbtrain.comm.stats import Tally


def test_tallies_merge_to_the_same_bits_in_any_order():
    chance = random.Random(0)
    values = [chance.uniform(-1, 1) * 10.0 ** chance.randint(-30, 30) for _ in range(5)]
    tallies = [Tally(count=1) for _ in values]
    for tally, value in zip(tallies, values, strict=True):
        tally.add("loss", value)
    means = {Tally.merge(tally.pack() for tally in order).means()["loss"] for order in itertools.permutations(tallies)}
    assert means == {math.fsum(values) / 5}


def without_shared_memory(team):
    shared.FOLDER, lines = "/no/such/folder", []
    logging.getLogger("vbtrain.comm.allreduce.reducer").warning = lines.append
    return oracle.with_engine(team, "root"), lines


@pytest.mark.parametrize("hosts", [3, (2, 2)])
def test_gloo_stands_in_for_shared_memory_with_one_line(hosts):
    result, (line,) = on_ranks(without_shared_memory, hosts)[-1]
    assert_close(result, oracle.by_formula("root", 3))
    assert "gloo" in line and "\n" not in line


def collectives(team, native):
    backend = gloo_backend(dist.PrefixStore("test", team.store), team.rank, team.size, "127.0.0.1", 60)
    link = NativeLink(backend, team.traffic, 60) if native else team.link("test", range(team.size))
    for wire in (PLAIN, Wire(torch.bfloat16)):
        summed, reduced, sliced, short = (torch.arange(size * 1.0) * (team.rank + 1) for size in (7, 7, 6, 2))
        link.all_reduce(summed, wire)
        link.all_reduce(short, wire)
        link.reduce(reduced, wire)
        link.broadcast(reduced, wire)
        link.reduce_scatter(dict(enumerate(sliced.chunk(3))), wire)
        link.all_gather(dict(enumerate(sliced.chunk(3))), wire)
        for found in (summed, reduced, sliced, short):
            assert found.equal(torch.arange(len(found)) * 6.0)
    assert link.gather("x" * 900 * team.rank) == ["", "x" * 900, "x" * 1800]
    assert team.gather("y" * 500_000 * team.rank) == ["", "y" * 500_000, "y" * 1_000_000]


@pytest.mark.parametrize("native", [False, True], ids=["exchanges", "the calls that NCCL gets"])
def test_collectives(native):
    on_ranks(collectives, (2, 1), native)
