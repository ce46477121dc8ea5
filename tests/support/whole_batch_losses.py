"""Losses across samples, with a model and data for them. A config can name these too."""

import itertools
import os
import signal
from contextlib import suppress
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

import vbtrain

_passes = itertools.count()


def data(split="train", dtype=torch.float32):
    generator = torch.Generator().manual_seed(len(split))
    size = 50 if split == "train" else 23
    first, second = torch.randn(2, size, 5, generator=generator).to(dtype)
    return TensorDataset(first, first + second, torch.rand(size, generator=generator).to(dtype))


class Towers(nn.Module):
    def __init__(self, dropout=0.0, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(5, 40), nn.Tanh()), nn.Linear(40, 4)])
        self.norm = nn.BatchNorm1d(40) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.log_scale = nn.Parameter(torch.ones(1))

    def forward(self, first, second):
        hidden = self.dropout(self.norm(self.blocks[0](torch.cat([first, second]))))
        return *self.blocks[1](hidden).chunk(2), self.log_scale.exp()


def contrast(scale, queries, passages):
    logits = scale * normalize(queries) @ normalize(passages).T
    targets = torch.arange(len(logits), device=logits.device)
    correct = (logits.argmax(1) == targets).sum()
    return cross_entropy(logits, targets, reduction="sum"), len(logits), {"accuracy": correct}


def contrastive(model, batch):
    """The temperature is a parameter that only the function uses."""
    queries, passages, scale = model(*batch[:2])
    if os.path.exists("kill") and next(_passes) == 14:
        _die_once()
    return vbtrain.whole_batch(partial(contrast, scale), queries, passages)


def _die_once():
    with suppress(FileNotFoundError):  # another worker was first
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)


def dice(model, batch):
    """Each micro-batch hands on one row of sums, and the count is 1."""
    predicted = model(*batch[:2])[0].sigmoid()
    wanted = (batch[1][:, :4] > 0).to(predicted)
    sums = torch.stack([(predicted * wanted).sum(), predicted.sum() + wanted.sum()])
    return vbtrain.whole_batch(lambda rows: (1 - 2 * rows[:, 0].sum() / rows[:, 1].sum(), 1), sums[None])


def partial_likelihood(risks, times, events):
    at_risk = risks[None].masked_fill(times[None] < times[:, None], -torch.inf)
    return (at_risk.logsumexp(1) - risks)[events].sum(), events.sum()


def cox(model, batch):
    """It counts events, of which a small batch may have none."""
    return vbtrain.whole_batch(partial_likelihood, model(*batch[:2])[0][:, 0], batch[2], batch[0][:, 0] > -0.5)


LOSSES = (contrastive, dice, cox)
