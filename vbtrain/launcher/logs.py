"""Send the package's log records to the display, as events."""

import logging

from vbtrain.errors import FROM_ANY_RANK
from vbtrain.run.job import Emit


class _Forward(logging.Handler):
    """This handler emits each record as a 'warning' or 'note' event."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


def forward_logs(emit: Emit, is_primary: bool = True) -> None:
    """Send the records of the `vbtrain` logger to `emit`.

    All workers log the same messages, so a worker that is not the primary one forwards only the records that are marked
    as specific to it.
    """
    logger = logging.getLogger("vbtrain")
    handler = _Forward(emit)
    handler.addFilter(lambda record: is_primary or FROM_ANY_RANK.keys() <= vars(record).keys())
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
