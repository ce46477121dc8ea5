"""The members are whichever peers are there. A step that loses one is redone, and a newcomer is handed the state."""

import logging
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import StepStats
from vbtrain.devices.base import Device
from vbtrain.errors import InputError, PeerLost, TrainingError
from vbtrain.interrupts import uninterruptible
from vbtrain.membership.base import Membership, Replica
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.membership.swarm.reducer import SwarmReducer, make_codec
from vbtrain.membership.swarm.session import PeerHooks, SwarmSession
from vbtrain.membership.swarm.transaction import catch_up
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 60.0
_AUDIT_EVERY = 100  # steps between comparisons of checksums, as unlike machines may round an update differently


class SwarmMembership(Membership):
    def __init__(self, options: TrainingSwarmOptions) -> None:
        self.options, self.hooks = options, PeerHooks()
        self._session: SwarmSession | None = None
        self._speed = 0.0  # samples a second
        self._speeds: list[float] = []
        self._shares: dict[str, float] = {}
        self._regroup = True
        self._steps_computed = 0

    @property
    def address(self) -> str | None:
        return self._session.address if self._session else None

    def check(self, requirements: Requirements) -> None:
        requirements.require_flat_weights("dht", "a shard would be lost with its peer")
        if self.options.compression != "none" and (requirements.exact or requirements.gradient_dtype):
            other = "`exact`, which sums whole numbers" if requirements.exact else "`gradient_dtype`"
            raise InputError(f"`compression` rounds the gradients, and cannot go with {other}. Drop one of them.")
        if requirements.own_streams:
            raise InputError("A swarm needs every peer to read the same stream. Pass shared=True.")

    def describe(self) -> dict[str, str]:
        options = self.options
        joins = f"joins {options.peers[0]}" if options.peers else "is started here"
        return {
            "swarm": f"'{options.swarm}' {joins}, over {options.transport}, with at least {options.min_peers} peer(s)"
        }

    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        if given is not None and not isinstance(given, WorkerGroup):
            raise InputError("A swarm finds its own members, and takes no process group.")
        self.group = given or WorkerGroup()

    def make_reducer(self, device: Device, requirements: Requirements) -> Reducer:
        codec = make_codec(self.options.compression, requirements.gradient_dtype)
        self._reducer = SwarmReducer(device, self._members, codec, on_host=self.options.accumulate == "cpu")
        return self._reducer

    def join(self, replica: Replica) -> None:
        self._replica = replica
        if self._session is None:
            size = {"gradient size": self._reducer.first_size}
            founding, traffic = replica.settings(founding=True) | size, self.group.traffic
            self._session = SwarmSession(self.options, founding, traffic, self.hooks, self._waiting, replica.settings)

    def _waiting(self) -> None:
        self.hooks.waiting()
        if self.on_wait:
            self.on_wait()

    def assign(self) -> RankAssignment:
        session = self._session
        assert session
        while self._regroup:
            session.enter()
            with suppress(PeerLost):
                self._catch_up(session)
        known = [speed for speed in self._speeds if speed]
        speeds = tuple(speed or statistics.fmean(known) for speed in self._speeds) if known else ()
        return RankAssignment(session.rank, len(session.names), speeds=speeds)

    def _catch_up(self, session: SwarmSession) -> None:
        replica, before = self._replica, self._replica.step
        answers = session.gather_when_ready([[before, replica.checksum()], self._speed])
        if session.comm:
            catch_up(session.comm, replica, [standing for standing, _ in answers], session.pulse)
        session.step = replica.step
        if not replica.step and self.options.peers and not self.hooks.resuming and (furthest := session.furthest_step):
            raise TrainingError(
                f"The swarm had come to step {furthest:,}, but its members left before they handed this peer their "
                "state. Resume from a member's folder, or start a new swarm with sync.peers=[]."
            )
        self._speeds, self._regroup = [speed for _, speed in answers], False
        fetched = f", fetched from a member (this peer was at {before:,})" if replica.step != before else ""
        if list(self._shares) != session.names or fetched:
            log.info(f"The swarm has {len(session.names)} member(s) after step {replica.step:,}{fetched}.")

    def heartbeat(self) -> None:
        if self._session:
            with uninterruptible():
                self._session.pulse()

    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        """Votes to stop, save or evaluate are each peer's own. Only `redo` binds the others."""
        session, own_votes, stats.votes = self._session, stats.votes, {}
        assert session
        if not stats.redo:
            self._measure(stats)
            self._steps_computed += bool(stats.samples)
        session.step, session.warm = self._replica.step, self._steps_computed > 1
        audits_now = session.comm and self._replica.step % _AUDIT_EVERY == _AUDIT_EVERY - 1
        audit = self._replica.checksum() if audits_now else None
        self._regroup = True  # unless the whole round succeeds
        try:
            answers = session.gather_when_ready([stats.pack(), self._speed, audit, session.should_regroup()])
            packed, speeds, audits, regroups = zip(*answers, strict=True)
            total, drifted = StepStats.merge(packed), len(set(audits)) > 1
            if drifted:
                log.warning("The members' weights have drifted apart, so all take those of one member.")
            total.redo |= drifted
            if not total.redo:
                sum_tensors(total)
        except PeerLost as error:
            session.failures += 1
            if session.failures % 5 == 0:
                log.warning(
                    f"Step {session.step + 1:,} has failed {session.failures} times, and is tried again. {error}"
                )
            session.drop()
            return StepStats(redo=True, votes=own_votes)
        session.failures = 0
        self._speeds, self._regroup, total.votes = list(speeds), drifted or any(regroups), own_votes
        shares = [each.get("samples", 0) / max(total.samples, 1) for each in packed]
        self._shares = dict(zip(session.names, shares, strict=True))
        return total

    def transact(self, work: Callable[[Communicator | None], None]) -> bool:
        session = self._session
        assert session
        try:
            session.gather_when_ready(None)
            work(session.comm)
            if session.comm:
                session.comm.gather(True)  # a member commits once it has heard that all hold the result
        except PeerLost:
            session.failures, self._regroup = session.failures + 1, True
            session.drop()
            return False
        return True

    def _members(self) -> Communicator | None:
        return self._session.comm if self._session else None

    def _measure(self, stats: StepStats) -> None:
        if not stats.samples:
            self._speed *= 1.05  # so that one slow step does not leave a peer idle for good
        elif self._speed:
            self._speed = 1 / (0.7 / self._speed + 0.3 * stats.busy / stats.samples)
        else:
            self._speed = stats.samples / stats.busy
        self._speed = min(self._speed, 1e12)

    def report(self) -> dict[str, Any]:
        return {"members": self._shares}

    def finish(self) -> None:
        session, deadline = self._session, time.monotonic() + _FAREWELL_SECONDS
        if session:
            session.step = self._replica.step
        with suppress(TrainingError):
            while session and (left := deadline - time.monotonic()) > 0 and session.latecomers():
                with suppress(PeerLost):
                    session.enter(min(left, 15))
                    self._catch_up(session)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
        super().close()
