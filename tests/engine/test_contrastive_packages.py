"""The contrastive losses of sentence-transformers and open_clip, on one big batch, are the oracles."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from lab.embeddings import in_batch_negatives, pairs, sentence_transformer
from lab.processes import on_ranks
from tests.support import oracle
from vbtrain import Engine, Trainer, whole_batch

pytestmark = pytest.mark.slow


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)


def train(group, make_model, loss, data, trace, options):
    model = make_model().double()
    with Engine(model, sgd(model), trace, rule="constant", group=group, **options) as engine:
        Trainer(engine, loss, data, shuffle=False).fit()
    return oracle.weights(model)


@pytest.mark.parametrize(("workers", "options"), [(1, {"micro": 32}), (2, {}), (1, {"noise_scale": True})])
def test_in_batch_negatives_at_a_batch_of_256(workers, options):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def their_loss(model, batch):
        return MultipleNegativesRankingLoss(model)([{"input_ids": tokens} for tokens in batch], None) * len(batch[0])

    data, trace = pairs(600, 8), [256, 256, 77]
    model = sentence_transformer().double()
    expected = oracle.plain(model, sgd(model), data, trace, their_loss)
    found = on_ranks(train, workers, sentence_transformer, in_batch_negatives, data, trace, options)[0]
    assert_close(found, expected, rtol=0, atol=1e-7)


def clip():
    from open_clip import CLIP

    torch.manual_seed(0)
    vision = {"layers": 1, "width": 16, "head_width": 8, "patch_size": 4, "image_size": 8}
    return CLIP(8, vision, {"context_length": 6, "vocab_size": 30, "width": 16, "heads": 2, "layers": 1})


def summed_clip_loss(scale, images, texts):
    from open_clip import ClipLoss

    return ClipLoss()(images, texts, scale) * len(images), len(images)


def clip_loss(model, batch):
    images, texts, scale = model(*batch)
    return whole_batch(partial(summed_clip_loss, scale), images, texts)


def test_open_clip_with_its_learnt_temperature():
    def their_loss(model, batch):
        images, texts, scale = model(*batch)
        return summed_clip_loss(scale, images, texts)[0]

    generator = torch.Generator().manual_seed(0)
    images = torch.randn(60, 3, 8, 8, generator=generator, dtype=torch.float64)
    data, trace = TensorDataset(images, torch.randint(30, (60, 6), generator=generator)), [24, 2, 31]
    model = clip().double()
    expected = oracle.plain(model, sgd(model), data, trace, their_loss)
    assert_close(on_ranks(train, 3, clip, clip_loss, data, trace, {"micro": 4})[0], expected, rtol=0, atol=1e-9)
