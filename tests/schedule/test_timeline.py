"""Test `epoch_end: keep` against a step-by-step simulation of the run."""

import itertools
import random

import pytest

from vbtrain.duration import Duration
from vbtrain.schedule.config import DatasetInfo, ScheduleConfig
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.trace import Trace


@pytest.mark.parametrize("seed", range(40))
def test_the_lengths_that_are_known_beforehand_are_those_of_the_run(seed):
    draw = random.Random(seed)
    size, end = draw.randint(1, 40), draw.choice(["stop", "hold", "repeat"])
    trace = Trace([draw.randint(1, 30) for _ in range(draw.randint(1, 12))], end)
    stop = Duration(draw.randint(1, 20), draw.choice(["steps", "epochs", "samples"]))
    expected, most = [], stop.amount * (size if stop.unit == "epochs" else 1)
    for step in itertools.count():
        if trace.size(step) is None or (step if stop.unit == "steps" else sum(expected)) >= most:
            break
        expected.append(min(trace.size(step), size - sum(expected) % size))

    progress, taken = Progress(ScheduleConfig(trace, stop, schedule="linear", warmup=Duration(15, "steps"))), []
    progress.bind(DatasetInfo.of(size, "keep"))
    while not progress.finished:
        taken.append(len(span := progress.position.span(progress.next_batch(0, 1), None)))
        progress.advance(span, 1, len(span), True)
    assert taken == expected == [progress.batch_of(step) for step in range(progress.total_steps)]
    assert progress.lengths.schedule.length == (min(most, sum(expected)) if stop.unit != "steps" else sum(expected))
    assert progress.data_info.as_taken(trace).sizes.tolist()[: len(taken)] == taken[: trace.rows]
