"""What vbtrain logs, also in a rank's own process."""

import logging
from contextlib import contextmanager


@contextmanager
def warnings_heard():
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("vbtrain").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("vbtrain").removeHandler(handler)
