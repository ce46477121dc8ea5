"""Send requests to the child process that runs service.py.

obstore hangs in any process whose parent used it before the fork. Launchers fork their workers, and workers their
data loaders, so none of them may use it. The child ends when its input is closed, so it never outlives this process.
"""

import itertools
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Message = dict[str, Any]

_SILENT_SECONDS = 900.0  # the service's own timeouts end every request sooner
_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "STORAGE_", "AZURE_")


class _Service:
    """One child process. Requests and replies are lines of JSON, which carry a number so that they may overlap."""

    def __init__(self, settings: dict[str, str]) -> None:
        self.settings = settings
        self.ended = False
        self._numbers = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Message]] = {}
        self._sending = threading.Lock()
        their_input, self._input = os.pipe()
        self._output, their_output = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("service.py"))],
            stdin=their_input,
            stdout=their_output,
            start_new_session=True,  # a Ctrl-C must not end the upload of the checkpoint that it causes
        )
        os.close(their_input)
        os.close(their_output)
        threading.Thread(target=self._receive, name="vbtrain-bucket", daemon=True).start()

    def _receive(self) -> None:
        with open(self._output, "rb", closefd=False) as lines, suppress(ValueError):
            for line in lines:
                message = json.loads(line)
                if replies := self._waiting.get(message["number"]):
                    replies.put(message)
        self.ended = True
        self.close()
        for replies in list(self._waiting.values()):
            replies.put({"error": "unavailable", "detail": "the process that talks to it has ended"})
        os.close(self._output)
        self._process.wait()

    def call(self, request: Message, progress: Callable[[int], None] | None) -> Message:
        number = next(self._numbers)
        replies = self._waiting[number] = queue.SimpleQueue[Message]()
        try:
            with self._sending, open(self._input, "wb", closefd=False) as pipe:
                pipe.write(json.dumps(request | {"number": number}).encode() + b"\n")
            while "progress" in (reply := replies.get(timeout=_SILENT_SECONDS)):
                if progress:
                    progress(reply["progress"])
            return reply
        except (OSError, ValueError, queue.Empty):
            return {"error": "unavailable", "detail": "the process that talks to it does not answer"}
        finally:
            del self._waiting[number]

    def close(self, after_fork: bool = False) -> None:
        """Close the child's input, which ends it. A forked copy of this process only drops its share of the pipe."""
        if after_fork:
            self._sending = threading.Lock()
        with self._sending:
            if self._input >= 0:
                os.close(self._input)
                self._input = -1


_service: _Service | None = None
_starting = threading.Lock()


def call(request: Message, progress: Callable[[int], None] | None = None) -> Message:
    """Send a request and return its reply. The child is started anew if the store's variables have changed."""
    global _service
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    with _starting:
        if _service is None or _service.ended or _service.settings != settings:
            if _service:
                _service.close()
            _service = _Service(settings)
        service = _service
    return service.call(request, progress)


def _forget_service() -> None:
    global _service, _starting
    if _service:
        _service.close(after_fork=True)
    _service = None
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget_service)
