"""A worker that runs out of memory halves its micro-batches, and all redo the step with the same samples."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vbtrain.engine.step import Step
from vbtrain.errors import OWN_NEWS, TrainingError
from vbtrain.trainer.callback import BuiltinCallback

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class OutOfMemoryRetry(BuiltinCallback):
    @contextmanager
    def around_step(self, trainer: "Trainer", step: Step) -> Iterator[None]:
        engine = trainer.engine
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not engine.state.device.is_out_of_memory(error):
                raise
            engine.abandon()
            _check(step, smaller := engine.halve_micro_batches(), engine.options.exact)
            log.warning(
                f"Worker {engine.rank} ran out of memory; its micro-batches are now at most {smaller}.", extra=OWN_NEWS
            )


def _check(step: Step, smaller: int, exact: bool) -> None:
    if not smaller:
        raise TrainingError(f"Out of memory in step {step.number}, with one sample. Use a smaller model or shard it.")
    if exact:
        raise TrainingError(
            f"Out of memory in step {step.number}. Smaller micro-batches would change the bits of an exact run, "
            f"so it stops here. To go on, resume with batch.micro={smaller}."
        )
