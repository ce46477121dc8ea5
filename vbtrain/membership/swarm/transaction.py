"""What a group does over its link: bring every member to one state, and sum so that a result is whole or void.

A member commits a step once it holds the whole sum and has heard that everyone else does. A failure during that
vote can still leave some members one step ahead. Both outcomes are right, and `catch_up` settles it.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vbtrain.comm.communicator import Link, Wire, raw_bytes
from vbtrain.comm.reducer import Replica, Snapshot
from vbtrain.errors import PeerLost


def sum_and_vote(link: Link, parts: Sequence[tuple[Tensor, Wire]]) -> None:
    """Raises PeerLost unless the sums may be used. The tensors are spoilt then."""
    for values, wire in parts:
        on_cpu = values.cpu()
        link.all_reduce(on_cpu, wire)
        if on_cpu is not values:
            values.copy_(on_cpu)
    link.gather(True)


def catch_up(link: Link, replica: Replica, standings: Sequence[Sequence[object]], pulse: Callable[[], None]) -> None:
    """`standings` holds each member's step and checksum. All take the state of the most advanced."""
    source = max(range(link.size), key=lambda rank: (standings[rank][0], rank in link.reducers, -rank))
    behind = [rank for rank in range(link.size) if standings[rank] != standings[source]]
    hub = source if source in link.reducers else link.reducers[0]  # two clients have no connection
    for sender, receivers in (
        (source, [rank for rank in behind if rank == hub]),
        (hub, [r for r in behind if r != hub]),
    ):
        if link.rank == sender and receivers:
            _send(link, replica.export(), receivers, pulse)
        elif link.rank in receivers:
            replica.adopt(_receive(link, sender, pulse))


def _send(link: Link, snapshot: Snapshot, receivers: list[int], pulse: Callable[[], None]) -> None:
    index = {
        name: [str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in snapshot.tensors.items()
    }
    link.swap([snapshot.state, index], receivers, [])
    for tensor in filter(Tensor.numel, snapshot.tensors.values()):
        link.exchange(dict.fromkeys(receivers, raw_bytes(tensor)), {})
        pulse()


def _receive(link: Link, sender: int, pulse: Callable[[], None]) -> Snapshot:
    """Nothing is adopted until all of it has come."""
    try:
        state, index = link.swap(None, [], [sender])[sender]
        tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in index.items()}
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PeerLost(f"A member's state did not arrive whole: {error}") from None
    for tensor in filter(Tensor.numel, tensors.values()):
        link.exchange({}, {sender: tensor.view(-1).view(torch.uint8)})
        pulse()
    return Snapshot(state, tensors)
