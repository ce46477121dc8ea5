"""Find out which positions of the stream of samples a step has taken, or will take, without training."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vbtrain.checkpoint.manifest import Manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.config.schedule import make_schedule_config
from vbtrain.errors import InputError
from vbtrain.run.check_config import local_workers
from vbtrain.run.job import Job
from vbtrain.schedule.adaptive import Adaptive
from vbtrain.schedule.config import DatasetInfo
from vbtrain.schedule.data_settings import configure, launched_settings
from vbtrain.schedule.order import Positions
from vbtrain.schedule.plan import Position
from vbtrain.schedule.progress import Progress
from vbtrain.sizes import Tokens, sized
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.logs import read_rows


def step_spans(progress: Progress, run_folder: Path | None, step: int) -> Iterator[Positions]:
    """Yield the positions of each step from the first through `step`.

    A run's log has the batches that it has taken, and so does its checkpoint. Later ones follow from the config.
    """
    data_info = progress.data_info
    logged = _logged_batches(run_folder, step) if run_folder else {}
    position = Position()
    for number in range(1, step + 1):
        is_future = number > progress.step  # as seen from the checkpoint
        if is_future:  # the progress knows the position even if `epoch_end` has changed on the way
            position = progress.position
        if number in logged:
            size = logged[number]
        elif is_future or number > progress.history.steps:
            size = _planned_batch(progress, position)
        else:
            size = sized(progress.batch_of(number - 1), progress.config.in_tokens)
        if isinstance(size, Tokens):
            span, _ = data_info.tokens.take(position.offset, size, progress.curriculum.skips)
        else:
            span = position.span(size, progress.drop_at, progress.curriculum.skips)
        yield span
        position = position.after(span, 0)
        if is_future and number < step:
            _advance(progress, span)


def _advance(progress: Progress, span: Positions) -> None:
    """Move the progress past a step, so that a mixture's weights change where they will in the run."""
    weights = progress.curriculum.weights
    counts_tokens = progress.lengths.in_tokens or (weights and weights.unit == "tokens")
    index = progress.data_info.index
    count = int(index.counts(span).sum()) if counts_tokens and index else len(span)
    progress.advance(span, 0, count, True, count if progress.config.in_tokens else 0)


def progress_of(job: Job, dataset: Any, data_info: DatasetInfo, checkpoint: Manifest | None) -> Progress:
    """Return the job's Progress, restored from the checkpoint if there is one."""
    schedule = make_schedule_config(job.config, job.locations, job.trace, data_info)
    progress = Progress(schedule, local_workers(job.config))
    configure(progress.curriculum, launched_settings(dataset, job.config.data.skip))
    if checkpoint:
        reader = Reader(checkpoint)
        batches = {"chosen": reader["batches"].numpy()} if "batches" in reader else {}
        progress.load_state_dict(reader.state["course"] | batches)
    with job.locations.errors_at("batch"):
        progress.bind(data_info)
    return progress


def _logged_batches(run_folder: Path, last_step: int) -> dict[int, int]:
    """Return the samples of each step in a run's log."""
    rows = (row for row in read_rows(RunFolder(run_folder).metrics) if row["kind"] == "train")
    return {row["step"]: row["batch_size"] for row in itertools.takewhile(lambda row: row["step"] <= last_step, rows)}


def _planned_batch(progress: Progress, position: Position) -> int:
    """Return the batch of the step after `position`, which the run has not taken."""
    lengths = progress.lengths
    batches = progress.config.batches
    size = lengths.timeline.size(position.step) if lengths.timeline else None
    seen = progress.tokens if lengths.in_tokens else position.samples
    ended = position.step >= lengths.steps if lengths.steps else seen >= lengths.stop
    if ended or (lengths.timeline and size is None):
        raise InputError(f"The run ends with step {position.step:,}. Choose an earlier --step.")
    if size is None and isinstance(batches, Adaptive) and position.step == 0:
        size = batches.min
    if size is None:
        raise InputError(
            f"This run chooses its batches as it goes, so that of step {position.step + 1:,} is not known yet. "
            "Name the folder of a run that has taken the step."
        )
    return sized(size, progress.config.in_tokens)
