"""The lease of a run in a bucket is that of its local copy, together with the mirror. Nothing here imports torch."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vbtrain.buckets.errors import BucketError
from vbtrain.buckets.index import Index
from vbtrain.buckets.local import url_of
from vbtrain.buckets.mirror import Mirror
from vbtrain.buckets.patience import Patience
from vbtrain.errors import LeaseLost, TrainingError
from vbtrain.trainer.bucket_mailbox import BucketMailbox
from vbtrain.trainer.control import Mailbox
from vbtrain.trainer.lease import Lease, LeaseRequest

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 10.0  # results are in the bucket by then, so a store that fails is not worth a long wait


class BucketLease(Lease):
    """The right to write to a run in a bucket. While it lasts, the local copy is mirrored there."""

    def __init__(self, folder: Path, request: LeaseRequest, holds_run: Callable[[], bool], seconds: float) -> None:
        """Take the lease, or raise FolderTaken. A wait for a store that fails lasts up to `seconds`."""
        self._mirror: Mirror | None = None
        super().__init__(folder, request)
        try:
            mirror, mailbox = _make_mirror(folder, holds_run, seconds)
            mirror.acquire(request.holder, request.predecessors, partial(_yields_to, request))
            self._mirror = mirror
            self.generation = mirror.generation  # that of the local copy counts only this node's claims
            if not request.reclaims:
                Patience(seconds, waited_for=True).run(mailbox.clear)
        except BaseException:
            self.release()
            raise

    def is_taken(self) -> bool:
        return super().is_taken() or bool(self._mirror and isinstance(self._mirror.error, LeaseLost))

    def require(self) -> None:
        if self._mirror and self._mirror.error:
            raise self._mirror.error
        super().require()

    def publish(self, beat: Callable[[], None]) -> None:
        assert self._mirror
        self._mirror.publish(beat)

    def release(self, keep_name: bool = False) -> None:
        mirror = self._mirror
        try:
            if mirror and not (keep_name or mirror.error):
                _finish(mirror)
        finally:
            if mirror:
                mirror.close()
            self._mirror = None
            super().release(keep_name)


def publish_for_worker(folder: Path, holds_run: Callable[[], bool]) -> None:
    """Mirror a local copy once more after its writer has ended, unless another launch has the run by now."""
    mirror, _ = _make_mirror(folder, holds_run, _RELEASE_SECONDS)
    try:
        if mirror.reopen():
            _finish(mirror)
    except BucketError as error:
        log.warning(f"The bucket does not show how the run has ended. {error}")
    finally:
        mirror.close()


def _yields_to(request: LeaseRequest, other: Index) -> bool:
    """Return whether a launch that has had the run must leave it to another, which has taken it over since.

    Otherwise a frozen writer that wakes would go on with a run that was stopped. Elastic nodes may be all that is left
    of their run, so they go on unless the other has ended it.
    """
    return request.reclaims and (other.released or not request.elastic)


def _make_mirror(folder: Path, holds_run: Callable[[], bool], seconds: float) -> tuple[Mirror, BucketMailbox]:
    url = url_of(folder)
    assert url
    mailbox = BucketMailbox(url)
    return Mirror(folder, holds_run, partial(mailbox.relay, Mailbox(folder)), seconds), mailbox


def _finish(mirror: Mirror) -> None:
    try:
        mirror.finish(_RELEASE_SECONDS)
    except LeaseLost:
        pass  # the next launch has the run
    except (TrainingError, BucketError, OSError) as error:
        log.warning(f"Could not release {mirror.url}, whose lease will soon run out: {error.__cause__ or error}")
