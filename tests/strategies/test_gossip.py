import math

import numpy as np
import pytest
import torch
from pytest import approx
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.support.oracle import dataset, network, plain, sgd, summed_loss, train, weights
from vbtrain import Engine, Gossip, InputError, Mixer
from vbtrain.strategies.gossip.compressors import make_compressor
from vbtrain.strategies.gossip.topology import Topology

METHODS = [
    ("simple", {}),
    *(
        ("simple", {"topology": name})
        for name in ("torus", "exponential", "directed-exponential", "one-peer", "directed-ring")
    ),
    ("simple", {"topology": [(0, 1), (1, 2), (1, 3)]}),
    ("average", {}),
    *(("choco", {"compressor": name}) for name in ("identity", "sign", "svd")),
    *(("choco", {"compressor": {"name": name, "ratio": 0.3}}) for name in ("top-k", "random-k")),
    ("choco", {"only_large": True}),
    ("deepsqueeze", {"compressor": "identity"}),
    ("power", {}),
    ("power", {"rank": 2, "iterations": 3, "only_large": False}),
    ("power", {"warm_start": False, "shared_randomness": True}),
    ("power", {"sign_vectors": True}),
]
# These stop at a floor that their quantisation sets.
ROUGH = [("deepsqueeze", {}), ("moniqua", {"theta": 1.0})]


@pytest.mark.parametrize(
    ("name", "size", "row", "gap", "rate"),
    [
        ("ring", 2, {0: 1 / 3, 1: 2 / 3}, 0.666666666667, 0.75),
        ("ring", 4, [0, 1, 3], 0.666666666667, 1),
        ("ring", 8, [0, 1, 7], 0.195262145876, 1.30839062865),
        ("ring", 16, [0, 1, 15], 0.0507469783258, 1.44500285363),
        ("torus", 4, {0: 0.2, 1: 0.4, 2: 0.4}, 0.4, 0.833333333333),
        ("torus", 8, {0: 0.2, 1: 0.4, 2: 0.2, 6: 0.2}, 0.4, 1),
        ("torus", 9, [0, 1, 2, 3, 6], 0.6, 1.11111111111),
        ("torus", 16, [0, 1, 3, 4, 12], 0.4, 1),
        ("exponential", 8, [0, 1, 2, 4, 6, 7], 0.666666666667, 1.05132078828),
        ("exponential", 16, [0, 1, 2, 4, 8, 12, 14, 15], 0.5, 1.12838317623),
        ("directed-exponential", 8, [0, 1, 2, 4], 0.5, 1),
        ("directed-exponential", 16, [0, 1, 2, 4, 8], 0.4, 1),
        ("one-peer", 8, [0, 1], 1, 1),
        ([(0, 1), (1, 2)], 3, {0: 2 / 3, 1: 1 / 3}, 1 / 3, 1.5),
    ],
)
def test_golden_topologies(name, size, row, gap, rate):
    topology = Topology(name, size)
    matrix, row = topology.matrices[0], row if isinstance(row, dict) else dict.fromkeys(row, 1 / len(row))
    assert matrix[0] == approx([row.get(column, 0) for column in range(size)])
    assert matrix.sum(0) == approx(1) and matrix.sum(1) == approx(1)
    assert (topology.gap(), topology.fastest_rate()) == approx((gap, rate), rel=1e-10)


def mixed(group, starts, rounds, algorithm, prepare=None, **options):
    x, found = torch.tensor(starts[group.rank], dtype=torch.float64), []
    mixer = Mixer([x], algorithm, group=group.sibling(), **options)
    if prepare:
        prepare(mixer._operators[0][1])
    for _ in range(rounds):
        mixer.mix()
        found.append(x.tolist())
    return np.array(group.gather(found)).swapaxes(0, 1)


def golden_pair(group):
    def check(expected, starts, algorithm, **options):
        assert_close(
            mixed(group, starts, len(expected), algorithm, topology="complete", **options), np.array(expected, float)
        )

    def dither(value):
        return lambda operator: setattr(operator, "dither", lambda turn: torch.tensor([value]))

    def first_axis(operator):
        operator.draw = lambda *_: np.array([1.0, 0.0])

    starts, top = [[4, -2], [1, 3]], {"name": "top-k", "ratio": 0.5}
    check([[[3, -1.25], [2, 2.25]], [[2.5, -0.1875], [2.5, 1.1875]]], starts, "choco", rate=0.5, compressor=top)
    check([[[3.75, -0.75], [1.25, 1.75]], [[3.5, -1], [1.5, 2]]], starts, "deepsqueeze", rate=0.5)
    whole = np.array([[1.0, 2], [3, 4]])
    seconds = np.array([[[0.5, 0], [1.5, 0]], [[0.5, 0.7], [1.5, 2.1]]])
    check([[whole - each, each] for each in seconds.tolist()], [whole, 0 * whole], "power", rate=1, prepare=first_axis)
    check([[[10.25], [9.95]]], [[10], [10.2]], "moniqua", rate=1, prepare=dither(0.4))
    check([[[10], [10.2]]], [[10], [10.2]], "moniqua", rate=1, prepare=dither(0.9))


def golden_ring(group):
    for rate, expected in ((1, [4, 4 / 3, 8 / 3, 4]), (0.5, [4, 2 / 3, 4 / 3, 6])):
        assert mixed(group, [4, 0, 0, 8], 1, "simple", rate=rate)[0] == approx(expected)


def test_golden_mixing():
    on_ranks(golden_pair, 2)
    on_ranks(golden_ring, 4)


def mean_and_consensus(group):
    for algorithm, options in METHODS + ROUGH:
        generator = torch.Generator().manual_seed(group.rank)
        tensors = [torch.rand(shape, generator=generator, dtype=torch.float64) for shape in ((4, 3, 2), (5,), ())]
        mixer, history = Mixer(tensors, algorithm, group=group.sibling(), **options), []
        for rounds in (0, 1, 149):
            for _ in range(rounds):
                mixer.start()
                mixer.wait()
            history.append(
                torch.tensor(group.gather(torch.cat([each.view(-1) for each in tensors]).tolist()), dtype=torch.float64)
            )
        for later in history[1:]:
            assert_close(later.mean(0), history[0].mean(0), msg=f"{algorithm} {options} moved the mean")
        assert not history[1].equal(history[0])
        shrunk = history[2].var(0).sum() / history[0].var(0).sum()
        assert shrunk < (1e-3 if (algorithm, options) in METHODS else 1.5), (algorithm, options, shrunk)


@pytest.mark.slow
def test_every_operator_keeps_the_mean_and_reaches_consensus():
    on_ranks(mean_and_consensus, 4)


def special_cases(group):
    for algorithm, options in METHODS[7:] + ROUGH:
        equal = [[[0.5, -1.25], [3.0, 2.0]]] * 3
        if "random-k" not in str(options):  # whose workers draw different positions
            assert_close(mixed(group, equal, 3, algorithm, **options)[-1], np.array(equal))
    expectation = mixed(group, [[0.0] * 20_000, [0.0] * 20_000, [0.18] * 20_000], 1, "moniqua", rate=1)[0].mean(1)
    assert expectation == approx([0.06] * 3, abs=0.003)

    matrix = torch.ones(4, 5)
    mixer = Mixer([matrix], "power", group=group.sibling())
    for turn in range(100):
        matrix += turn == 5 and group.rank == 0
        mixer.mix()
    assert_close(matrix, torch.full((4, 5), 4 / 3))
    operator = mixer._operators[0][1]
    draws = []
    for rank, peer in ((0, 12), (1, 2), (12, 0)):
        object.__setattr__(operator.context, "rank", rank)
        draws.append(operator.draw(peer, 4, 0).tolist())
    assert draws[0] == draws[2] != draws[1]

    for algorithm, options, expected in [
        ("moniqua", {}, 250),
        ("choco", {}, 125 + 4),
        ("choco", {"compressor": "top-k"}, 80),
        ("choco", {"compressor": "random-k"}, 40),
        ("choco", {"compressor": {"name": "svd", "rank": 2}}, 4 * 2 * 110),
        ("power", {"iterations": 2}, 4 * 110),
        ("simple", {}, 4000),
    ]:
        mixer = Mixer([torch.randn(10, 100) / 100], algorithm, group=group.sibling(), **options)
        mixer.mix()
        assert mixer.bytes_sent == 2 * expected == mixer._operators[0][1].bytes_per_round()


def test_special_cases_and_bytes():
    on_ranks(special_cases, 3)


def test_compressors_match_their_definitions():
    values = np.array([[3, -4, 0], [1, -1, 9]], np.float32)
    left, strengths, right = np.linalg.svd(values)
    for given, expected in [
        ("sign", 3 * np.array([[1, -1, 1], [1, -1, 1]])),
        ({"name": "top-k", "ratio": 0.34}, [[0, -4, 0], [0, 0, 9]]),
        ("svd", strengths[0] * np.outer(left[:, 0], right[0])),
    ]:
        compressor, out = make_compressor(given), np.zeros_like(values)
        compressor.add_decoded(compressor.encode(values, 0), 0, 1.0, out)
        assert out == approx(np.array(expected), abs=1e-5)


TRACE = [12, 7, 1, 13, 2, 30]


def gossiped(group, options, rule="constant", until=None, save=None, load=None):
    model = network()
    with Engine(
        model, sgd(model), TRACE, micro=4, rule=rule, backend=Gossip(**options), group=group.sibling()
    ) as engine:
        if load:
            engine.load(load)
        if engine.step != until:
            train(engine, model, dataset(), until=until)
        if save:
            engine.save(save)
        with engine.consensus() as metrics:
            mean = weights(model)
        return weights(model), mean, metrics["consensus_distance"]


@pytest.mark.parametrize("workers", [1, 3])
def test_sequential_averaging_is_synchronous_sgd_on_any_trace(workers):
    model = network()
    assert_close(
        on_ranks(gossiped, workers, {"algorithm": "average", "overlap": False})[-1][0],
        plain(model, sgd(model), dataset(), TRACE),
    )


@pytest.mark.parametrize(("overlap", "every"), [(True, 1), (False, 1), (True, 2)])
def test_d_psgd_matches_a_simulation(overlap, every):
    models = [network() for _ in range(4)]
    optimizers, matrix, seen, dealt = list(map(sgd, models)), torch.tensor(Topology("ring", 4).matrices[0]), 0, 0

    def mix():
        for model, row in zip(models, matrix @ torch.stack(list(map(weights, models))), strict=True):
            torch.nn.utils.vector_to_parameters(row.clone(), model.parameters())

    for step, size in enumerate(TRACE, 1):
        needed = math.ceil(size / 4)
        count = max(needed, min(math.ceil(needed / 4) * 4, size // 2))
        for model in models:
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
        for number, rows in enumerate((torch.arange(seen, seen + size) % 50).tensor_split(count), dealt):
            (summed_loss(models[number % 4], dataset()[rows]) * 4 / size).backward()
        seen, dealt = seen + size, dealt + count
        if overlap and step % every == 0:
            mix()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = 0.01 * size / 12, 0.02 * size / 12
            optimizer.step()
        if not overlap and step % every == 0:
            mix()
    expected = torch.stack(list(map(weights, models)))
    replicas, means, distances = zip(
        *on_ranks(gossiped, 4, {"overlap": overlap, "every": every, "rate": 1}, "linear"), strict=True
    )
    assert_close(torch.stack(replicas), expected)
    assert_close(means[0], expected.mean(0))
    assert distances[0] == approx(float(expected.var(0, unbiased=False).sum()))


@pytest.mark.parametrize("algorithm", ["choco", "deepsqueeze", "moniqua", "power"])
def test_the_same_workers_resume_to_the_same_bits_and_others_from_the_mean(tmp_path, algorithm):
    options, path = {"algorithm": algorithm}, tmp_path / "saved"
    unbroken = on_ranks(gossiped, 3, options)
    (_, mean, _), *_ = on_ranks(gossiped, 3, options, "constant", 3, path)
    assert_close(on_ranks(gossiped, 3, options, "constant", None, None, path), unbroken, rtol=0, atol=0)
    assert_close(on_ranks(gossiped, 1, options, "constant", 3, None, path)[0][0], mean)


def without_collectives(group):
    model = network()
    engine = Engine(model, sgd(model), TRACE, backend=Gossip("choco"), group=group)
    steps = engine.steps(dataset())
    group.gather = engine.state.strategy.mixer.comm.all_reduce = None
    next(steps)
    engine.state.strategy.mixer._pending_op.wait()  # the round ends before any gradient is computed
    return group.traffic.messages


def test_overlapped_messages_travel_before_the_backward_pass_and_only_to_neighbours():
    assert on_ranks(without_collectives, 4) == [2] * 4


@pytest.mark.parametrize(
    ("gossip", "engine", "message"),
    [
        ({}, {"exact": True}, "replicas differ"),
        ({}, {"shards": "all"}, "cannot shard"),
        ({}, {"precision": "fp16"}, "loss scale"),
        ({}, {"rule": "adascale"}, "AdaScale"),
        ({"algorithm": "choco", "topology": "directed-ring"}, {}, "both ways"),
        ({"algorithm": "simple", "theta": 1}, {}, "no `theta`"),
        ({"algorithm": "choco", "compressor": {"name": "sign", "ratio": 0.1}}, {}, "no `ratio`"),
    ],
)
def test_refusals(gossip, engine, message):
    model = network()
    with pytest.raises(InputError, match=message):
        Engine(model, sgd(model), 8, backend=Gossip(**gossip), **engine)


def test_disconnected_graphs_and_unstable_rates_are_refused():
    with pytest.raises(InputError, match=r"disconnected.*\[2, 3\]"):
        Topology([(0, 1), (2, 3)], 4)
    Topology("ring", 8).require_stable(1.49)
    with pytest.raises(InputError, match=r"below 1\.5"):
        Topology("ring", 8).require_stable(1.5)
