"""These collectives bring a group's members to the same state, and sum tensors as a transaction.

A member commits a step once it holds the whole sum and has heard that everyone else does. A failure during that
vote can still leave some members one step ahead. Both states are valid, and `catch_up` makes them equal again.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from vbtrain.comm.communicator import Codec, Communicator
from vbtrain.comm.transfer import receive_state, send_state
from vbtrain.membership.base import MemberState


def sum_and_vote(comm: Communicator, parts: Sequence[tuple[Tensor, Codec]]) -> None:
    """All-reduce each tensor in place, then wait until every member confirms that it has the sums.

    Raise PeerLost if the sums must not be used. The tensors' contents are then undefined.
    """
    for values, codec in parts:
        on_cpu = values.cpu()
        comm.all_reduce(on_cpu, codec)
        if on_cpu is not values:
            values.copy_(on_cpu)
    comm.gather(True)


def catch_up(
    comm: Communicator, state: MemberState, positions: Sequence[Sequence[object]], pulse: Callable[[], None]
) -> None:
    """Give every member the state of the most advanced one. `positions` holds each member's step and checksum."""
    source = max(range(comm.size), key=lambda rank: (positions[rank][0], rank in comm.reducers, -rank))
    behind = [rank for rank in range(comm.size) if positions[rank] != positions[source]]
    # Two clients have no connection to each other, so a client's state is forwarded by a reducer.
    hub = source if source in comm.reducers else comm.reducers[0]
    source_to_hub = (source, [rank for rank in behind if rank == hub])
    hub_to_others = (hub, [rank for rank in behind if rank != hub])
    for sender, receivers in (source_to_hub, hub_to_others):
        if comm.rank == sender and receivers:
            send_state(comm, state.state_dict(), receivers, pulse)
        elif comm.rank in receivers:
            state.load_state_dict(receive_state(comm, sender, pulse))
