"""Sends the package's log records to whatever shows events to the user."""

import logging

from vbtrain.errors import OWN_NEWS
from vbtrain.run.job import Emit


class _Forward(logging.Handler):
    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


def forward_logs(emit: Emit, is_primary: bool = True) -> None:
    """Workers all say the same, so only the first is `is_primary`."""
    logger, handler = logging.getLogger("vbtrain"), _Forward(emit)
    handler.addFilter(lambda record: is_primary or OWN_NEWS.keys() <= vars(record).keys())
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
