"""Other people's models and optimizers against a plain loop, with an evaluation and a resume in the middle."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lab.processes import on_ranks, rows
from tests.support.oracle import batches
from vbtrain import Engine, Trainer

TRACE = [8, 5, 2, 11, 4, 9]
EVALUATIONS = (2, 4, 6)
MICRO_WITH_STATISTICS = 6  # cuts the batches into 4 + 4, 5, 2, 6 + 5, 4 and 5 + 4
BUFFER_RULES = {"*.min_val": "min", "*.max_val": "max"}


def cases():
    """For each name: a function that makes the model and its optimizer, the data, the loss and `micro`."""
    from tests.support import zoo

    def case(make_model, make_optimizer, data, loss, dtype):
        def make():
            torch.manual_seed(0)
            model = make_model().to(dtype).train()
            return model, make_optimizer(model)

        data = data()
        data.tensors = tuple(each.to(dtype) if each.is_floating_point() else each for each in data.tensors)
        return make, data, loss, MICRO_WITH_STATISTICS if make_model in zoo.WITH_STATISTICS else 3

    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=0.01)

    # Optimizers that normalise a gradient would make much of float32's rounding.
    return {model.__name__: case(model, sgd, *task, torch.float32) for model, task in zoo.MODELS.items()} | {
        name: case(zoo.mlp, make, zoo.images, zoo.classify, torch.float64) for name, make in zoo.OPTIMIZERS.items()
    }


def accumulate(model, batch, loss):
    """Plain gradient accumulation, with the buffers merged as docs/pytorch.md says."""
    parts = math.ceil(len(batch[0]) / MICRO_WITH_STATISTICS)
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    afters, shares = [], []
    for part in zip(*(tensor.tensor_split(parts) for tensor in batch), strict=True):
        for name, buffer in model.named_buffers():
            buffer.data = before[name].clone()
        (loss(model, part)[0] / len(batch[0])).backward()
        afters.append({name: buffer.clone() for name, buffer in model.named_buffers()})
        shares.append(len(part[0]) / len(batch[0]))
    for name, buffer in model.named_buffers():
        values = torch.stack([after[name] for after in afters])
        if name.endswith(("min_val", "max_val")):
            buffer.data = values.amin(0) if name.endswith("min_val") else values.amax(0)
        else:
            mean = sum(share * value.double() for share, value in zip(shares, values, strict=True))
            buffer.data = (mean if buffer.is_floating_point() else mean.round()).to(buffer.dtype)


def plain_loop(make, data, loss, micro):
    model, made = make()
    optimizers, losses = made if isinstance(made, list) else [made], []
    groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]

    def switch(mode):
        for optimizer in optimizers:
            getattr(optimizer, mode, lambda: None)()

    for number, batch in enumerate(batches(data, TRACE), 1):
        switch("train")
        model.zero_grad()
        if micro == MICRO_WITH_STATISTICS:
            accumulate(model, batch, loss)
        else:
            total, count = loss(model, batch)
            (total / count).backward()
        for group, rate in groups:
            group["lr"] = rate * (len(batch[0]) / TRACE[0]) ** 0.5
        for optimizer in optimizers:
            optimizer.step()
        if number in EVALUATIONS:
            switch("eval")
            with torch.no_grad():  # on a copy, or the validation data would move the quantisation's observers
                size = micro if micro == MICRO_WITH_STATISTICS else len(data)
                parts = zip(*(tensor.split(size) for tensor in data.tensors), strict=True)
                totals, counts = zip(*(loss(copy.deepcopy(model).eval(), part) for part in parts), strict=True)
            losses.append(float(sum(totals) / sum(counts)))
    return dict(model.state_dict()), losses


def with_trainer(group, folder):
    for name, (make, data, loss, micro) in cases().items():
        for stop_after in (3, None):
            # In exact mode, the cut depends on `micro` alone and not on the workers.
            options = {"micro": micro, "exact": micro == MICRO_WITH_STATISTICS, "group": group and group.sibling()}
            options |= {"buffers": BUFFER_RULES} if name == "quantised" else {}
            with Engine(*make(), TRACE, **options) as engine:
                options = {"shuffle": False, "eval": {"every": 2}, "stop_after": stop_after}
                Trainer(engine, loss, data, data, folder / name, **options).fit()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.slow
def test_the_zoo(tmp_path, workers):
    if workers == 1:
        with_trainer(None, tmp_path)
    else:
        on_ranks(with_trainer, workers, tmp_path)
    failures = {}
    for name, case in cases().items():
        state, losses = plain_loop(*case)
        try:
            assert_close(load_file(tmp_path / name / "model.safetensors"), state, rtol=1e-4, atol=1e-5)
            assert [row["val_loss"] for row in rows(tmp_path / name, "eval")] == pytest.approx(losses, rel=1e-4)
            assert any(not each.equal(state[key]) for key, each in case[0]()[0].state_dict().items())
        except AssertionError as error:
            failures[name] = str(error)
    assert not failures
