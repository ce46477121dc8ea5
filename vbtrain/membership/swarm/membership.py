"""This module holds the membership whose peers join and leave during the run."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import Communicator
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Reducer
from vbtrain.comm.stats import Retry, StepStats
from vbtrain.devices.base import Device
from vbtrain.errors import InputError, PeerLost, TrainingError
from vbtrain.interrupts import uninterruptible
from vbtrain.membership.admission import Credentials
from vbtrain.membership.base import Membership, MemberState
from vbtrain.membership.speeds import Speed, describe_members, with_guesses
from vbtrain.membership.swarm.options import TrainingSwarmOptions
from vbtrain.membership.swarm.reducer import SwarmReducer, make_codec
from vbtrain.membership.swarm.session import PeerHooks, SwarmSession
from vbtrain.membership.swarm.transaction import catch_up
from vbtrain.requirements import Requirements
from vbtrain.schedule.plan import RankAssignment

log = logging.getLogger(__name__)

_LINGER_SECONDS = 60.0  # how long a finished peer keeps sending its state to late joiners
_CHECKSUM_EVERY = 100  # steps between comparisons, as different machines may round an update differently


class SwarmMembership(Membership):
    """The members are the peers that are present. A step that loses one is redone, and a new one is sent the state."""

    credentials: Credentials | None = None  # if set before `join`, only peers that match them are admitted

    def __init__(self, options: TrainingSwarmOptions) -> None:
        self.options = options
        self.hooks = PeerHooks()
        self._session: SwarmSession | None = None
        self._speed = Speed()
        self._speeds: list[float] = []  # each member's, by rank; 0 if not yet measured
        self._shares: dict[str, float] = {}  # each member's fraction of the last batch, by name
        self._regroup = True
        self._steps_computed = 0
        joins = f"joins {options.peers[0]}" if options.peers else "is started here"
        self.description = {
            "swarm": f"'{options.swarm}' {joins}, over {options.transport}, with at least {options.min_peers} peer(s)"
        }
        self.metrics = {"members": self._shares}

    @property
    def address(self) -> str | None:
        return self._session.address if self._session else None

    def check(self, requirements: Requirements) -> None:
        requirements.require_flat_weights("dht", "a shard would be lost with its peer")
        if self.options.compression != "none" and (requirements.exact or requirements.gradient_dtype):
            other = "`exact`, which sums them as integers" if requirements.exact else "`gradient_dtype`"
            raise InputError(f"`compression` rounds the gradients, and cannot go with {other}. Drop one of them.")
        if requirements.whole_batch_norm:
            raise InputError(
                "A swarm cannot have `batch_norm: batch` or SyncBatchNorm, as every layer would wait for all peers. "
                "Use ordinary BatchNorm layers with `batch_norm: micro`, or all-reduce."
            )
        if requirements.own_streams:
            raise InputError("A swarm needs every peer to read the same stream. Pass shared=True.")

    def connect(self, given: ProcessGroup | WorkerGroup | None, device: Device) -> None:
        if given is not None and not isinstance(given, WorkerGroup):
            raise InputError("A swarm finds its own members, and takes no process group.")
        self.group = given or WorkerGroup()

    def make_reducer(self, device: Device, requirements: Requirements) -> Reducer:
        codec = make_codec(self.options.compression, requirements.gradient_dtype)
        self._reducer = SwarmReducer(device, self._current_comm, codec, on_host=self.options.accumulate == "cpu")
        return self._reducer

    def join(self, state: MemberState) -> None:
        self._state = state
        if self._session is None:
            size = {"gradient size": self._reducer.initial_size}
            identity = state.settings(before_live_changes=True) | size
            self._session = SwarmSession(
                self.options, identity, self.group.traffic, self.hooks, self._waiting, state.settings, self.credentials
            )

    def _waiting(self) -> None:
        self.hooks.waiting()
        if self.on_wait:
            self.on_wait()

    def assign(self) -> RankAssignment:
        session = self._session
        assert session
        while self._regroup:
            session.enter_group()
            with suppress(PeerLost):
                self._catch_up(session)
        return RankAssignment(session.rank, len(session.names), speeds=with_guesses(self._speeds))

    def _catch_up(self, session: SwarmSession) -> None:
        """Bring the members of a new group to the same state, and learn their speeds."""
        state = self._state
        step_before = state.step
        answers = session.gather_when_ready([[step_before, state.checksum()], self._speed.value])
        if session.comm:
            catch_up(session.comm, state, [position for position, _ in answers], session.pulse)
        session.step = state.step
        joined_without_state = not state.step and self.options.peers and not self.hooks.resuming
        if joined_without_state and (furthest := session.furthest_step):
            raise TrainingError(
                f"The swarm had come to step {furthest:,}, but its members left before they handed this peer their "
                "state. Resume from a member's folder, or start a new swarm with sync.peers=[]."
            )
        self._speeds = [speed for _, speed in answers]
        self._regroup = False
        fetched = f", fetched from a member (this peer was at {step_before:,})" if state.step != step_before else ""
        if list(self._shares) != session.names or fetched:
            log.info(f"The swarm has {len(session.names)} member(s) after step {state.step:,}{fetched}.")

    def heartbeat(self) -> None:
        if self._session:
            with uninterruptible():
                self._session.pulse()

    def exchange(self, stats: StepStats, sum_tensors: Callable[[StepStats], None]) -> StepStats:
        """Merge the members' statistics and sum their tensors. If a member is lost, the result says `redo`.

        Votes to stop, save or evaluate apply only to the peer that cast them, while `redo` applies to all.
        """
        session = self._session
        local_votes = stats.votes
        stats.votes = {}
        assert session
        if self._regroup:  # a transaction earlier in this step has lost a member
            return StepStats(retry_reasons=[Retry.MEMBERS], votes=local_votes)
        if not stats.redo:
            self._speed.observe(stats)
            if stats.samples:
                self._steps_computed += 1
        session.step = self._state.step
        session.warmed_up = self._steps_computed > 1
        checksum_due = session.comm and self._state.step % _CHECKSUM_EVERY == _CHECKSUM_EVERY - 1
        checksum = self._state.checksum() if checksum_due else None
        self._regroup = True  # unless the whole round succeeds
        try:
            answers = session.gather_when_ready([stats.pack(), self._speed.value, checksum, session.should_regroup()])
            packed, speeds, checksums, regroup_requests = zip(*answers, strict=True)
            total = StepStats.merge(packed)
            drifted = len(set(checksums)) > 1
            if drifted:
                log.warning("The members' weights have drifted apart, so all take those of one member.")
                total.retry(Retry.MEMBERS)
            if not total.redo:
                sum_tensors(total)
        except PeerLost as error:
            session.failures += 1
            if session.failures % 5 == 0:
                log.warning(
                    f"Step {session.step + 1:,} has failed {session.failures} times, and is tried again. {error}"
                )
            session.leave_group()
            return StepStats(retry_reasons=[Retry.MEMBERS], votes=local_votes)
        session.failures = 0
        self._speeds = list(speeds)
        self._regroup = drifted or any(regroup_requests)
        total.votes = local_votes
        shares = [member.get("samples", 0) / max(total.samples, 1) for member in packed]
        self._shares = dict(zip(session.names, shares, strict=True))
        self.metrics = {"members": self._shares}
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
            session.failures += 1
            self._regroup = True
            session.leave_group()
            return False
        return True

    def _current_comm(self) -> Communicator | None:
        """Return the current group's communicator, or None if this peer is alone."""
        return self._session.comm if self._session else None

    def members(self) -> list[dict[str, Any]]:
        return describe_members({name: [speed] for name, speed in zip(self._shares, self._speeds, strict=False)})

    def finish(self) -> None:
        session = self._session
        if not session:
            return
        deadline = time.monotonic() + _LINGER_SECONDS
        session.step = self._state.step
        with suppress(TrainingError):
            while (remaining := deadline - time.monotonic()) > 0:
                peer_is_waiting = session.announce_finished()
                if not peer_is_waiting:
                    break
                with suppress(PeerLost):
                    session.enter_group(min(remaining, 15))
                    self._catch_up(session)

    def close(self) -> None:
        session = self._session
        self._session = None
        if session:
            session.close()
        super().close()
