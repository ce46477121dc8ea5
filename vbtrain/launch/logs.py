"""Sends the package's log records to whatever shows events to the user."""

import logging

from vbtrain.run.job import Emit


class _Forward(logging.Handler):
    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self._emit = emit

    def emit(self, record: logging.LogRecord) -> None:
        self._emit("warning" if record.levelno >= logging.WARNING else "note", record.getMessage())


def forward_logs(emit: Emit, audible: bool = True) -> None:
    """Workers all say the same, so only the first is `audible`."""
    logger = logging.getLogger("vbtrain")
    logger.handlers, logger.propagate = [_Forward(emit)], False
    logger.setLevel(logging.INFO if audible else logging.ERROR)
