"""Complex parameters beside real ones, against plain PyTorch on one big batch."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.oracle import TRACE, dataset, plain, summed_loss, train, weights
from vbtrain import EMA, AllReduce, Engine, Gossip, InputError, Trainer


class Spectral(nn.Module):
    """A Fourier layer. Its weight is large enough to be sliced, and the gradient of `mix` is a conjugate view."""

    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.lift = nn.Linear(5, 64, dtype=dtype)
        self.modes = nn.Parameter(torch.randn(21, 33, dtype=dtype.to_complex()).T / 6)
        self.mix = nn.Parameter(torch.randn(21, dtype=dtype.to_complex()))
        self.phase = nn.Parameter(torch.tensor(1 + 0.5j, dtype=dtype.to_complex()))
        self.head = nn.Linear(40, 3, dtype=dtype)
        self.register_buffer("mean", torch.zeros(21, dtype=dtype.to_complex()))

    def forward(self, inputs):
        spectrum = torch.fft.rfft(self.lift(inputs).tanh()) @ self.modes * self.mix.conj() * self.phase
        if self.training:
            self.mean.lerp_(spectrum.detach().mean(0), 0.1)
        return self.head(torch.fft.irfft(spectrum))


class Whole(torch.optim.SGD):
    """The engine does not know that it works on slices."""


OPTIMIZERS = {
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.1),
    "adam": lambda model: torch.optim.Adam(model.parameters(), 0.01, weight_decay=0.1, amsgrad=True),
    "whole": lambda model: Whole(model.parameters(), 0.05, 0.9),
}
OPTIONS = {"micro": 6, "rule": "constant", "clip_norm": 0.5, "buffers": {"mean": "mean"}}


def for_plain_loop(dtype):
    model = Spectral(dtype)
    model.mix.register_hook(torch.resolve_conj)  # torch's own clipping fails on a conjugate view
    return model


def by_plain_loop(name, dtype=torch.float64):
    model = for_plain_loop(dtype)
    optimizer = OPTIMIZERS[name](model)
    plain(model, optimizer, dataset(dtype), TRACE, clip=0.5)
    return model.state_dict(), optimizer.state_dict()["state"]


def by_engine(group, name, dtype=torch.float64, load=None, save=None, **options):
    model = Spectral(dtype)
    optimizer = OPTIMIZERS[name](model)
    with Engine(model, optimizer, TRACE, group=group and group.sibling(), **OPTIONS | options) as engine:
        if load:
            engine.load(load)
        train(engine, model, dataset(dtype), until=save and 4)
        if save:
            engine.save(save)
    return model.state_dict(), optimizer.state_dict()["state"]


def every_layout(group):
    for name in OPTIMIZERS:
        for options in [{}, {"exact": True}, {"shards": 1 if name == "whole" else "all", "noise_scale": True}]:
            expected = by_plain_loop(name)
            assert_close(by_engine(group, name, **options), expected, rtol=1e-8, atol=1e-9, check_stride=False)
    assert_close(by_engine(group, "sgd", torch.float32), by_plain_loop("sgd", torch.float32), rtol=1e-4, atol=1e-5)
    return [by_engine(group, name, torch.float32, exact=True) for name in ("sgd", "adam")]


@pytest.mark.slow
def test_they_train_as_in_a_plain_loop_and_exact_runs_have_the_same_bits():
    first, *others = [on_ranks(every_layout, hosts)[-1] for hosts in (1, 3, (1, 1))]
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


def save_both(group, folder):
    for dtype in (torch.float32, torch.float64):
        by_engine(group, "adam", dtype, save=folder / str(dtype), exact=True)


def test_shards_of_a_checkpoint_resume_on_one_worker(tmp_path):
    on_ranks(save_both, 2, tmp_path)
    for dtype in (torch.float32, torch.float64):
        resumed = by_engine(None, "adam", dtype, load=tmp_path / str(dtype), exact=True)
        assert_close(resumed, by_engine(None, "adam", dtype, exact=True), rtol=0, atol=0)


def edited_and_inspected(group):
    """The forward pass keeps `mix` on the unit circle, and the loop reads the gradient."""

    def loss(model, batch):
        model.mix.data = model.mix.data / model.mix.data.abs()
        return summed_loss(model, batch)

    expected = for_plain_loop(torch.float64)
    plain(expected, OPTIMIZERS["sgd"](expected), dataset(), TRACE, loss, clip=0.5)
    model = Spectral(torch.float64)
    with Engine(model, OPTIMIZERS["sgd"](model), TRACE, group=group, **OPTIONS | {"clip_norm": None}) as engine:
        for step in engine.steps(dataset(), shuffle=False):
            for batch in step:
                engine.backward(loss(model, batch), len(batch[0]))
            if engine.reduce():
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            engine.update()
    assert_close(weights(model), weights(expected))


def test_edits_to_them_and_to_their_gradients_count():
    on_ranks(edited_and_inspected, 2)


def with_replicas(group):
    """On a complete graph, with the same rate, one local step and a mean of the replicas is a synchronous step."""
    expected = for_plain_loop(torch.float64)
    plain(expected, torch.optim.SGD(expected.parameters(), 0.05), dataset(), [12] * 4)
    diloco = {"every": 1, "after": "0 steps", "outer_momentum": 0}
    for backend in (Gossip(topology="complete", overlap=False), AllReduce(diloco=diloco)):
        model = Spectral(torch.float64)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with Engine(model, optimizer, [12] * 4, backend=backend, group=group.sibling()) as engine:
            train(engine, model, dataset())
            with engine.consensus():
                assert_close(model.state_dict(), expected.state_dict())


def test_gossip_and_diloco_average_both_parts():
    on_ranks(with_replicas, 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_trainer_writes_them_to_model_files(tmp_path, dtype):
    model = Spectral(dtype)
    with Engine(model, OPTIMIZERS["adam"](model), TRACE, **OPTIONS) as engine:
        data = dataset(dtype)
        Trainer(
            engine, "cross-entropy", data, data, output=tmp_path, shuffle=False, callbacks=[EMA("20 samples")]
        ).fit()
    stored = load_file(tmp_path / "model.safetensors")["modes"]
    assert_close(
        stored if dtype == torch.float32 else torch.view_as_complex(stored), by_plain_loop("adam", dtype)[0]["modes"]
    )
    assert load_file(tmp_path / "ema.safetensors")["modes"].shape == stored.shape


def test_sixteen_bit_state_needs_them_exempt():
    options = {"state_dtype": "bf16", "parameter_dtype": "bf16"}
    with pytest.raises(InputError, match=r"'mix' .* is complex.* `keep_fp32`"):
        by_engine(None, "sgd", torch.float32, **options)
    exempt = by_engine(None, "sgd", torch.float32, keep_fp32=["modes", "mix", "phase"], **options)
    assert_close(exempt[0], by_plain_loop("sgd", torch.float32)[0], rtol=0.02, atol=0.02)


def test_what_cannot_hold_them_is_refused():
    with pytest.raises(InputError, match="FSDP cannot shard"):
        by_engine(None, "sgd", model_shards="all")
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, dtype=torch.complex128))
    with pytest.raises(InputError, match=r"'1.weight' .* is torch.complex128"):
        Engine(model, torch.optim.SGD(model.parameters()), 4)
