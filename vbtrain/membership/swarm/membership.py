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

from vbtrain.comm.communicator import PLAIN, Wire
from vbtrain.comm.group import Team
from vbtrain.comm.reducer import Backend, Bucket, Needs, refuse_sharding
from vbtrain.comm.stats import REDO, Tally
from vbtrain.errors import InputError, PeerLost, require_choice
from vbtrain.membership.swarm.options import SwarmOptions
from vbtrain.membership.swarm.session import Circle, Owner
from vbtrain.membership.swarm.transaction import catch_up, sum_and_vote
from vbtrain.schedule.plan import Seat

log = logging.getLogger(__name__)

_AUDIT_EVERY = 100  # steps between comparisons of checksums, as unlike machines may round an update differently


class Swarm(Backend):
    """Train with every peer of the same `swarm`. The options are those of the dht config, with times in seconds."""

    elastic = True

    def __init__(self, swarm: str = "vbtrain", *, accumulate: str = "device", **options: Any) -> None:
        require_choice("accumulate", accumulate, ("device", "cpu"))
        self.options, self._accumulate = SwarmOptions(swarm, **options), accumulate
        self.owner = Owner()
        self._circle: Circle | None = None
        self._speed = 0.0  # samples a second
        self._speeds: list[float] = []
        self._shares: dict[str, float] = {}
        self._regroup = True

    @property
    def address(self) -> str | None:
        """What another peer puts in `peers`. It is known once `engine.steps()` has been called."""
        return self._circle.address if self._circle else None

    def check(self, needs: Needs, workers: int | None) -> None:
        refuse_sharding("dht", needs, "a shard would be lost with its peer")
        if self.options.compression != "none" and (needs.exact or needs.gradient_wire):
            other = "`exact`, which sums whole numbers" if needs.exact else "`gradient_dtype`"
            raise InputError(f"`compression` rounds the gradients, and cannot go with {other}. Drop one of them.")

    def find_team(self, group: ProcessGroup | None) -> Team:
        if group is not None:
            raise InputError("A swarm finds its own members, and takes no process group.")
        return Team()

    def describe(self, needs: Needs, workers: int, parameters: Sequence[Tensor]) -> dict[str, str]:
        options = self.options
        joins = f"joins {options.peers[0]}" if options.peers else "is started here"
        return {
            "swarm": f"'{options.swarm}' {joins}, over {options.transport}, with at least {options.min_peers} peer(s)"
        }

    def allocate(self, buckets: Sequence[Bucket], weights: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        self.buckets, device = list(buckets), self.needs.device
        self.weights = torch.zeros_like(weights, device=device)
        self.sums = torch.zeros_like(sums, device="cpu" if self._accumulate == "cpu" else device)
        return self.weights, self.sums

    def ready(self) -> None:
        if self._circle:
            return
        layout = {"layout": [[bucket.span.stop, bucket.narrow] for bucket in self.buckets][-3:]}
        self._circle = Circle(self.options, self.replica.identity() | layout, self.traffic, self.owner)
        narrow = make_wire(self.options.compression, self.needs.gradient_wire)
        self._parts = []
        for wire, run in itertools.groupby(self.buckets, lambda bucket: narrow if bucket.narrow else PLAIN):
            buckets = list(run)
            self._parts.append((self.sums[buckets[0].span.start : buckets[-1].span.stop], wire))

    def pulse(self) -> None:
        if self._circle:
            self._circle.pulse()

    def begin(self) -> Seat:
        circle = self._circle
        assert circle
        while self._regroup:
            circle.enter()
            with suppress(PeerLost):
                self._line_up(circle)
        known = [speed for speed in self._speeds if speed]
        speeds = tuple(speed or statistics.fmean(known) for speed in self._speeds) if known else ()
        return Seat(circle.rank, len(circle.names), speeds=speeds)

    def _line_up(self, circle: Circle) -> None:
        before = self.replica.step
        answers = circle.gather_when_ready([[before, self.replica.checksum()], self._speed])
        if circle.link:
            catch_up(circle.link, self.replica, [standing for standing, _ in answers], circle.pulse)
        self._speeds, self._regroup = [speed for _, speed in answers], False
        fetched = f", fetched from a member (this peer was at {before:,})" if self.replica.step != before else ""
        if list(self._shares) != circle.names or fetched:
            log.info(f"The swarm has {len(circle.names)} member(s) after step {self.replica.step:,}{fetched}.")

    def reduce(self, tally: Tally) -> Tally:
        """Votes to stop, save or evaluate are each peer's own. Only a vote to redo binds the others."""
        circle, own_votes = self._circle, tally.votes
        assert circle
        if REDO not in own_votes:
            self._measure(tally)
        audit = (
            self.replica.checksum() if circle.link and self.replica.step % _AUDIT_EVERY == _AUDIT_EVERY - 1 else None
        )
        self._regroup = True  # unless the whole round succeeds
        try:
            answers = circle.gather_when_ready([tally.pack(), self._speed, audit, circle.should_regroup()])
            tallies, speeds, audits, regroups = zip(*answers, strict=True)
            total = Tally.merge(tallies)
            drifted = len(set(audits)) > 1
            redo = REDO in total.votes or drifted
            if circle.link and not redo:
                sum_and_vote(circle.link, self._parts)
        except PeerLost:
            circle.drop()
            return Tally(votes=[*own_votes, REDO])
        self._speeds, self._regroup = list(speeds), drifted or any(regroups)
        self._shares = {
            name: each.get("samples", 0) / max(total.samples, 1)
            for name, each in zip(circle.names, tallies, strict=True)
        }
        total.votes = [*own_votes, REDO] if redo else own_votes
        return total

    def _measure(self, tally: Tally) -> None:
        if not tally.samples:
            self._speed *= 1.05  # so that one slow step does not leave a peer idle for good
        elif self._speed:
            self._speed = 1 / (0.7 / self._speed + 0.3 * tally.busy / tally.samples)
        else:
            self._speed = tally.samples / tally.busy
        self._speed = min(self._speed, 1e12)

    def report(self) -> dict[str, Any]:
        return {"members": self._shares}

    def close(self) -> None:
        circle, self._circle = self._circle, None
        if circle:
            circle.close()
        super().close()


def make_wire(compression: str, dtype: torch.dtype | None = None) -> Wire:
    if compression == "none":
        return Wire(dtype) if dtype else PLAIN
    from vbtrain.membership.swarm.codecs import CompressedWire

    return CompressedWire(compression)
