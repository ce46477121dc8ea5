"""The membership and the commit, under seeded delays, crashes, freezes and partitions."""

import random

import pytest

from vbtrain.membership.matchmaking import Matchmaker, Record

TICK, TIMEOUT, STORM, CALM = 0.1, 5.0, 60.0, 45.0


class Peer:
    def __init__(self, name, min_peers, now):
        self.name, self.membership = name, Matchmaker(Record(name), min_peers)
        self.frozen_until, self.side, self.since, self.linked = 0.0, 0, now, False
        self.history = ()  # the group that committed each step: it stands for the weights
        self.membership.seek(now)

    def seek(self, now):
        self.membership.seek(now)
        self.linked = False


def run_groups(peers, now, chance, stormy, min_peers):
    for peer in peers.values():
        group = peer.membership.own.group
        if not group or peer.frozen_until > now:
            continue
        members = [peers.get(name) for name, _ in group]
        present = all(
            m and m.membership.own.group == group and m.frozen_until <= now and m.side == peer.side for m in members
        )
        if not present:
            if not (
                peer.membership.holds(TIMEOUT) if peer.linked else peer.membership.can_form() and now - peer.since < 10
            ):
                peer.seek(now)
        elif peer is members[0]:
            assert len(members) >= min_peers
            if not peer.linked:
                newest = max((member.history for member in members), key=len)
                for member in members:
                    member.history, member.linked = newest, True
            assert len({member.history for member in members}) == 1
            torn = stormy and chance.random() < 0.02  # the vote reaches only some
            regroup = torn or any(member.membership.should_regroup() for member in members)
            for member in members:
                if not torn or chance.random() < 0.5:
                    member.history += (hash(group),)
                if regroup:
                    member.seek(now)


def disturb(peers, now, chance, min_peers):
    event, victim = chance.choice(["join", "crash", "freeze", "split", "heal"]), chance.choice(list(peers.values()))
    if event == "join" and len(peers) < 7:
        name = f"{chance.getrandbits(24):06x}"
        peers[name] = Peer(name, min_peers, now)
    elif event == "crash" and len(peers) > min_peers:
        del peers[victim.name]
    elif event == "freeze":
        victim.frozen_until = now + chance.uniform(1, 15)
    elif event in ("split", "heal"):
        for peer in peers.values():
            peer.side = chance.randrange(2) if event == "split" else 0


@pytest.mark.parametrize("seed", range(40))
def test_after_any_storm_there_is_one_group_and_one_model(seed):
    chance, min_peers = random.Random(seed), 1 + seed % 3
    peers = {name: Peer(name, min_peers, 0.0) for name in ("1a", "5b", "9c", "ed")}
    in_flight, stores, settled = [], ({}, {}), None
    for tick in range(int((STORM + CALM) / TICK)):
        now = tick * TICK
        if now < STORM and chance.random() < 0.03:
            disturb(peers, now, chance, min_peers)
        for peer in peers.values():
            peer.side *= now < STORM
            if peer.frozen_until > now:
                continue
            peer.membership.pulse()
            if chance.random() < 0.4:
                in_flight.append(
                    (now + chance.expovariate(1.5 if now < STORM else 10), peer.side, peer.membership.publish())
                )
            if chance.random() < 0.4:
                peer.membership.observe(stores[peer.side].values(), now)
            if peer.membership.own.seeking and peer.membership.decide(patience=TIMEOUT):
                peer.since = now
        for _, side, record in (each for each in in_flight if each[0] <= now):
            stores[side][record.name] = record  # a late one overwrites a newer
        in_flight = [each for each in in_flight if each[0] > now]
        run_groups(peers, now, chance, now < STORM, min_peers)
        if tick == int((STORM + CALM - 10) / TICK):
            settled = {peer.membership.own.group for peer in peers.values()}
    (group,) = {peer.membership.own.group for peer in peers.values()}
    assert sorted(name for name, _ in group) == sorted(peers) and settled == {group}
    assert len({peer.history for peer in peers.values()}) == 1


def test_a_newcomer_waits_for_a_group_at_work_and_clients_alone_form_none():
    newcomer, working = Matchmaker(Record("a"), 1), Record("b", ticket=1, group=(("b", 1),))
    newcomer.seek(0)
    for second in range(20):
        newcomer.observe([Record("b", False, second + 1, second, 1, working.group)], second)
        assert not newcomer.decide(patience=5)
    newcomer.observe([Record("b", beat=99, ticket=2)], 20)
    assert newcomer.decide() == (("a", 1), ("b", 2))

    client = Matchmaker(Record("a", client=True), 1)
    client.seek(0)
    client.observe([Record("b", client=True, beat=1, ticket=1)], 1)
    assert not client.decide()
