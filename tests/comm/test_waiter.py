"""A wait that gloo never ends can be given up."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from vbtrain.comm.waiter import Waiter
from vbtrain.errors import PeerLost


def test_closing_ends_a_wait_that_never_returns():
    waiter, entered, never = Waiter(), threading.Event(), threading.Event()
    with pytest.raises(ZeroDivisionError):
        waiter.run(lambda: 1 / 0)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(waiter.run, lambda: entered.set() or never.wait())
        assert entered.wait(60)
        waiter.close()
        assert isinstance(waiting.exception(60), PeerLost)
    with pytest.raises(PeerLost):
        waiter.run(lambda: None)
    never.set()
