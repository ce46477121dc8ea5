"""Recover from running out of memory in a step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vbtrain.devices.base import is_out_of_memory
from vbtrain.dtypes import dtype_name
from vbtrain.engine.engine import Engine
from vbtrain.engine.step import Step
from vbtrain.errors import FROM_ANY_RANK, Abandoned, TrainingError
from vbtrain.params.blocks import recomputes
from vbtrain.trainer.callback import BuiltinCallback, RunState

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class OutOfMemoryRetry(BuiltinCallback):
    """A worker that runs out of memory halves its micro-batches, and all redo the step with the same samples."""

    def __init__(self, run: RunState) -> None:
        self._run = run

    @contextmanager
    def around_step(self, trainer: "Trainer", step: Step) -> Iterator[None]:
        engine = trainer.engine
        try:
            yield
        except Abandoned:
            engine.abandon()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            engine.abandon()
            smaller = engine.halve_micro_batches()
            if smaller:
                self._run.findings.refuse_cut(f"step {step.number:,} does not fit in memory without being split")
            _require_retry_allowed(step, smaller, engine)
            log.warning(
                f"Worker {engine.rank} ran out of memory; its micro-batches are now at most {smaller}.",
                extra=FROM_ANY_RANK,
            )


def next_to_try(engine: Engine) -> str:
    """Return advice that names the cheapest memory-saving setting that is not in use yet."""
    untried = {
        "`precision: bf16`": dtype_name(engine.options.precision) == "fp32",
        "`model.recompute: true`": not recomputes(engine.model),
        "`model.shards: all`": engine.workers > 1
        and not (engine.state.weights.shards_model and engine.state.weights.reducer.shards == engine.workers),
        "more workers with `model.shards: all`, or `model.lora`": True,
    }
    return f"Try {next(filter(untried.get, untried))} next. `--dry-run` estimates the memory."


def _require_retry_allowed(step: Step, smaller: int, engine: Engine) -> None:
    """Raise a TrainingError if the step cannot be retried with micro-batches of the size `smaller`."""
    if not smaller:
        raise TrainingError(f"Out of memory in step {step.number}, with one sample. {next_to_try(engine)}")
    if engine.options.exact:
        raise TrainingError(
            f"Out of memory in step {step.number}. Smaller micro-batches would change the bits of an exact run, "
            f"so it stops here. To go on, resume with batch.micro={smaller}."
        )
