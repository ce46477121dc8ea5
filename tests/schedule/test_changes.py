"""Test a run's lengths after its settings change, against a reference that uses plain lists of batch sizes."""

import itertools
import json
import random

import pytest
from pytest import approx

from vbtrain.duration import Duration
from vbtrain.options.batch import Batch
from vbtrain.schedule.config import DatasetInfo, ScheduleConfig
from vbtrain.schedule.progress import Progress

SIZE = 50


def draw_source(draw):
    return draw.choice(
        [
            {"size": draw.randint(1, 40)},
            {"per_worker": draw.randint(1, 10)},
            {"steps": [[draw.randint(1, 40), draw.randint(1, 15)] for _ in range(3)], "trace_end": "hold"},
            {"steps": [[draw.randint(1, 40), draw.randint(1, 25)] for _ in range(2)], "trace_end": "stop"},
            {"ramp": {"start": 4, "end": 40, "over": f"{draw.randint(50, 600)} samples"}, "trace_end": "hold"},
            {"sawtooth": {"low": 2, "high": 30, "period": f"{draw.randint(40, 200)} samples"}, "trace_end": "repeat"},
        ]
    )


class Model:
    def __init__(self, epoch_end):
        self.taken, self.keep, self.source = [], epoch_end == "keep", None

    def change(self, source, stop, workers):
        if source != self.source:
            shape = Batch(**source).make(DatasetInfo(SIZE))
            sizes = shape.sizes.tolist() if "per_worker" not in source else []
            ends = {"stop": [], "hold": sizes[-1:] * 9999, "repeat": sizes * 999}
            self.rows = sizes + ends[source.get("trace_end", "hold")]
            by_samples = sum(total <= sum(self.taken) for total in itertools.accumulate(self.rows))
            self.row = by_samples if {"ramp", "sawtooth"} & source.keys() else len(self.taken)
        self.source, self.stop, self.workers = source, stop, workers

    def whole_run(self):
        run, rows = list(self.taken), self.rows[self.row :]
        most = self.stop.amount * (SIZE if self.stop.unit == "epochs" else 1)
        for size in itertools.repeat(self.source["per_worker"] * self.workers) if "per_worker" in self.source else rows:
            if (len(run) if self.stop.unit == "steps" else sum(run)) >= most:
                break
            run.append(min(size, SIZE - sum(run) % SIZE) if self.keep else size)
        return run, sum(run) if self.stop.unit == "steps" else min(most, sum(run))

    def step(self):
        """Return the batch size and the schedule's multiplier, or None at the end of the run."""
        run, length = self.whole_run()
        if len(run) == len(self.taken):
            return None
        before, self.row = sum(self.taken), self.row + 1
        self.taken.append(run[len(self.taken)])
        return self.taken[-1], 1 - before / length


@pytest.mark.parametrize("seed", range(150))
def test_random_stops_changes_and_workers(seed):
    draw = random.Random(seed)
    epoch_end = draw.choice(["carry", "keep"])
    model, progress, source, stop = Model(epoch_end), None, draw_source(draw), None
    for launch in itertools.count():
        if draw.random() < 0.6:
            source = draw_source(draw)
        if stop is None or (launch < 5 and draw.random() < 0.4):
            unit, most = draw.choice([("steps", 60), ("samples", 900), ("epochs", 15)])
            stop = Duration(draw.randint(1, most), unit)
        workers, info = draw.randint(1, 4), DatasetInfo.of(SIZE, epoch_end)
        config = ScheduleConfig(Batch(**source).make(info), stop, rule="constant", schedule="linear")
        if progress and draw.random() < 0.5:  # live
            progress.set_workers(workers)
            progress.set_config(config)
        else:
            saved, progress = progress and json.dumps(progress.state_dict()), Progress(config, workers)
            if saved:
                progress.load_state_dict(json.loads(saved))
            progress.bind(info)
        model.change(source, stop, workers)
        for _ in range(draw.randint(1, 12)):
            if (expected := model.step()) is None:
                assert progress.finished and progress.samples == sum(model.taken)
                assert [progress.batch_of(step) for step in range(progress.step)] == model.taken
                return
            assert not progress.finished
            batch = progress.next_batch(0, 1)
            assert (batch, progress.scaling(batch, batch).rate) == approx(expected)
            progress.advance(progress.position.span(batch, None), 1, batch, True)


def test_a_warm_up_and_dropped_epochs_count_what_was_taken():
    def config(size):
        return ScheduleConfig(Batch(size=size).make(info), Duration(2, "epochs"), warmup=Duration(5, "steps"))

    info = DatasetInfo(SIZE, drop=True)
    progress = Progress(config(20))
    progress.bind(info)
    for step in itertools.count():
        if step == 3:
            progress.set_config(config(7))
        if progress.finished:
            break
        batch = progress.next_batch(0, 1)
        progress.advance(progress.position.span(batch, SIZE), 1, batch, True)
    assert [progress.batch_of(each) for each in range(step)] == [20, 20, 20, 7, 7, 7, 7]
    assert progress.lengths.schedule.warmup == 3 * 20 + 2 * 7
