"""The benchmarks that use the engine's internals still run, and do the work that they time."""

from lab.bench.links import bare_engine, sum_gradients
from lab.processes import on_ranks


def bytes_of_a_sum(group):
    with bare_engine(0.1, shards=1, group=group.sibling()) as engine:
        before = engine.state.group.traffic.bytes
        sum_gradients(engine)
        return engine.state.group.traffic.bytes - before


def test_the_timed_sum_sends_the_whole_gradient():
    assert all(100_000 <= sent < 110_000 for sent in on_ranks(bytes_of_a_sum, (1, 1)))
