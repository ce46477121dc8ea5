"""Random changes of a mixture, skips, stops and workers, against a model that walks the stream position by position."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest

from lab.processes import on_ranks
from tests.data.test_skips import make_engine
from vbtrain.checkpoint.migrate import migrate_state
from vbtrain.errors import InputError
from vbtrain.schedule.mixture import MixedSource, MixtureHistory, MixtureOrder, WeightSchedule, parse_weight
from vbtrain.schedule.order import derive_seed, permute

SIZES = {"a": 900, "b": 70, "c": 1500, "d": 11}


def sample(name, row):
    return 10_000 * list(SIZES).index(name) + row


class Mixed:
    def __init__(self, weights):
        self.mixed_sources = [
            MixedSource(name, f"#{name}", SIZES[name], parse_weight(w)) for name, w in weights.items()
        ]
        self.samples = [sample(name, row) for name in weights for row in range(SIZES[name])]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]


class Model:
    """Each source is an endless iterator, and each position takes the next sample of one."""

    def __init__(self, seed):
        self.seed, self.position, self.step, self.sources = seed, 0, 0, {}

    def add(self, names):
        for name in names:
            alone = not self.sources and len(names) == 1
            seed = self.seed if alone else derive_seed("source", self.seed, len(self.sources))
            self.sources.setdefault(name, self.epochs(name, seed))

    def epochs(self, name, seed):
        for epoch in itertools.count():
            yield from (sample(name, row) for row in permute(np.arange(SIZES[name]), SIZES[name], seed, epoch).tolist())

    def take_step(self, batch, weights, skip):
        now = {
            name: weight if isinstance(weight, int) else [0, *(w for at, w in weight if at <= self.step)][-1]
            for name, weight in weights.items()
        }
        quotas = {name: 1000 * weight // sum(now.values()) for name, weight in now.items()}
        for name in sorted(now, key=lambda name: -now[name])[: 1000 - sum(quotas.values())]:
            quotas[name] += 1
        names = [name for name in self.sources for _ in range(quotas.get(name, 0))]
        blocks, taken = {}, []
        while len(taken) < batch:
            block, place = divmod(self.position, 1000)
            if block not in blocks:
                blocks[block] = permute(np.arange(1000), 1000, derive_seed("mixture", self.seed), block)
            drawn = next(self.sources[names[blocks[block][place]]])
            if not any(start <= self.position < end for start, end in skip):
                taken.append(drawn)
            self.position += 1
        self.step += 1
        return sorted(taken)


def launch(group, folder, seed, weights, skip, batch, loaders, changes):
    """Take a step for each of `changes`, which is made live during it. Return the samples of each."""
    engine = make_engine(batch, group=group, seed=seed, micro=50, stop=1000)
    engine.state.steering.launch_wins = True  # as under `vbtrain resume`
    if (folder / "saved").exists():
        engine.load(folder / "saved")
    seen = []
    steps = engine.steps(Mixed(weights), skip=skip, loaders=loaders)
    for change, step in zip(changes, steps, strict=False):
        own = []
        for micro_batch in step:
            own += micro_batch.tolist()
            engine.backward(engine.model(micro_batch.float()[:, None]).sum(), count=len(micro_batch))
        order = {key: {"value": value, "config": value} for key, value in change.items()}
        engine.vote({}, {str(step.number): order} if order and engine.rank == 0 else {})
        assert engine.update().committed
        seen.append(sorted(itertools.chain(*engine.state.group.gather(own))))
    steps.close()
    engine.save(folder / "saved")
    return seen


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 14))])
def test_the_samples_are_those_of_a_simple_model(tmp_path, seed):
    rng, model = random.Random(seed), Model(seed)

    def random_weight(lowest):
        if rng.random() < 0.3:
            return [[0, rng.randint(lowest, 9)], [model.step + rng.randint(1, 4), rng.randint(lowest, 9)]]
        return rng.randint(lowest, 9)

    def random_skip():
        starts = [model.position + rng.randrange(400) for _ in range(rng.randint(0, 2))]
        return [[start, start + rng.choice([1, 30, 1200])] for start in starts]

    for _ in range(5):
        names = rng.sample(list(SIZES), rng.randint(1, 4))  # sources come, go and change places
        weights = {name: random_weight(lowest=name == names[0]) for name in names}
        skip, batch = random_skip(), rng.choice([1, 7, 130, 333])
        settings = (tmp_path, seed, dict(weights), skip, batch, rng.choice([0, 1]))
        model.add(names)
        expected, changes = [], []
        for _ in range(rng.randint(1, 6)):
            expected.append(model.take_step(batch, weights, skip))
            changes.append({})
            if rng.random() < 0.3:
                skip = changes[-1]["data.skip"] = random_skip()
            if rng.random() < 0.4 and len(names) > 1:
                number = rng.randrange(len(names))
                weights[names[number]] = random_weight(lowest=number == 0)
                changes[-1][f"data.args.sources.{number}.weight"] = parse_weight(weights[names[number]])
        workers = rng.randint(1, 3)
        seen = on_ranks(launch, workers, *settings, changes)[0] if workers > 1 else launch(None, *settings, changes)
        assert seen == expected


def order_of(history, weights):
    data = Mixed(weights)
    history = history.recognising(data.mixed_sources)
    return lambda positions: [data[i] for i in MixtureOrder(history, data.mixed_sources, 0, True)(positions)]


def test_a_checkpoint_of_the_first_version_goes_on_with_other_weights_and_a_source_in_front():
    identity = {"the data's content": "#a+#c in shares of [800, 200]"}
    state = migrate_state({"identity": identity, "course": {}, "history": {}, "scheduler": None})
    assert state["identity"]["the data's content"] == "#a+#c"
    old = MixtureHistory.from_plain(state["course"]["curriculum"]["mixture"])
    before = order_of(old, {"a": 4, "c": 1})(range(630))
    weights = {"b": 1, "a": 2, "c": 7}
    new = old.recognising(Mixed(weights).mixed_sources).continued(630, {"b": 100, "a": 200, "c": 700})
    after = order_of(new, weights)(range(630, 2000))
    counts = Counter(each for each in before + after if each // 10_000 != 1)
    assert set(counts.values()) == {1} and Counter(each // 10_000 for each in after[-1000:]) == {0: 200, 1: 100, 2: 700}


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([-1, 1], "a number from 0 up"),
        ([True, 1], "a number from 0 up"),
        ([[0.8, 0.2], 1], "pairs of a point"),
        ([[[5, 1], [5, 2]], 1], "must rise"),
        ([[["5 minutes", 1]], 1], "machine's speed"),
        ([[["5 steps", 1]], [["1 epoch", 1]]], "in epochs and in steps"),
        ([0, [[0, 1], [9, 0]]], "add up to 0 after 9 steps"),
        ([1, [[0, 1], ["2k tokens", 5000]]], "under 1/1000 of the sum after 2000 tokens"),
    ],
)
def test_bad_weights_are_refused_before_they_are_due(weights, message):
    with pytest.raises(InputError, match=message):
        WeightSchedule(list(map(parse_weight, weights)))


@pytest.mark.parametrize("sources", [2, 3, 22, 101, 350])
def test_every_share_is_within_a_thousandth_of_its_weight(sources):
    chance = random.Random(sources)
    for weights in ([1.0] * sources, [chance.uniform(1, 2) for _ in range(sources)]):
        quotas = WeightSchedule(weights).quotas(0)
        assert sum(quotas) == 1000
        assert all(abs(quota - 1000 * each / sum(weights)) <= 1 for quota, each in zip(quotas, weights, strict=True))
