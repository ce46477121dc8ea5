import json
import math

import numpy as np
import pytest
from pytest import approx

from vbtrain.duration import Duration
from vbtrain.errors import InputError
from vbtrain.schedule import shapes
from vbtrain.schedule.adaptive import Adaptive, Pace, goodput, step_seconds
from vbtrain.schedule.config import DatasetInfo, ScheduleConfig
from vbtrain.schedule.noise import Noise, estimate
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.rules import Schedule, apply_rule
from vbtrain.schedule.trace import Trace

D = Duration.parse
GAMMA = [(1, 2), (3, 0), (-1, 2), (1, 4)]


def progress_of(batches, size=100, drop=False, tokens=None, **options):
    progress = Progress(ScheduleConfig(batches, **options))
    progress.bind(DatasetInfo(size, drop, tokens))
    return progress


def walk(progress):
    rates = []
    while not progress.finished:
        batch = progress.next_batch(0, 1)
        rates.append(progress.scaling(batch, batch).effective_rate)
        progress.advance(progress.position.span(batch, progress.drop_at), 1, batch, True)
    return rates


def estimates(gradients, sizes):
    gradients, sizes = np.array(gradients, float), np.array(sizes)
    mean = sizes @ gradients / sizes.sum()
    return estimate(sizes @ (gradients**2).sum(1), mean @ mean, sizes.sum(), len(sizes))


def test_golden_rates():
    def rates(rule):
        return [0.1 * apply_rule(rule, batch / 256, 1, 1).effective_rate for batch in (32, 96, 256, 1024)]

    assert rates("linear") == rates("linear-momentum") == approx([0.0125, 0.0375, 0.1, 0.4])
    assert rates("root") == approx([0.0353553390593, 0.0612372435696, 0.1, 0.2], rel=1e-11)


def test_golden_adascale():
    progress = progress_of(Trace.constant(32), rule="adascale")
    for gradients, sizes, variance, signal, gain, clock in [
        (GAMMA, [32] * 4, 170.666666667, 3.66666666667, 1.8, 1.8),
        ([(2, 0), (0, 1)], [32, 32], 140.404094348, 2.44281263907, 1.47314872582, 3.27314872582),
        ([(1, 1)], [32], 140.404094348, 2.44281263907, 1, 4.27314872582),
        ([(1, 1)], [16], 140.404094348, 2.44281263907, 0.608878486135, 4.88202721196),
        (GAMMA, [32, 32, 32, 8], 137.189504336, 2.32360479003, 1.81478407156, 6.69681128352),
    ]:
        batch = sum(sizes)
        if len(sizes) > 1:
            progress.observe_noise(*estimates(gradients, sizes), batch, batch)
        progress.advance(range(batch), len(sizes), batch, True)
        found = (
            progress.noise.variance,
            progress.noise.signal,
            progress.gain(batch, batch),
            progress.schedule_position,
        )
        assert found == approx((variance, signal, gain, clock), rel=1e-10)


@pytest.mark.parametrize("factor", [1, 0.01])
def test_gain_ignores_the_scale_of_gradients(factor):
    noise = Noise()
    noise.observe(*estimates(np.array(GAMMA) * factor, [32] * 4), 4)
    noise.observe(math.inf, math.nan, 4)
    assert (noise.scale, noise.gain(64, 128), noise.gain(256, 128)) == approx(
        (46.5454545455, 1.26666666667, 0.866666666667)
    )


def test_gain_in_steady_states():
    noise = Noise()
    assert (noise.gain(32, 128), noise.gain(32, 16)) == (1, 0.5)
    noise.observe(*estimates([(1, 2)] * 4, [32] * 4), 4)
    assert noise.gain(32, 128) == 1
    noise = Noise()
    for scale in (2, 2, 2, 8):
        noise.observe(4 * 32, 1, scale)
    assert noise.gain(32, 8 * 32) == approx(10 / 3)


def test_golden_goodput():
    found = [goodput(b, step_seconds(math.ceil(b / 32 / 4), 0.042, 0.02, 2), 200, 32) for b in (32, 128, 512)]
    assert found == approx([687.893728628, 1946.23591514, 967.033434718], rel=1e-10)
    assert Pace(per_sample=1e-4, overhead=0.05).best_batch(2000, 32, 8192) == approx(math.sqrt(2000 * 500), rel=0.05)


def test_cosine_ends_with_the_last_sample():
    rates = walk(progress_of(Trace([10, 10, 30, 50]), rule="constant", schedule="cosine"))
    assert rates == approx([(1 + math.cos(math.pi * seen / 100)) / 2 for seen in (0, 10, 20, 50)])


def test_warm_up_and_milestones_are_counted_through_the_trace():
    options = {
        "rule": "constant",
        "schedule": "step",
        "warmup": D(2),
        "milestones": (D(3), D("1 epoch")),
        "factor": 0.5,
    }
    assert walk(progress_of(Trace([10, 30, 20, 40, 5]), **options)) == [0.25, 1, 1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("stop", "drop", "steps"),
    [
        ("5", False, 5),
        ("2 epochs", False, 7),
        ("2 epochs", True, 6),
        ("0.3 epochs", False, 1),
        ("61 samples", False, 3),
        ("1k tokens", False, 4),
    ],
)
def test_stops(stop, drop, steps):
    assert len(walk(progress_of(Trace.constant(30), drop=drop, tokens=10, stop=D(stop)))) == steps


def test_adascale_stops_on_its_own_clock_and_a_skip_moves_only_the_position():
    progress = progress_of(Trace.constant(40), rule="adascale", reference_batch=10, stop=D("2 epochs"))
    progress.noise.observe(1, 0, 4)  # all noise, so the gain is the whole scale of 4
    progress.advance(range(40), 2, 40, updated=False)
    assert (progress.position.step, progress.updates, progress.schedule_position) == (1, 0, 0)
    assert len(walk(progress)) == 5


def test_state_survives_json():
    first, second = (progress_of(Adaptive(8, 64), stop=D("1000 samples")) for _ in range(2))
    first.observe_noise(30, 1, 8, 8)
    first.advance(range(8), 2, 8, True)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    assert walk(first) == walk(second)
    sizes = [first.batch_of(step) for step in range(first.position.step)]
    assert sizes == sorted(sizes) and sizes[0] == 8 < sizes[-1] <= 60 and max(np.diff(np.log(sizes))) < 0.25


def test_warnings():
    progress = progress_of(Trace([128, 2048]), rule="linear", stop=D(3))
    spike, short = progress.config.warnings(progress.lengths)
    assert "by 16 at batch 2048" in spike and "ends before" in short
    progress = progress_of(Trace([8, 8]), rule="adascale")
    assert "never measured" in progress.config.warnings(progress.lengths, lambda batch: 1)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"batches": Trace([8]), "rule": "adascale", "schedule": "cosine"},
        {"batches": Adaptive(8, 64), "schedule": "cosine", "stop": D(100)},
        {"batches": Trace([8]), "stop": D("9 tokens"), "warmup": D(1)},
        {"batches": Trace([8]), "schedule": "step"},
    ],
)
def test_recipes_that_cannot_work(options):
    with pytest.raises(InputError):
        progress_of(**options)


@pytest.mark.parametrize("text", ["-1", "1.5 steps", "3 epocs", "10 minutes", "soon", "1e99"])
def test_bad_durations(text):
    with pytest.raises(InputError):
        D(text)


def test_shapes():
    data_info = DatasetInfo(100, tokens_per_sample=10)
    assert shapes.ramp(10, 50, D(5), 1, data_info).sizes.tolist() == [10, 20, 30, 40, 50]
    assert shapes.ramp(10, 40, D("1 epoch"), 10, data_info).sizes.tolist() == [10, 20, 20, 40, 40]
    assert shapes.ramp(64, 512, D("72 samples"), 1, data_info).sizes.tolist() == [64, 512]
    assert shapes.doubling(10, 30, D("400 tokens"), data_info).sizes.tolist() == [10] * 4 + [20] * 2 + [30] * 2
    assert shapes.fit(Trace([1, 2], "repeat"), D("7 samples"), data_info).sizes.tolist() == [1, 2, 1, 2, 1]
    halving = Schedule("step", length=120, milestones=(40, 80), factor=0.5)
    assert shapes.in_place_of_decay(halving, 10, 1000).sizes.tolist() == [10] * 4 + [20] * 2 + [40]
    with pytest.raises(InputError, match="more than"):
        shapes.ramp(1, 2, D("1e15 samples"), 1, data_info)
