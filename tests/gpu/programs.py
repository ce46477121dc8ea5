"""Library programs for test_gpu.py. Usage: programs.py FUNCTION [DEVICE]"""

import sys
import tempfile

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from tests.support import oracle, whole_batch_losses
from tests.support.oracle import TRACE, network, plain, summed_loss, train, weights
from tests.support.whole_batch_losses import contrastive
from vbtrain import Engine, Trainer

DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cuda"


def data():
    return TensorDataset(*(tensor.to(DEVICE) for tensor in oracle.dataset().tensors))


def every_rule():
    for rule in oracle.RULES:
        model = network().to(DEVICE)
        optimizer = (oracle.adamw if rule == "adam" else oracle.sgd)(model)
        with Engine(model, optimizer, TRACE, micro=oracle.MICRO, rule=rule, **oracle.SCHEDULE) as engine:
            rates = [report.lr for report in train(engine, model, oracle.dataset())]
        assert_close((rates, weights(model).cpu()), oracle.by_formula(rule, engine.workers), rtol=1e-7, atol=1e-8)
        assert engine.state.group.uses_nccl == (DEVICE == "cuda")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(inputs[..., None])[0][:, -1])


def rnn_that_flattens_its_parameters():
    model, expected = (Recurrent().to(DEVICE, torch.float64) for _ in range(2))
    with Engine(model, oracle.adamw(model), TRACE, rule="constant", shards="all") as engine:
        train(engine, model, data())
    assert_close(weights(model), plain(expected, oracle.adamw(expected), data(), TRACE))


def capturable_optimizer_resumes():
    def make():
        model = network().to(DEVICE)
        return model, torch.optim.AdamW(model.parameters(), 0.01, capturable=DEVICE == "cuda", foreach=True)

    with tempfile.TemporaryDirectory() as folder:
        for stop_after in (3, None):
            model, optimizer = make()
            with Engine(model, optimizer, TRACE, rule="constant") as engine:
                Trainer(engine, "cross-entropy", data(), output=folder, shuffle=False, stop_after=stop_after).fit()
    assert_close(weights(model), plain(*make(), data(), TRACE))


def whole_batch_loss():
    def on_one_batch(model, batch):
        result = contrastive(model, [tensor.to(DEVICE) for tensor in batch])
        return result.function(*result.tensors)[0]

    pairs = whole_batch_losses.data(dtype=torch.float64)
    model, expected = (whole_batch_losses.Towers().to(DEVICE, torch.float64) for _ in range(2))
    with Engine(model, oracle.adamw(model), TRACE, micro=4, rule="constant") as engine:
        Trainer(engine, contrastive, pairs, pairs, shuffle=False).fit()
    assert_close(weights(model), plain(expected, oracle.adamw(expected), pairs, TRACE, on_one_batch))


def real_out_of_memory():
    def hungry(model, batch):
        if len(batch[0]) > 5:
            torch.empty(1 << 50, device=DEVICE)
        return summed_loss(model, batch), len(batch[0])

    model, expected = (network().to(DEVICE) for _ in range(2))
    with Engine(model, oracle.sgd(model), TRACE, rule="constant") as engine:
        Trainer(engine, hungry, data(), shuffle=False).fit()
    assert engine.largest_micro_batch <= 5
    assert_close(weights(model), plain(expected, oracle.sgd(expected), data(), TRACE))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("as plain PyTorch")
