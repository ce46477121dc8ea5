"""This peer's place in a swarm: being let in, waiting for a group, and the communicator of that group."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.errors import InputError, PeerLost, TrainingError, differences
from vbtrain.membership.swarm.matchmaking import Group
from vbtrain.membership.swarm.options import SECRET_VARIABLE, VERSION_KEY, SwarmOptions
from vbtrain.processes import in_thread
from vbtrain.version import VERSION

log = logging.getLogger(__name__)

T = TypeVar("T")
_CONNECT_SECONDS = 10.0
_FIRST_TRIES = 5
_FIRST_STEP_SECONDS = 600.0  # it may compile the model


class PeerHooks:
    """The program that runs a peer. The command line has more to say than this default."""

    expected = 0  # peers that are about to come, and are worth a wait before the first step
    resuming = False  # whether to go on alone if none of `peers` answers

    def contacts(self) -> list[str]:
        """Addresses that may lead to members, beside `peers`."""
        return []

    def listening(self, address: str | None, key_file: Path) -> None:
        """The peer has been let in. A client has no address. The same key and port would give it this one again."""

    def met(self, addresses: Sequence[str]) -> None:
        """A group has formed with these peers."""

    def waiting(self) -> None:
        """Called often in every wait."""


def _refusal_reason(swarm_identity: dict[str, Any], identity: dict[str, Any]) -> str:
    """Say how this peer's settings differ from the swarm's, and what to do about it."""
    version = swarm_identity.get(VERSION_KEY, "an earlier one")
    if version != VERSION:
        return f"the vbtrain version is {version} in the swarm and {VERSION} here. Install the same on every peer."
    return f"{differences(swarm_identity, identity, 'in the swarm', 'here')}. Use the members' config."


class SwarmSession:
    def __init__(
        self,
        options: SwarmOptions,
        identity: dict[str, Any],
        traffic: Traffic,
        hooks: PeerHooks,
        on_wait: Callable[[], None],
        present: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """`present` gives those parts of the identity that live changes may have moved. A newcomer may have either."""
        # hivemind is an extra, and takes a second to import.
        from vbtrain.membership.swarm.node import Node  # isort: skip
        from vbtrain.membership.swarm.directory import Directory
        from vbtrain.membership.swarm.gloo import connect_gloo
        from vbtrain.membership.swarm.streams import Streams

        self._options, self._traffic, self._hooks = options, traffic, hooks
        self._on_wait = on_wait
        identity = identity | {"transport": options.transport, "compression": options.compression}
        # Releases that publish no version compare `protocol`, and so can also say why they are turned away.
        identity |= {VERSION_KEY: VERSION, "protocol": 4}
        hints = hooks.contacts()
        self.directory: Directory = Directory(Node(options), identity, [*hints, *options.peers], present)
        self.comm: Communicator | None = None  # None while seeking, and in a group of one
        self.names: list[str] = []  # of the group's members by rank; empty while seeking
        self.rank = 0
        self._ever_joined = False
        self._pulsed_at, self._longest_gap = time.monotonic(), 0.0
        self.warm = False  # it has computed a few micro-batches, and so knows its pace
        self.failures = 0  # rounds that have failed in a row
        self.step = 0  # this peer's, for the others to see
        try:
            self._connect = (
                Streams(self.directory).connect if options.transport == "p2p" else partial(connect_gloo, self.directory)
            )
            if options.peers or hints:
                self._await_admission()
            hooks.listening(self.address, self.directory.node.key_file)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str | None:
        return next(iter(self.directory.node.addresses), None)

    def _await_admission(self) -> None:
        """Wait until a peer like this one is seen, or say why none is."""
        directory, options = self.directory, self._options
        optional = self._hooks.resuming or not options.peers
        started = time.monotonic()
        while (waited := time.monotonic() - started) < (5 if optional else max(options.timeout, 10)):
            self._on_wait()
            entries = [entry for entry in list(directory.entries.values()) if not entry["record"].gone]
            entries = [entry for entry in entries if entry["record"].ticket] or entries
            for entry in entries:
                if directory.identity in (entry["identity"], entry["identity"] | entry.get("changed", {})):
                    directory.identity = entry["identity"]
                    return
            if entries and (entries[0]["record"].ticket or waited > 3):
                reason = _refusal_reason(entries[0]["identity"], directory.identity)
                raise InputError(f"The swarm '{options.swarm}' turned this peer away: {reason}")
            if directory.node.signatures.rejected and waited > 2:
                raise InputError(
                    f"The swarm '{options.swarm}' has another secret. Set {SECRET_VARIABLE} to its members'."
                )
            time.sleep(0.02)
        if not optional and directory.reached:
            raise InputError(
                f"The peer answered, but knows no swarm '{options.swarm}'. Check `swarm`, {SECRET_VARIABLE}, and that "
                "this machine's clock is right."
            )
        if not optional:
            raise TrainingError(
                f"No peer answers at {', '.join(options.peers)}. Check that one is running and can be reached, or "
                "start a new swarm with sync.peers=[]."
            )
        log.warning("No earlier member answers, so this peer starts the swarm again from its own state.")

    def enter(self, patience: float | None = None) -> None:
        """Leave any group, and wait for the next."""
        self.drop()
        started, failures, said = time.monotonic(), 0, False
        reducer_seen = started
        while (now := time.monotonic()) - started < (patience or self._options.patience):
            self.pulse()
            self._on_wait()
            expected = self._hooks.expected if not self._ever_joined and now - started < 30 else 0
            with self.directory.matchmaker() as matchmaker:
                group, live = matchmaker.decide(expected, self._allowed), matchmaker.live
                name = matchmaker.own.name
            if group:
                try:
                    return self._join_group(group, name)
                except PeerLost as error:
                    failures += 1
                    if failures == _FIRST_TRIES and not self._ever_joined:  # or it would hold up the others for ever
                        raise TrainingError(
                            f"This peer sees the swarm but cannot connect to its members ({error}). Behind a "
                            "firewall, use `transport: p2p` with `client: true`."
                        ) from None
                    self.drop()
            if not (self._options.client and all(record.client for record in live.values())):
                reducer_seen = now
            elif now - reducer_seen > self._options.timeout:
                raise TrainingError(
                    "Only clients are left, and a swarm of clients alone cannot train. Start a peer that "
                    "accepts connections, and resume with its address in sync.peers."
                )
            if not said and now - started > 1 and len(live) + 1 < self._options.min_peers:
                log.info(f"Waiting for peers: {len(live) + 1} here, and min_peers is {self._options.min_peers}.")
                said = True
            time.sleep(0.01)
        raise TrainingError(
            f"No group of {self._options.min_peers} peer(s) formed within `patience`. Resume when more are up."
        )

    def _join_group(self, group: Group, name: str) -> None:
        directory, names = self.directory, [member for member, _ in group]
        directory.hurry()
        if len(group) > 1:
            deadline = time.monotonic() + _CONNECT_SECONDS

            def wanted() -> bool:
                with directory.matchmaker() as matchmaker:
                    return matchmaker.own.group == group and matchmaker.can_form() and time.monotonic() < deadline

            self.comm = self._await(
                in_thread(partial(self._connect, group, names.index(name), self._traffic, wanted)), wanted
            )
        self.names, self.rank, self._ever_joined, directory.urgent = names, names.index(name), True, False
        self._hooks.met(
            [each for other in names if other != name for each in directory.entries[other]["addresses"][:1]]
        )

    def gather_when_ready(self, value: Any) -> list[Any]:
        """A gather that waits for members as long as they make progress. It touches no memory of the caller's."""
        comm = self.comm
        if comm is None:
            return [value]

        def holds() -> bool:
            with self.directory.matchmaker() as matchmaker:
                return matchmaker.holds(self._allowed)

        comm.timeout = self._options.patience
        values = self._await(in_thread(partial(comm.gather, value)), holds)
        comm.timeout = self._options.timeout * 2 ** min(self.failures, 6)  # the link may be slow and not broken
        return values

    @property
    def _allowed(self) -> float:
        """Records come only about once a second."""
        return max(self._options.timeout, 3.0)

    def _await(self, future: Future[T], worthwhile: Callable[[], bool]) -> T:
        say_at = time.monotonic() + max(self._options.timeout, _CONNECT_SECONDS)
        while worthwhile() or future.done():
            try:
                return future.result(0.05)
            except TimeoutError:
                self.pulse()
                self._on_wait()
            if time.monotonic() > say_at:
                say_at += 300
                log.info("Waiting for a member that is slow, but still there.")
        raise PeerLost("A member has left or stopped answering.")

    def pulse(self) -> None:
        """This peer tells the others how long it may be quiet: a few times the longest that it has been."""
        now = time.monotonic()
        self._longest_gap, self._pulsed_at = max(self._longest_gap * 0.9999, now - self._pulsed_at), now
        slowest = max(4 * self._longest_gap, 0 if self.warm else _FIRST_STEP_SECONDS)
        with self.directory.matchmaker() as matchmaker:
            matchmaker.pulse(slowest=round(slowest, 1), step=self.step)

    @property
    def furthest_step(self) -> int:
        """That any other peer has told of, also one that has left."""
        entries = list(self.directory.entries.values())
        return max((each["record"].step for each in entries if each["identity"] == self.directory.identity), default=0)

    def latecomers(self) -> bool:
        """This peer has finished. Returns whether another is waiting for a group, or is about to."""
        directory = self.directory
        with directory.matchmaker() as matchmaker:
            matchmaker.pulse(finished=True, step=self.step)
            wanted, deadline = directory.polls + 2, time.monotonic() + 3
        while directory.polls < wanted and time.monotonic() < deadline:
            directory.hurry()
            time.sleep(0.01)
        with directory.matchmaker() as matchmaker:
            others = [each["record"] for each in directory.entries.values() if each["identity"] == directory.identity]
            return any(
                not (each.gone or each.finished or each.group or matchmaker.is_silent(each.name)) for each in others
            )

    def should_regroup(self) -> bool:
        with self.directory.matchmaker() as matchmaker:
            return matchmaker.should_regroup()

    def drop(self) -> None:
        """Close the communicator at once, or the others would wait out their timeout, and ask for a new group."""
        if self.comm:
            self.comm.close()
        self.comm, self.names = None, []
        with self.directory.matchmaker() as matchmaker:
            if not matchmaker.own.seeking:
                matchmaker.seek(time.monotonic())
            self.directory.notes = {}
        self.directory.hurry()

    def close(self) -> None:
        if self.comm:
            self.comm.close()
        self.directory.close()
