"""Loader processes and data sets that hold something open."""

import socket

import pytest
import torch

from vbtrain import Engine, UsageError


class Lines(torch.utils.data.Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 3000

    def __getitem__(self, index):
        self.file.seek(index * 8)
        return index, int(self.file.read(8))


def batches(data, loaders):
    model = torch.nn.Linear(1, 1)
    engine = Engine(model, torch.optim.SGD(model.parameters()), 100, stop=30)
    for step in engine.steps(data, loaders=loaders):
        for batch in step:
            engine.backward(model.bias * 1, len(batch[0]))
            yield batch
        engine.update()


@pytest.mark.parametrize("buffering", [0, 64])
def test_a_file_that_was_opened_before_the_loaders_started(tmp_path, buffering):
    (tmp_path / "lines").write_text("".join(f"{index:7d}\n" for index in range(3000)))
    with (tmp_path / "lines").open("rb", buffering) as file:
        file.read(3)
        assert [wanted.equal(read) for wanted, read in batches(Lines(file), 2)] == [True] * 120


def test_a_connection_is_refused_by_name():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(UsageError, match=r"dataset\.datasets\[0\]\.file is an open connection"):
        next(batches(torch.utils.data.ConcatDataset([Lines(ours)]), 1))
