"""The benchmarks that use the engine's internals still run, and do the work that they time."""

import pytest

from lab.bench.links import bare_engine, sum_gradients
from lab.processes import on_ranks
from vbtrain import AllReduce


def bytes_of_a_sum(group):
    with bare_engine(0.1, shards=1, backend=AllReduce(overlap=False), group=group.sibling()) as engine:
        before = engine.state.group.traffic.bytes
        sum_gradients(engine)
        return engine.state.group.traffic.bytes - before


def test_the_timed_sum_sends_the_whole_gradient():
    assert on_ranks(bytes_of_a_sum, (1, 1)) == pytest.approx([100_000] * 2, rel=0.1)
