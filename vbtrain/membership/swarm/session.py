"""A session gets this peer admitted to a swarm, waits for a group, and holds that group's communicator."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from vbtrain.comm.communicator import Communicator, Traffic
from vbtrain.errors import InputError, PeerLost, TrainingError, differences
from vbtrain.membership.admission import Credentials
from vbtrain.membership.matchmaking import Group
from vbtrain.membership.swarm.options import SECRET_VARIABLE, VERSION_KEY, SwarmOptions
from vbtrain.processes import in_thread
from vbtrain.version import VERSION

log = logging.getLogger(__name__)

T = TypeVar("T")
_CONNECT_SECONDS = 10.0
_FIRST_TRIES = 5  # failed connections after which a peer that has never been in a group gives up
_FIRST_STEP_SECONDS = 600.0  # the idle time allowed in the first steps, which may compile the model


class PeerHooks:
    """These hooks connect a session to the program that runs the peer. The launcher overrides the defaults."""

    expected = 0  # the number of peers to wait for before the first step, as they are being started
    resuming = False  # whether to go on alone if none of `peers` answers

    def contacts(self) -> list[str]:
        """Return addresses at which members may be found, in addition to `peers`."""
        return []

    def listening(self, address: str | None, key_file: Path) -> None:
        """Handle this peer's admission to the swarm.

        `address` is None for a client. The same key file and port would give a peer the same address again.
        """

    def group_formed(self, addresses: Sequence[str]) -> None:
        """Handle the forming of a group, whose other members have these addresses."""

    def waiting(self) -> None:
        """Do periodic work. This is called often during every wait."""


def _refusal_reason(swarm_identity: dict[str, Any], identity: dict[str, Any]) -> str:
    """Say how this peer's settings differ from the swarm's, and what to do about it."""
    version = swarm_identity.get(VERSION_KEY, "an earlier one")
    if version != VERSION:
        return f"the vbtrain version is {version} in the swarm and {VERSION} here. Install the same on every peer."
    return f"{differences(swarm_identity, identity, 'in the swarm', 'here')}. Use the members' config."


class SwarmSession:
    """A session is one peer's connection to a swarm, and lasts through any number of groups."""

    def __init__(
        self,
        options: SwarmOptions,
        identity: dict[str, Any],
        traffic: Traffic,
        hooks: PeerHooks,
        on_wait: Callable[[], None],
        current_settings: Callable[[], dict[str, Any]] = dict,
        credentials: Credentials | None = None,
    ) -> None:
        """Start a peer, and wait for admission if it has other peers to contact.

        `identity` holds the settings that all peers must share, as they were at launch. `current_settings` returns
        those that live changes may have altered since. A new peer is admitted if it matches either form, and if its
        `credentials` match too.
        """
        # hivemind is an extra, and takes a second to import.
        from vbtrain.membership.swarm.node import Node  # isort: skip
        from vbtrain.membership.swarm.directory import Directory
        from vbtrain.membership.swarm.gloo import connect_gloo
        from vbtrain.membership.swarm.streams import Streams

        self._options = options
        self._traffic = traffic
        self._credentials = credentials or Credentials()
        self._hooks = hooks
        self._on_wait = on_wait
        identity = identity | {"transport": options.transport, "compression": options.compression}
        # Releases that publish no version compare `protocol`, and so can also say why they are turned away.
        identity |= {VERSION_KEY: VERSION, "protocol": 4}
        contacts = hooks.contacts()
        self.directory: Directory = Directory(
            Node(options), identity, [*contacts, *options.peers], current_settings, self._credentials
        )
        self.comm: Communicator | None = None  # None while seeking, and in a group of one
        self.names: list[str] = []  # the group's members in order of rank; empty while seeking
        self.rank = 0
        self._ever_joined = False
        self._pulsed_at = time.monotonic()
        self._longest_gap = 0.0  # seconds between two pulses; it decays slowly
        self.warmed_up = False  # whether this peer has computed enough to know how long its gaps are
        self.failures = 0  # rounds that have failed in a row
        self.step = 0  # this peer's step, which is published in its record
        try:
            self._connect: Callable[[Group, int, Traffic, Callable[[], bool]], Communicator]
            if options.transport == "p2p":
                self._connect = Streams(self.directory).connect
            else:
                self._connect = partial(connect_gloo, self.directory)
            if options.peers or contacts:
                self._await_admission()
            hooks.listening(self.address, self.directory.node.key_file)
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str | None:
        return next(iter(self.directory.node.addresses), None)

    def _await_admission(self) -> None:
        """Wait until a peer with the same settings is seen, or raise an error that says why none is.

        A peer that is resuming, or was given no `peers`, goes on alone if nobody answers.
        """
        directory = self.directory
        options = self._options
        optional = self._hooks.resuming or not options.peers
        started = time.monotonic()
        limit = 5 if optional else max(options.timeout, 10)
        while (waited := time.monotonic() - started) < limit:
            self._on_wait()
            entries = [entry for entry in list(directory.entries.values()) if not entry["record"].gone]
            # Peers with a ticket have been admitted, so theirs are the swarm's settings.
            entries = [entry for entry in entries if entry["record"].ticket] or entries
            for entry in entries:
                if directory.identity in (entry["identity"], entry["identity"] | entry.get("changed", {})):
                    if reason := self._credentials.differences(entry["credentials"]):
                        raise InputError(
                            f"The swarm '{options.swarm}' turned this peer away: {reason}. "
                            "Use the members' code and data."
                        )
                    directory.identity = entry["identity"]
                    return
            # Members publish about once a second, so the entries that are seen first may lack a recent live change.
            if entries and waited > 3:
                reason = _refusal_reason(entries[0]["identity"], directory.identity)
                raise InputError(f"The swarm '{options.swarm}' turned this peer away: {reason}")
            if not entries and directory.node.signatures.rejected and waited > 2:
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

    def enter_group(self, patience: float | None = None) -> None:
        """Leave the current group, if any, and wait until this peer is connected to a new one."""
        self.leave_group()
        started = time.monotonic()
        failures = 0
        logged_wait = False
        reducer_seen_at = started  # a reducer is a peer that is not a client
        while (now := time.monotonic()) - started < (patience or self._options.patience):
            self.pulse()
            self._on_wait()
            expected = self._hooks.expected if not self._ever_joined and now - started < 30 else 0
            with self.directory.matchmaker() as matchmaker:
                group = matchmaker.decide(expected, self._idle_timeout)
                live = matchmaker.live
                name = matchmaker.own.name
            if group:
                try:
                    return self._join_group(group, name)
                except PeerLost as error:
                    failures += 1
                    # A peer that can never connect must give up, or it would block the others for ever.
                    if failures == _FIRST_TRIES and not self._ever_joined:
                        raise TrainingError(
                            f"This peer sees the swarm but cannot connect to its members ({error}). Behind a "
                            "firewall, use `transport: p2p` with `client: true`."
                        ) from None
                    self.leave_group()
            if not (self._options.client and all(record.client for record in live.values())):
                reducer_seen_at = now
            elif now - reducer_seen_at > self._options.timeout:
                raise TrainingError(
                    "Only clients are left, and a swarm of clients alone cannot train. Start a peer that "
                    "accepts connections, and resume with its address in sync.peers."
                )
            if not logged_wait and now - started > 1 and len(live) + 1 < self._options.min_peers:
                log.info(f"Waiting for peers: {len(live) + 1} here, and min_peers is {self._options.min_peers}.")
                logged_wait = True
            time.sleep(0.01)
        raise TrainingError(
            f"No group of {self._options.min_peers} peer(s) formed within `patience`. Resume when more are up."
        )

    def _join_group(self, group: Group, name: str) -> None:
        """Connect to the members of `group`, in which this peer is `name`. Raise PeerLost if that fails."""
        directory = self.directory
        names = [member for member, _ in group]
        directory.sync_now()
        if len(group) > 1:
            deadline = time.monotonic() + _CONNECT_SECONDS

            def keep_waiting() -> bool:
                with directory.matchmaker() as matchmaker:
                    return matchmaker.own.group == group and matchmaker.can_form() and time.monotonic() < deadline

            connecting = in_thread(partial(self._connect, group, names.index(name), self._traffic, keep_waiting))
            self.comm = self._await(connecting, keep_waiting)
        self.names = names
        self.rank = names.index(name)
        self._ever_joined = True
        directory.urgent = False
        others = [directory.entries[member] for member in names if member != name]
        self._hooks.group_formed([entry["addresses"][0] for entry in others if entry["addresses"]])

    def gather_when_ready(self, value: Any) -> list[Any]:
        """Gather `value` from all members, and wait for them as long as they make progress.

        The gather runs in a thread that may be abandoned, which is safe as it writes to none of the caller's memory.
        """
        comm = self.comm
        if comm is None:
            return [value]

        def group_is_intact() -> bool:
            with self.directory.matchmaker() as matchmaker:
                return matchmaker.holds(self._idle_timeout)

        comm.timeout = self._options.patience
        values = self._await(in_thread(partial(comm.gather, value)), group_is_intact)
        # Double the timeout after each failure, as the link may be slow and not broken.
        comm.timeout = self._options.timeout * 2 ** min(self.failures, 6)
        return values

    @property
    def _idle_timeout(self) -> float:
        """Return the seconds that a member may be idle. It is at least 3, as records arrive about once a second."""
        return max(self._options.timeout, 3.0)

    def _await(self, future: Future[T], keep_waiting: Callable[[], bool]) -> T:
        """Return the future's result, and pulse while waiting. Raise PeerLost once `keep_waiting` returns False."""
        log_at = time.monotonic() + max(self._options.timeout, _CONNECT_SECONDS)
        while keep_waiting() or future.done():
            try:
                return future.result(0.05)
            except TimeoutError:
                self.pulse()
                self._on_wait()
            if time.monotonic() > log_at:
                log_at += 300
                log.info("Waiting for a member that is slow, but still there.")
        raise PeerLost("A member has left or stopped answering.")

    def pulse(self) -> None:
        """Signal progress, and tell the others how long this peer may be idle: four times its longest recent gap."""
        now = time.monotonic()
        self._longest_gap = max(self._longest_gap * 0.9999, now - self._pulsed_at)
        self._pulsed_at = now
        slowest = max(4 * self._longest_gap, 0 if self.warmed_up else _FIRST_STEP_SECONDS)
        with self.directory.matchmaker() as matchmaker:
            matchmaker.pulse(slowest=round(slowest, 1), step=self.step)

    @property
    def furthest_step(self) -> int:
        """Return the highest step that any other peer has published, including peers that have left."""
        entries = list(self.directory.entries.values())
        steps = (entry["record"].step for entry in entries if entry["identity"] == self.directory.identity)
        return max(steps, default=0)

    def announce_finished(self) -> bool:
        """Mark this peer as finished, and return whether another one is waiting for a group or is about to."""
        directory = self.directory
        with directory.matchmaker() as matchmaker:
            matchmaker.pulse(finished=True, step=self.step)
            target_polls = directory.polls + 2  # one poll may already be under way
            deadline = time.monotonic() + 3
        while directory.polls < target_polls and time.monotonic() < deadline:
            directory.sync_now()
            time.sleep(0.01)
        with directory.matchmaker() as matchmaker:
            others = [
                entry["record"] for entry in directory.entries.values() if entry["identity"] == directory.identity
            ]
            return any(
                not (record.gone or record.finished or record.group or matchmaker.is_silent(record.name))
                for record in others
            )

    def should_regroup(self) -> bool:
        with self.directory.matchmaker() as matchmaker:
            return matchmaker.should_regroup()

    def leave_group(self) -> None:
        """Leave the group and seek a new one.

        The communicator is closed at once, or the other members would wait until their timeout.
        """
        if self.comm:
            self.comm.close()
        self.comm = None
        self.names = []
        with self.directory.matchmaker() as matchmaker:
            if not matchmaker.own.seeking:
                matchmaker.seek(time.monotonic())
            self.directory.notes = {}
        self.directory.sync_now()

    def close(self) -> None:
        if self.comm:
            self.comm.close()
        self.directory.close()
