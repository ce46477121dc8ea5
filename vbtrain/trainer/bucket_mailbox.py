"""Commands reach a run in a bucket through objects in its control/ folder. Nothing here imports torch.

A command posts one object. The run takes it, or the command withdraws it, by compare-and-swap, so only one of the two
happens. The run passes what it has taken to the mailbox in its local copy, and writes the answer into the same object.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vbtrain.buckets.errors import BucketError, Conflict
from vbtrain.buckets.local import url_of
from vbtrain.buckets.url import Stat, Url
from vbtrain.trainer.control import Mailbox, new_key

_KEY = re.compile(r"\d{20}-[0-9a-f]{8}")


def mailbox_of(run: Path) -> "Mailbox | BucketMailbox":
    """Return the mailbox in which a command posts its requests to a run."""
    url = url_of(run)
    return BucketMailbox(url) if url else Mailbox(run)


class BucketMailbox:
    """The commands' side has the methods of `Mailbox`. The run's side is `relay`."""

    def __init__(self, run: Url) -> None:
        self._folder = run / "control"
        self._taken: set[str] = set()
        self._answered: set[str] = set()

    def post(self, request: dict[str, Any]) -> str:
        key = new_key()
        (self._folder / key).put(_message("posted", request))
        return key

    def holds(self, key: str) -> bool:
        return bool(key) and self._read(key) is not None

    def withdraw(self, key: str) -> bool:
        """Cancel a request. Return False if the run has already taken it."""
        with suppress(BucketError):
            stage, _, version = self._read(key) or (None, None, None)
            if stage == "posted" and version:
                (self._folder / key).swap(_message("withdrawn", {}), version)  # the run deletes it
                return True
        return False

    def take_answer(self, key: str) -> dict[str, Any] | None:
        stage, content, _ = self._read(key) or (None, None, None)
        if stage != "answered":
            return None
        (self._folder / key).delete()
        return content

    def tidy_up(self) -> None:
        """Do nothing, as a bucket has no empty folders."""

    def clear(self) -> None:
        """Delete all messages, so that a new launch takes no request meant for an earlier one."""
        self._folder.delete(filter(_KEY.fullmatch, self._folder.list()))

    def _read(self, key: str) -> tuple[str, dict[str, Any], Stat] | None:
        """Return a message's stage, content and version, or None if it is missing or is no message."""
        found = (self._folder / key).get()
        with suppress(ValueError, TypeError):
            if found:
                stage, content = json.loads(found[0])
                return stage, dict(content), found[1]
        return None

    def relay(self, local: Mailbox, commit: Callable[[], object]) -> bool:
        """Commit, and exchange messages with the run's local mailbox. Return whether any request is still open.

        The commit comes first. So an answer is sent only when the bucket has what it confirms, and a writer that has
        been replaced takes no request.
        """
        done = [key for key in self._taken if not local.is_open(key)]
        commit()
        for key in done:
            if answer := local.read_answer(key):
                (self._folder / key).put(_message("answered", answer))
            else:  # a request to stop gets no answer
                (self._folder / key).delete()
            local.take_answer(key)
            self._taken.remove(key)
            self._answered.add(key)
        for key in filter(_KEY.fullmatch, sorted(self._folder.list().keys() - self._taken - self._answered)):
            with suppress(Conflict):
                self._take(key, local)
        return bool(self._taken)

    def _take(self, key: str, local: Mailbox) -> None:
        stage, request, version = self._read(key) or (None, {}, None)
        if stage == "posted" and version:
            (self._folder / key).swap(_message("taken", request), version)
        if stage in ("posted", "taken"):  # an earlier writer of this launch may have taken it
            local.post(request, key)
            self._taken.add(key)
        elif stage == "withdrawn":
            (self._folder / key).delete()
        else:
            self._answered.add(key)


def _message(stage: str, content: dict[str, Any]) -> bytes:
    return json.dumps([stage, content]).encode()
