"""`Engine.prefetch` fetches a batch early, and never changes which samples a step gets."""

import random

import pytest
import torch

from vbtrain import Engine, UsageError


class Numbers(torch.utils.data.Dataset):
    def __init__(self, shift=lambda: 0):
        self.shift, self.reads = shift, []

    def __len__(self):
        return 50

    def __getitem__(self, index):
        self.reads.append(index)
        return torch.tensor([index + self.shift(), random.random()])


def batches_of(prefetch, make_data=lambda model: Numbers(), meddle=lambda engine: None, **options):
    """Return every micro-batch, and for each step how many samples were read between its start and its first pass."""
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    data, batches, late_reads = make_data(model), [], []
    with Engine(model, torch.optim.SGD(model.parameters(), 1e-4), [6, 9, 3, 7] * 5, micro=4) as engine:
        for step in engine.steps(data, **options):
            data.reads.clear()
            for number, batch in enumerate(step):
                late_reads += [] if number else [len(data.reads)]
                batches.append(batch.tolist())
                engine.backward(model(batch).sum(), len(batch))
            if prefetch:
                engine.prefetch()
            engine.update()
            meddle(engine)
    return batches, late_reads


def test_the_first_micro_batch_is_there_when_its_step_begins():
    batches, late_reads = batches_of(True)
    assert batches == batches_of(False)[0]
    # The first step has no earlier one, and the 1st, 2nd, 4th and so on of the early batches are checked.
    assert [step for step, reads in enumerate(late_reads) if reads] == [0, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("options", [{}, {"epoch_end": "drop"}, {"loaders": 1}])
def test_skips_and_restores_between_steps_void_the_early_batch(options):
    def run(prefetch):
        rng, snapshots = random.Random(0), []

        def meddle(engine):
            choice = rng.random()
            if choice < 0.3:
                engine.skip(engine.position + 1, engine.position + 3)
            elif choice < 0.5:
                snapshots.append(engine.snapshot())
            elif choice < 0.7 and snapshots:
                engine.restore(snapshots.pop())

        return batches_of(prefetch, meddle=meddle, **options)[0]

    assert run(True) == run(False)


def test_a_data_set_that_reads_the_model_gets_the_updated_weights():
    def make_data(model):
        return Numbers(lambda: model.bias.item())

    assert batches_of(True, make_data)[0] == batches_of(False, make_data)[0]


def test_between_steps_it_is_refused():
    model = torch.nn.Linear(2, 1)
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1), [4]) as engine, pytest.raises(UsageError):
        engine.prefetch()
