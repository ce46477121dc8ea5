"""Gossip with a loss that counts tokens. On a complete graph with SGD, the replicas' mean takes the plain step."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.oracle import batches, dataset, network, weights
from vbtrain import Engine, Gossip, UsageError

TRACE = [12, 7, 1, 13, 2, 24] + [8] * 8


def counted_loss(model, batch, tokens):
    return (nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none") * tokens).sum(), tokens.sum()


def compare(group, tokens_of):
    expected = network()
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for number, batch in enumerate(batches(dataset(), TRACE), 1):
        optimizer.zero_grad()
        total, count = counted_loss(expected, batch, tokens_of(number, batch[1]))
        (total / count).backward()
        optimizer.step()
    model = network()
    backend = Gossip(topology="complete", overlap=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Engine(model, optimizer, TRACE, rule="constant", backend=backend, group=group) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                engine.backward(*counted_loss(model, batch, tokens_of(step.number, batch[1])))
            engine.update()
    assert_close(weights(model), weights(expected))


def token_counts(group):
    compare(group.sibling(), lambda _, targets: 1 + 4 * targets)
    compare(group.sibling(), lambda _, targets: torch.full_like(targets, 16))
    compare(group.sibling(), lambda number, targets: torch.full_like(targets, 16 if number < 13 else 32))


def test_workers_are_weighted_by_their_counts():
    on_ranks(token_counts, 2)


def late_on_one_worker(group):
    model = network()
    engine = Engine(model, torch.optim.SGD(model.parameters(), 0.1), TRACE, backend=Gossip(every=20), group=group)
    for step in engine.steps(dataset()):
        for batch in step:
            engine.backward(*counted_loss(model, batch, torch.full_like(batch[1], 1 + group.rank * (step.number > 12))))
        if group.rank and step.number == 13:
            group.timeout = 0.1
            with pytest.raises(UsageError, match=r"Until step 13 .* use all-reduce"):
                engine.update()
            break
        engine.update()
        if step.number == 13:
            break


def test_a_count_that_begins_to_vary_late_on_one_worker_is_refused():
    on_ranks(late_on_one_worker, 2)
