"""Wait for gloo on another thread, so that the wait can be given up.

If a peer closes its connection at the wrong moment, gloo forgets a pending send, and its wait lasts until the timeout.
"""

import queue
import threading
from collections.abc import Callable

from vbtrain.errors import PeerLost


class Waiter:
    """Runs one communicator's waits in turn, on a thread that may be left behind."""

    def __init__(self) -> None:
        self._waits: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._is_closed = False
        threading.Thread(target=self._serve, name="vbtrain-waiter", daemon=True).start()

    def run(self, wait: Callable[[], None]) -> None:
        """Call `wait`, and return when it does. Raise its error, or PeerLost once this waiter is closed."""
        with self._turn:
            if self._is_closed:
                raise PeerLost("The communicator is closed.")
            self._waits.put(wait)
            if error := self._outcomes.get():
                raise error

    def _serve(self) -> None:
        while wait := self._waits.get():
            try:
                wait()
            except Exception as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)

    def close(self) -> None:
        """End the wait that is under way, and the thread as soon as gloo lets it go. Any thread may call this."""
        self._is_closed = True
        self._outcomes.put(PeerLost("Another worker has been lost."))
        self._waits.put(None)
