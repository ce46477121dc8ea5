"""A mixture of experts is balanced over the whole batch, however that is cut."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from lab.processes import on_ranks
from tests.lm.architectures import tiny_model
from tests.support import oracle
from vbtrain import Engine, Trainer
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.losses import language_loss

pytest.importorskip("transformers")

TRACE = [5, 1, 9, 2]


def data():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(2, 250, (20, 12), generator=generator)
    is_padding = torch.arange(12) >= torch.randint(2, 13, (20, 1), generator=generator)
    return TensorDataset(tokens, tokens.roll(-1, 1).masked_fill(is_padding, -100))


def own_loss(model, batch):
    tokens, targets = batch
    mean = model(input_ids=tokens, attention_mask=(targets != -100).long(), labels=targets, shift_labels=targets).loss
    return mean * len(tokens)


def train(group, changes, options):
    model = tiny_model("mixtral", router_aux_loss_coef=1.0, **changes)
    add_token_losses(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Engine(model, optimizer, TRACE, micro=2, rule="constant", group=group, **options) as engine:
        Trainer(engine, language_loss, data(), shuffle=False).fit()
    return oracle.weights(model)


@pytest.mark.parametrize("workers", [1, 3])
def test_mixtral_matches_its_own_loss_on_one_big_batch(workers):
    model = tiny_model("mixtral", router_aux_loss_coef=1.0).train()
    expected = oracle.plain(model, torch.optim.SGD(model.parameters(), 0.1), data(), TRACE, own_loss)
    assert_close(on_ranks(train, workers, {}, {})[0], expected, rtol=0, atol=2e-6)


def test_mixtral_with_dropout_and_jitter_has_the_same_bits_on_any_workers():
    changes = {"attention_dropout": 0.2, "router_jitter_noise": 0.1}
    assert torch.equal(*(on_ranks(train, workers, changes, {"exact": True})[0] for workers in (1, 2)))
