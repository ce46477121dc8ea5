"""Losses that add up over samples, and losses that do not. Each takes a batch of (inputs, labels)."""

import random

import numpy as np
import torch
from torch.nn.functional import cross_entropy, kl_div, mse_loss, normalize, one_hot


def summed(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def masked(model, batch):
    targets = batch[1].masked_fill(batch[1] == 0, -100)
    return cross_entropy(model(batch[0]), targets, reduction="sum"), (targets >= 0).sum()


def mean_times_its_count(model, batch):
    targets = batch[1].masked_fill(batch[1] != 0, -100)  # a part may count nothing, and its mean is then NaN
    return cross_entropy(model(batch[0]), targets) * (targets >= 0).sum(), (targets >= 0).sum()


def penalty_times_count(model, batch):
    total, count = summed(model, batch)
    return total + count * sum(each.square().sum() for each in model.parameters()), count


def mean_over_heads(model, batch):
    return model(batch[0]).square().sum(0).mean(), len(batch[1])


def cancelling(model, batch):
    """A student that equals its teacher, so that the loss and its gradient are nothing but rounding."""
    logits = 30 * model(batch[0])
    teacher = torch.cat([30 * model(row[None]) for row in batch[0]]).detach()
    return kl_div(logits.log_softmax(1), teacher.softmax(1), reduction="sum"), len(logits)


def denoising(model, batch, reduction="sum"):
    noise = torch.randn_like(batch[0])
    level = torch.randint(1, 1000, (len(noise), 1)) / 1000
    return mse_loss(model(batch[0] + level * noise), noise[:, :3], reduction=reduction), len(noise)


def stratified(model, batch):
    level = (torch.rand(()) + torch.arange(len(batch[0]))) / len(batch[0])
    return summed(model, (batch[0] * level[:, None], batch[1]))


def rarely_random(model, batch):
    return summed(model, (batch[0] * (torch.rand(len(batch[0]), 1) > 0.1), batch[1]))


def draws_by_the_data(model, batch):
    inputs = batch[0].clone()
    inputs[inputs > 0] += torch.randn(int((inputs > 0).sum()), dtype=inputs.dtype)
    return summed(model, (inputs, batch[1]))


def sorts_then_draws(model, batch):
    order = batch[0][:, 0].argsort()
    return summed(model, (batch[0][order] + torch.randn_like(batch[0]), batch[1][order]))


def other_generators(model, batch):
    noise = torch.from_numpy(np.random.randn(*batch[0].shape)).to(batch[0]) * random.random()
    return summed(model, (batch[0] + noise, batch[1]))


def unseeded(model, batch):
    return summed(model, (batch[0] * np.random.default_rng().random(), batch[1]))


def mixup_in_training(model, batch):
    return summed(model, ((batch[0] + batch[0].roll(1, 0)) / 2 if model.training else batch[0], batch[1]))


def gradient_penalty(model, batch):
    inputs = batch[0].requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].square().sum(), len(inputs)


def another_in_evaluation(model, batch):
    return denoising(model, batch) if model.training else dice(model, batch)


def own_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return model(batch[0]).square().sum().float(), len(batch[1])


ADDITIVE = [
    *(summed, masked, mean_times_its_count, penalty_times_count, mean_over_heads, cancelling, denoising, stratified),
    *(rarely_random, draws_by_the_data, sorts_then_draws, other_generators, unseeded, mixup_in_training),
    *(gradient_penalty, another_in_evaluation, own_autocast),
]


def contrastive(model, batch, reduction="sum"):
    queries, passages = normalize(model(batch[0])), normalize(model(batch[0] + 0.5))
    return cross_entropy(5 * queries @ passages.T, torch.arange(len(queries)), reduction=reduction), len(queries)


def contrastive_with_noise(model, batch):
    return contrastive(model, (batch[0] + 0.1 * torch.randn_like(batch[0]), batch[1]))


def dice(model, batch):
    predicted, true = model(batch[0]).softmax(1), one_hot(batch[1], 3)
    return (1 - 2 * (predicted * true).sum(0) / (predicted + true).sum(0)).sum(), 1


def cox(model, batch):
    risk = model(batch[0])[batch[0][:, 0].argsort(), 0]
    return (risk.logcumsumexp(0) - risk).sum(), len(risk)


def mean_over_tokens_times_samples(model, batch):
    mask = batch[0][:, :3] > -0.5
    return (model(batch[0]).square() * mask).sum() / mask.sum() * len(mask), len(mask)


def penalty_once_a_call(model, batch):
    total, count = summed(model, batch)
    return total + 0.01 * sum(each.square().sum() for each in model.parameters()), count


def balancing(model, batch):
    logits = model(batch[0])
    balance = 3 * (one_hot(logits.argmax(1), 3).to(logits).mean(0) * logits.softmax(1).mean(0)).sum()
    return cross_entropy(logits, batch[1], reduction="sum") + 0.01 * balance * len(logits), len(logits)


def mean_with_a_count_of_one(model, batch):
    return cross_entropy(model(batch[0]), batch[1]), 1


def random_mean_with_a_count_of_one(model, batch):
    return denoising(model, batch, "mean")[0], 1


def whitened_advantages(model, batch):
    """A policy gradient on fresh samples, whose value is zero for any batch."""
    chosen = model(batch[0]).log_softmax(1).gather(1, batch[1][:, None])[:, 0]
    rewards = batch[0][:, 0]
    return -((chosen - chosen.detach()).exp() * (rewards - rewards.mean()) / rewards.std()).sum(), len(rewards)


def mean_for_each_task(model, batch):
    labelled = batch[0][:, :3] > -0.3
    by_task = (model(batch[0]).square() * labelled).sum(0) / labelled.sum(0).clamp(min=1)
    return by_task.sum() * len(labelled), len(labelled)


def only_in_training(model, batch):
    assert model.training
    return contrastive(model, batch)


ACROSS_SAMPLES = [
    *(contrastive, contrastive_with_noise, dice, cox, mean_over_tokens_times_samples, penalty_once_a_call, balancing),
    *(mean_with_a_count_of_one, random_mean_with_a_count_of_one, whitened_advantages, mean_for_each_task),
    only_in_training,
]


def mean(model, batch):
    return cross_entropy(model(batch[0]), batch[1]), len(batch[1])


def divided_by_hand(model, batch):
    return summed(model, batch)[0] / len(batch[1]), len(batch[1])


def random_mean(model, batch):
    return 3 * denoising(model, batch, "mean")[0], len(batch[1])


def contrastive_mean(model, batch):
    return (contrastive(model, batch, "mean")[0] + contrastive(model, batch, "mean")[0]) / 2, len(batch[1])


MEANS = [mean, divided_by_hand, random_mean, contrastive_mean]
