"""The swarm as a backend: a step is a transaction among whoever is there."""

import itertools
import logging
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from vbtrain.comm.communicator import PLAIN, Codec
from vbtrain.comm.group import WorkerGroup
from vbtrain.comm.reducer import Backend, Bucket, Requirements, refuse_sharding
from vbtrain.comm.stats import REDO, StepStats
from vbtrain.errors import InputError, PeerLost, require_choice
from vbtrain.membership.swarm.options import SwarmOptions
from vbtrain.membership.swarm.session import PeerHooks, SwarmSession
from vbtrain.membership.swarm.transaction import catch_up, sum_and_vote
from vbtrain.schedule.plan import RankAssignment

log = logging.getLogger(__name__)

_AUDIT_EVERY = 100  # steps between comparisons of checksums, as unlike machines may round an update differently


class Swarm(Backend):
    """Train with every peer of the same `swarm`. The options are those of the dht config, with times in seconds."""

    elastic = True

    def __init__(self, swarm: str = "vbtrain", *, accumulate: str = "device", **options: Any) -> None:
        require_choice("accumulate", accumulate, ("device", "cpu"))
        self.options, self._accumulate = SwarmOptions(swarm, **options), accumulate
        self.hooks = PeerHooks()
        self._session: SwarmSession | None = None
        self._speed = 0.0  # samples a second
        self._speeds: list[float] = []
        self._shares: dict[str, float] = {}
        self._regroup = True

    @property
    def address(self) -> str | None:
        """What another peer puts in `peers`. It is known once `engine.steps()` has been called."""
        return self._session.address if self._session else None

    def check(self, requirements: Requirements, workers: int | None) -> None:
        refuse_sharding("dht", requirements, "a shard would be lost with its peer")
        if self.options.compression != "none" and (requirements.exact or requirements.gradient_dtype):
            other = "`exact`, which sums whole numbers" if requirements.exact else "`gradient_dtype`"
            raise InputError(f"`compression` rounds the gradients, and cannot go with {other}. Drop one of them.")

    def find_group(self, process_group: ProcessGroup | None) -> WorkerGroup:
        if process_group is not None:
            raise InputError("A swarm finds its own members, and takes no process group.")
        return WorkerGroup()

    def describe(self, requirements: Requirements, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        options = self.options
        joins = f"joins {options.peers[0]}" if options.peers else "is started here"
        return {
            "swarm": f"'{options.swarm}' {joins}, over {options.transport}, with at least {options.min_peers} peer(s)"
        }

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        self.buckets, device = list(buckets), self.requirements.device
        self.weights = torch.zeros_like(weights, device=device)
        self.sums = torch.zeros_like(sums, device="cpu" if self._accumulate == "cpu" else device)
        return self.weights, self.sums

    def ready(self) -> None:
        if self._session:
            return
        layout = {"layout": [[bucket.span.stop, bucket.low_precision] for bucket in self.buckets][-3:]}
        self._session = SwarmSession(self.options, self.replica.identity() | layout, self.traffic, self.hooks)
        low_precision = make_codec(self.options.compression, self.requirements.gradient_dtype)
        self._parts = []
        for codec, run in itertools.groupby(
            self.buckets, lambda bucket: low_precision if bucket.low_precision else PLAIN
        ):
            buckets = list(run)
            self._parts.append((self.sums[buckets[0].span.start : buckets[-1].span.stop], codec))

    def pulse(self) -> None:
        if self._session:
            self._session.pulse()

    def begin(self) -> RankAssignment:
        session = self._session
        assert session
        while self._regroup:
            session.enter()
            with suppress(PeerLost):
                self._line_up(session)
        known = [speed for speed in self._speeds if speed]
        speeds = tuple(speed or statistics.fmean(known) for speed in self._speeds) if known else ()
        return RankAssignment(session.rank, len(session.names), speeds=speeds)

    def _line_up(self, session: SwarmSession) -> None:
        before = self.replica.step
        answers = session.gather_when_ready([[before, self.replica.checksum()], self._speed])
        if session.comm:
            catch_up(session.comm, self.replica, [standing for standing, _ in answers], session.pulse)
        self._speeds, self._regroup = [speed for _, speed in answers], False
        fetched = f", fetched from a member (this peer was at {before:,})" if self.replica.step != before else ""
        if list(self._shares) != session.names or fetched:
            log.info(f"The swarm has {len(session.names)} member(s) after step {self.replica.step:,}{fetched}.")

    def reduce(self, stats: StepStats) -> StepStats:
        """Votes to stop, save or evaluate are each peer's own. Only a vote to redo binds the others."""
        session, own_votes = self._session, stats.votes
        assert session
        if REDO not in own_votes:
            self._measure(stats)
        audit = (
            self.replica.checksum() if session.comm and self.replica.step % _AUDIT_EVERY == _AUDIT_EVERY - 1 else None
        )
        self._regroup = True  # unless the whole round succeeds
        try:
            answers = session.gather_when_ready([stats.pack(), self._speed, audit, session.should_regroup()])
            all_stats, speeds, audits, regroups = zip(*answers, strict=True)
            total = StepStats.merge(all_stats)
            drifted = len(set(audits)) > 1
            redo = REDO in total.votes or drifted
            if session.comm and not redo:
                sum_and_vote(session.comm, self._parts)
        except PeerLost:
            session.drop()
            return StepStats(votes=[*own_votes, REDO])
        self._speeds, self._regroup = list(speeds), drifted or any(regroups)
        self._shares = {
            name: each.get("samples", 0) / max(total.samples, 1)
            for name, each in zip(session.names, all_stats, strict=True)
        }
        total.votes = [*own_votes, REDO] if redo else own_votes
        return total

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

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
        super().close()


def make_codec(compression: str, dtype: torch.dtype | None = None) -> Codec:
    if compression == "none":
        return Codec(dtype) if dtype else PLAIN
    from vbtrain.membership.swarm.codecs import CompressedCodec

    return CompressedCodec(compression)
