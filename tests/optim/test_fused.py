"""Calling the fused kernels directly must give what `optimizer.step` gives, and hide no step from other code."""

import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.support import oracle
from vbtrain import Engine
from vbtrain.optim import sharded


def train(kind, settings, between_steps=lambda model, optimizer, step: None, hooked=False, rule="constant"):
    """A step hook sends every update through `optimizer.step`."""
    model = oracle.network(torch.float32, 37)
    optimizer = kind(model.parameters(), 0.01, **settings)
    if hooked:
        optimizer.register_step_post_hook(lambda *_: None)
    with Engine(model, optimizer, [8, 5, 12, 8, 8, 3, 8, 8], rule=rule) as engine:
        for step in engine.steps(oracle.dataset(torch.float32)):
            for batch in step:
                engine.backward(oracle.summed_loss(model, batch), len(batch[0]))
            engine.update()
            between_steps(model, optimizer, engine.step)
    return model.state_dict(), optimizer.state_dict()["state"]


def meddle(model, optimizer, step):
    """Change everything that a cache of the kernel's arguments could miss."""
    model[0].bias.requires_grad_(step not in (2, 3))
    if step == 3:
        optimizer.param_groups[0]["lr"] = 0.02
        optimizer.state.pop(model[2].bias, None)
    if step == 5:
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.001})
    if step == 6:
        for state in optimizer.state.values():
            state.update({key: value * 0.5 for key, value in state.items() if key != "step"})


@pytest.mark.parametrize(
    ("kind", "settings", "rule"),
    [
        (torch.optim.SGD, {}, "linear"),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}, "root"),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5, "maximize": True}, "constant"),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}, "root"),
        (torch.optim.AdamW, {"betas": (0.8, 0.9), "eps": 1e-3}, "adam"),
    ],
)
def test_the_direct_call_has_the_bits_of_optimizer_step(monkeypatch, kind, settings, rule):
    calls = []
    fused_step = sharded.fused_step
    monkeypatch.setattr(sharded, "fused_step", lambda *arguments: calls.append(fused_step(*arguments)))
    expected = train(kind, settings, meddle, hooked=True, rule=rule)
    assert not calls
    torch.testing.assert_close(train(kind, settings, meddle, rule=rule), expected, rtol=0, atol=0)
    assert len(calls) >= 6


def test_a_global_hook_and_a_patched_class_see_every_step(monkeypatch):
    seen = []
    with register_optimizer_step_post_hook(lambda *_: seen.append("hook")):
        train(torch.optim.SGD, {})
    step = torch.optim.SGD.step
    monkeypatch.setattr(torch.optim.SGD, "step", lambda self: seen.append("patch") or step(self))
    train(torch.optim.SGD, {})
    assert (seen.count("hook"), seen.count("patch")) == (8, 8)


def test_a_state_that_is_loaded_during_the_run_may_have_another_memory_format():
    def make(memory_format):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.Flatten()).to(memory_format=memory_format)
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    data = torch.utils.data.TensorDataset(torch.randn(8, 3, 2, 2), torch.randint(4, (8,)))
    expected, plain_optimizer = make(torch.contiguous_format)
    oracle.plain(expected, plain_optimizer, data, [8] * 2)
    saved = copy.deepcopy(plain_optimizer.state_dict())
    model, optimizer = make(torch.channels_last)
    with Engine(model, optimizer, [8] * 4, rule="constant") as engine:
        oracle.train(engine, model, data, until=2)
        optimizer.load_state_dict(saved)
        oracle.train(engine, model, data)
    torch.testing.assert_close(oracle.weights(model), oracle.plain(expected, plain_optimizer, data, [8] * 2))
