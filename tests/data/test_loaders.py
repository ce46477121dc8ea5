"""Test loader processes with data sets that hold open files or connections."""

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


def batches(data, loaders, collate=None):
    model = torch.nn.Linear(1, 1)
    engine = Engine(model, torch.optim.SGD(model.parameters()), 100, micro=32, stop=30)
    for step in engine.steps(data, loaders=loaders, collate=collate):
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


def test_tensors_arrive_with_their_types_and_strides():
    def collate(samples):
        image = torch.arange(48.0).view(1, 3, 4, 4).contiguous(memory_format=torch.channels_last)
        more = {
            "image": image.bfloat16(),
            "empty": torch.zeros(0, 2),
            "one": torch.tensor(True),
            "gaps": image[..., ::2],
        }
        return torch.tensor([index for (index,) in samples]), more | {"sparse": torch.eye(2).to_sparse(), "text": ["a"]}

    data = torch.utils.data.TensorDataset(torch.arange(500))
    for (ours, more), (theirs, same) in zip(*(batches(data, n, collate) for n in (2, 0)), strict=True):
        assert more.pop("text") == same.pop("text") and more["image"].stride() == same["image"].stride()
        torch.testing.assert_close([ours, more], [theirs, same], rtol=0, atol=0)


def test_a_connection_is_refused_by_name():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(UsageError, match=r"dataset\.datasets\[0\]\.file is an open connection"):
        next(batches(torch.utils.data.ConcatDataset([Lines(ours)]), 1))
