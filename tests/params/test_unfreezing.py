"""Parameters that are frozen and unfrozen while a run trains."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import prune
from torch.testing import assert_close

from lab.processes import on_ranks, summary
from tests.support import faulty
from tests.support.oracle import TRACE, batches, dataset, network, summed_loss, train, weights
from vbtrain import Engine, Gossip


def make(added, dtype=torch.float64):
    model = network(dtype)
    model[0].requires_grad_(False)
    return model, torch.optim.AdamW((model[2] if added else model).parameters(), 0.01, weight_decay=0.1)


def change(model, optimizer, number, added):
    if number == 3:
        model[0].requires_grad_(True)
        if added:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.003})
    if number == 4:
        model[2].bias.requires_grad_(False)


def plain_loop(added):
    model, optimizer = make(added)
    for number, batch in enumerate(batches(dataset(), TRACE), 1):
        change(model, optimizer, number, added)
        optimizer.zero_grad()
        (summed_loss(model, batch) / len(batch[0])).backward()
        optimizer.step()
    return weights(model)


def engine_loop(group, added, path, dtype=torch.float64, backend=lambda: None, **options):
    """It is resumed after step 5, by a program that does not make the earlier changes again."""
    for resumed in (False, True):
        model, optimizer = make(added, dtype)
        options |= {"micro": 6, "rule": "constant", "backend": backend(), "group": group.sibling()}
        with Engine(model, optimizer, TRACE, **options) as engine:
            if resumed:
                engine.load(path)
            for step in engine.steps(dataset(dtype), shuffle=False):
                if len(optimizer.param_groups) == 1 or step.number != 3:
                    change(model, optimizer, step.number, added)
                for batch in step:
                    engine.backward(summed_loss(model, batch), len(batch[0]))
                assert engine.update().committed or options.get("exact")
                if engine.step == 5:
                    break
            engine.save(path)
    return weights(model)


def every_way(group, path):
    for added in (False, True):
        for options in ({}, {"shards": 1}, {"shards": "all"}):
            assert_close(engine_loop(group, added, path, **options), plain_loop(added))
    narrow = {"parameter_dtype": "bf16", "state_dtype": "bf16"}
    return engine_loop(group, False, path, torch.float32, exact=True, shards="all", clip_norm=0.5, **narrow)


def test_as_in_plain_pytorch_with_a_resume_and_the_same_bits_on_any_workers(tmp_path):
    first, *others = (on_ranks(every_way, hosts, tmp_path / "saved")[-1] for hosts in (1, 3, (1, 1)))
    assert all(first.equal(other) for other in others)


def gossiping(group, path):
    return engine_loop(group, False, path, backend=lambda: Gossip("choco"))


def test_under_gossip(tmp_path):
    assert_close(on_ranks(gossiping, 1, tmp_path / "saved")[0], plain_loop(False))
    for found in on_ranks(gossiping, 2, tmp_path / "saved"):
        assert (found - weights(network()))[:1500].abs().mean() > 0.005


def unfrozen_by_the_loss(group):
    """Only the first worker has a micro-batch in step 3."""
    model, optimizer = make(False)
    with Engine(model, optimizer, TRACE, micro=6, rule="constant", group=group) as engine:

        def loss(model, batch):
            change(model, optimizer, engine.step + 1, False)
            return summed_loss(model, batch)

        train(engine, model, dataset(), loss)
    return weights(model)


def test_within_a_forward_pass_that_only_one_worker_runs():
    assert_close(on_ranks(unfrozen_by_the_loss, 2), [plain_loop(False)] * 2)


THAWING = """
from tests.support import faulty

def model():
    made = faulty.model()
    made.register_buffer("steps", faulty.torch.zeros(()))
    return made

def loss(model, batch):
    if model.training:
        model[0].requires_grad_(bool(model.steps >= 3))
        model.steps += 1
    return faulty.loss(model, batch)
"""


@pytest.mark.parametrize("backend", ["all-reduce", "dht"])
def test_from_a_config(project, backend):
    project.write(THAWING, "own.py")
    model = {"name": "own.py:model", "freeze": "0", "buffers": {"steps": "first"}}
    project.write(faulty.CONFIG | {"exact": True, "loss": "own.py:loss", "model": model})
    assert "67 parameters, 27 of them trainable" in project.run("frozen", "workers=1", "--stop-after", 3).stderr
    project.run("run", f"sync.backend={backend}")
    before, after = (load_file(project / name / "model.safetensors")["0.weight"] for name in ("frozen", "run"))
    project.vbtrain("resume", "frozen")
    assert (before != after).all() and summary(project / "frozen")["weights_sha256"] == summary(project / "run")[
        "weights_sha256"
    ]


def prune_and_freeze_statistics(group, path, resume):
    def make():
        model = network().insert(1, torch.nn.BatchNorm1d(300).double())
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    for resumed in (False, True)[: 1 + resume]:
        model, optimizer = make()
        if resumed:
            prune.identity(model[0], "weight")
        with Engine(
            model, optimizer, [12, 7] * 3, micro=4, exact=True, rule="adam", clip_norm=0.1, group=group.sibling()
        ) as engine:
            if resumed:
                engine.load(path)
            else:
                train(engine, model, dataset(), until=2)
                prune.l1_unstructured(model[0], "weight", 0.5)
                model[1].eval()
                if resume:
                    engine.save(path)
            train(engine, model, dataset(), until=3 if resume and not resumed else None)
    return dict(model.state_dict())


def test_pruning_and_a_frozen_batch_norm_are_resumed_to_the_same_bits(tmp_path):
    unbroken = on_ranks(prune_and_freeze_statistics, 1, tmp_path / "saved", False)[0]
    assert_close(on_ranks(prune_and_freeze_statistics, 2, tmp_path / "saved", True)[1], unbroken, rtol=0, atol=0)
    assert unbroken["1.num_batches_tracked"] == 2 and unbroken["0.weight_mask"].mean() == 0.5
