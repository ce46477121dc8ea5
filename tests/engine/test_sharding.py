"""Shards, precision and wire types."""

import pytest
import torch
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.oracle import TRACE, adamw, dataset, network, plain, summed_loss, train, weights
from vbtrain import Engine, InputError
from vbtrain.checkpoint.manifest import read_manifest
from vbtrain.checkpoint.read import Reader

FLOAT = torch.float32
WIDTH = 12_000  # enough for several buckets


def sharded(group, options, load=None, save=None, until=None):
    model = network(FLOAT, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4)
    options = {"rule": "constant", "micro": 5, "clip_norm": 2.0} | options
    with Engine(model, optimizer, TRACE, group=group.sibling(), **options) as engine:
        if load:
            engine.load(load)
        train(engine, model, dataset(FLOAT), until=until)
        if save:
            engine.save(save)
        moments = [state["exp_avg"] for state in engine.state.optimizers.parts[0].state.values()]
    return weights(model), sum(moment.nbytes for moment in moments)


def every_layout(group, options):
    return {shards: sharded(group, options | {"shards": shards}) for shards in range(1, 5) if group.size % shards == 0}


LAYOUTS = [1, 2, 3, 4, (2, 2), (1, 3), (1, 1)]


@pytest.mark.parametrize("hosts", LAYOUTS)
def test_every_layout_matches_torch_adamw_and_splits_the_state(hosts):
    model = network(FLOAT, WIDTH)
    expected = plain(model, torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4), dataset(FLOAT), TRACE, clip=2.0)
    for layouts in on_ranks(every_layout, hosts, {}):
        for shards, (found, moment_bytes) in layouts.items():
            assert_close(found, expected, rtol=0, atol=1e-6)
            assert moment_bytes <= 1.05 * expected.nbytes / shards


@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16", "state_dtype": "bf16", "parameter_dtype": "bf16", "keep_fp32": ["bias"]}]
)
def test_exact_mode_has_one_result_in_every_layout_and_across_resharding(tmp_path, options):
    options = options | {"exact": True, "rule": "adascale"}
    results = [
        found
        for hosts in LAYOUTS
        for layouts in on_ranks(every_layout, hosts, options)
        for found, _ in layouts.values()
    ]
    options["shards"] = "all"
    on_ranks(sharded, 4, options, None, tmp_path / "four", 3)
    for workers in (3, 1):
        results += [
            found for found, _ in on_ranks(sharded, workers, options, tmp_path / "four", tmp_path / str(workers))
        ]
    assert all(found.equal(results[0]) for found in results)
    assert len(list((tmp_path / "four").glob("part-*"))) == 4
    assert_close(*(dict(Reader(read_manifest(tmp_path / name))) for name in ("3", "1")), rtol=0, atol=0)


def tiny_updates(group, keep):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    options = {"precision": "bf16", "parameter_dtype": "bfloat16", "shards": "all", "keep_fp32": keep}
    engine = Engine(model, torch.optim.SGD(model.parameters(), 1e-4), 4, stop=300, group=group.sibling(), **options)
    values = []
    for step in engine.steps(torch.ones(4, 1)):
        for batch in step:
            output = model(batch)
            assert output.dtype == torch.bfloat16
            engine.backward(output.sum(), count=len(batch))
        engine.update()
        values.append(model.weight.item())
    return values[0], values[-1]


@pytest.mark.slow
def test_updates_too_small_for_bf16_add_up():
    assert on_ranks(tiny_updates, (1, 1), []) == [(1.0, torch.tensor(0.97).bfloat16().item())] * 2
    assert on_ranks(tiny_updates, (1, 1), ["weight"]) == [pytest.approx((0.9999, 0.97), rel=1e-5)] * 2


def overflow_in_step_two(group):
    model = network(FLOAT)
    engine = Engine(model, adamw(model), [8, 4, 8], micro=4, precision="fp16", rule="adascale", group=group)
    engine.state.loss_scale.value = 256.0

    def loss(model, batch):
        return summed_loss(model, batch) * (torch.inf if engine.step == 1 and group.rank == 1 else 1)

    reports = train(engine, model, dataset(FLOAT), loss)
    assert reports[0].noise_scale == reports[1].noise_scale
    return [(report.get("skipped", False), report.loss_scale) for report in reports], weights(model)


def test_one_overflow_skips_the_step_everywhere_and_halves_the_scale_once():
    results = on_ranks(overflow_in_step_two, 4)  # two of the workers are idle in that step
    assert [scales for scales, _ in results] == [[(False, 256), (True, 256), (False, 128)]] * 4
    assert all(found.equal(results[0][1]) and found.isfinite().all() for _, found in results)


def traffic(group, options):
    model = network(FLOAT, WIDTH)
    engine = Engine(model, torch.optim.SGD(model.parameters(), 1e-3), [8] * 3, group=group.sibling(), **options)
    train(engine, model, dataset(FLOAT))
    return engine.state.group.traffic.bytes, weights(model)


@pytest.mark.parametrize(
    "narrow", [{"gradient_dtype": "bf16"}, {"gradient_dtype": "half", "parameter_dtype": "bf16", "shards": 2}]
)
def test_narrow_wires_halve_the_bytes_and_keep_replicas_equal(narrow):
    (wide_bytes, wide), _ = on_ranks(traffic, (1, 1), {})
    (narrow_bytes, first), (_, second) = on_ranks(traffic, (1, 1), narrow)
    assert narrow_bytes / wide_bytes == pytest.approx(0.5, abs=0.02) and first.equal(second)
    assert_close(first, wide, rtol=0.01, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (torch.optim.Adafactor, {"shards": "all"}, "not elementwise"),
        (torch.optim.LBFGS, {}, "closure"),
        (torch.optim.Adam, {"rule": "linear-momentum"}, "for SGD"),
        (torch.optim.SGD, {"rule": "adam"}, "for Adam"),
        (torch.optim.SGD, {"exact": True, "gradient_dtype": "bf16"}, "exact"),
        (torch.optim.SGD, {"shards": 2}, "do not divide"),
        (torch.optim.SGD, {"keep_fp32": ["nothing"]}, "matches no parameter"),
        (torch.optim.SGD, {"precision": "fp8"}, "floating-point type"),
    ],
)
def test_refusals(kind, options, message):
    model = network(FLOAT)
    with pytest.raises(InputError, match=message):
        Engine(model, kind(model.parameters()), 8, **options)


def large_sums(group):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    options = {"micro": 100_000, "gradient_dtype": "fp16", "group": group}
    engine = Engine(model, torch.optim.SGD(model.parameters(), 1.0), [200_000], **options)
    train(engine, model, torch.utils.data.TensorDataset(torch.ones(9, 1)), lambda model, batch: model(batch[0]).sum())
    return model.weight.item()


def test_an_fp16_wire_carries_the_sums_of_a_large_batch():
    assert on_ranks(large_sums, (1, 1)) == pytest.approx([-1, -1], rel=1e-3)
