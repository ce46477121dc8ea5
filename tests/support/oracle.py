"""Plain PyTorch on one big batch, with the rules written out afresh from their formulas."""

import math

import torch
from torch import nn
from torch.utils.data import TensorDataset

import vbtrain

RULES = ("constant", "linear", "root", "linear-momentum", "adascale", "adam")
TRACE, MICRO, SIZE = [12, 7, 1, 13, 70, 2, 24], 6, 50
SCHEDULE = {"schedule": "cosine", "warmup": "20 samples", "clip_norm": 0.8, "clock": "samples"}  # of `by_formula`


def dataset(dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    return TensorDataset(
        torch.randn(SIZE, 5, generator=generator).to(dtype), torch.randint(3, (SIZE,), generator=generator)
    )


def network(dtype=torch.float64, width=300):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3)).to(dtype)


def sgd(model):
    weights, biases = [model[0].weight, model[2].weight], [model[0].bias, model[2].bias]
    return torch.optim.SGD(
        [{"params": weights}, {"params": biases, "weight_decay": 0, "lr": 0.02}], 0.01, 0.9, weight_decay=0.1
    )


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)


def summed_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def train(engine, model, data, loss=summed_loss, until=None, **options):
    """The library's loop. Returns the reports of the steps that committed."""
    reports = []
    for step in engine.steps(data, **{"shuffle": False} | options):
        for batch in step:
            engine.backward(loss(model, batch), count=len(batch[0]))
        reports.append(engine.update())
        if engine.step == until:
            break
    return [report for report in reports if report.committed]


def weights(model):
    return torch.cat([parameter.detach().reshape(-1) for parameter in model.parameters()])


def batches(data, trace):
    start = 0
    for size in trace:
        yield data[torch.arange(start, start + size) % len(data)]
        start += size


def plain(model, optimizer, data, trace, loss=summed_loss, clip=None):
    """No rule and no schedule."""
    for batch in batches(data, trace):
        optimizer.zero_grad()
        (loss(model, batch) / len(batch[0])).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return weights(model)


def with_engine(group, rule):
    model = network()
    optimizer = (adamw if rule == "adam" else sgd)(model)
    with vbtrain.Engine(model, optimizer, TRACE, micro=MICRO, rule=rule, group=group, **SCHEDULE) as engine:
        return [report.lr for report in train(engine, model, dataset())], weights(model)


def by_formula(rule, workers):
    model, seen, rates = network(), 0, []
    groups = (adamw if rule == "adam" else sgd)(model).param_groups
    first, second, products, averages = {}, {}, [1.0, 1.0], [0.0, 0.0, 0.0]
    for batch in batches(dataset(), TRACE):
        size = len(batch[0])
        scale = size / TRACE[0]
        schedule = min(1, (seen + size) / 20) * (1 + math.cos(math.pi * max(0, seen - 20) / (sum(TRACE) - 20))) / 2
        gain = _gain(model, batch, workers, averages) if rule == "adascale" else None
        factor = {"constant": 1, "linear": scale, "linear-momentum": 1, "adascale": gain}.get(rule, math.sqrt(scale))
        model.zero_grad()
        (summed_loss(model, batch) / size).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        betas = (0.9**scale, 0.999**scale)
        products = [product * beta for product, beta in zip(products, betas, strict=True)]
        weight = scale if rule == "linear-momentum" else 1
        with torch.no_grad():
            for group in groups:
                rate, decay = group["lr"] * schedule * factor, group["weight_decay"]
                for p in group["params"]:
                    if rule == "adam":
                        first[p] = betas[0] * first.get(p, 0) + (1 - betas[0]) * p.grad
                        second[p] = betas[1] * second.get(p, 0) + (1 - betas[1]) * p.grad**2
                        root = (second[p] / (1 - products[1])).sqrt() + 1e-8 / math.sqrt(scale)
                        p -= rate * (decay * p + first[p] / (1 - products[0]) / root)
                    else:
                        first[p] = 0.9 * first.get(p, 0) + weight * (p.grad + decay * p)
                        p -= rate * first[p]
        rates.append(groups[0]["lr"] * schedule * factor * weight)
        seen += size
    return rates, weights(model)


def _gain(model, batch, workers, averages):
    def square(inputs, targets):
        gradients = torch.autograd.grad(summed_loss(model, (inputs, targets)) / len(inputs), list(model.parameters()))
        return sum(float(gradient.square().sum()) for gradient in gradients)

    size, needed = len(batch[0]), math.ceil(len(batch[0]) / MICRO)
    parts = max(needed, min(math.ceil(max(needed, 2) / workers) * workers, size // 2))
    if parts > 1:
        pieces = zip(batch[0].tensor_split(parts), batch[1].tensor_split(parts), strict=True)
        variance = (sum(len(x) * square(x, y) for x, y in pieces) - size * square(*batch)) / (parts - 1)
        keep = 1 - size / TRACE[0] / 1000
        for index, value in enumerate((variance, square(*batch) - variance / size, 1)):
            averages[index] = keep * averages[index] + (1 - keep) * value
    variance, signal = (max(value / averages[2], 0) for value in averages[:2])
    return (variance / TRACE[0] + signal) / (variance / size + signal)


def check_every_rule(group, workers):
    for rule in RULES:
        torch.testing.assert_close(
            with_engine(group, rule),
            by_formula(rule, workers),
            rtol=1e-9,
            atol=1e-10,
            msg=lambda m, rule=rule: f"{rule}: {m}",
        )


if __name__ == "__main__":  # under torchrun
    check_every_rule(None, 3)
    print("every rule matches")
