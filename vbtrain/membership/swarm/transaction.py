"""What a group does over its communicator: bring every member to one state, and sum so that a result is whole or void.

A member commits a step once it holds the whole sum and has heard that everyone else does. A failure during that
vote can still leave some members one step ahead. Both outcomes are right, and `catch_up` settles it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Codec, Communicator, raw_bytes
from vbtrain.errors import PeerLost
from vbtrain.membership.base import Replica


def sum_and_vote(comm: Communicator, parts: Sequence[tuple[Tensor, Codec]]) -> None:
    """Raises PeerLost unless the sums may be used. The tensors are spoilt then."""
    for values, codec in parts:
        on_cpu = values.cpu()
        comm.all_reduce(on_cpu, codec)
        if on_cpu is not values:
            values.copy_(on_cpu)
    comm.gather(True)


def catch_up(
    comm: Communicator, replica: Replica, standings: Sequence[Sequence[object]], pulse: Callable[[], None]
) -> None:
    """`standings` holds each member's step and checksum. All take the state of the most advanced."""
    source = max(range(comm.size), key=lambda rank: (standings[rank][0], rank in comm.reducers, -rank))
    behind = [rank for rank in range(comm.size) if standings[rank] != standings[source]]
    hub = source if source in comm.reducers else comm.reducers[0]  # two clients have no connection
    for sender, receivers in (
        (source, [rank for rank in behind if rank == hub]),
        (hub, [r for r in behind if r != hub]),
    ):
        if comm.rank == sender and receivers:
            _send(comm, replica.state_dict(), receivers, pulse)
        elif comm.rank in receivers:
            replica.load_state_dict(_receive(comm, sender, pulse))


def _send(comm: Communicator, state: dict[str, Any], receivers: list[int], pulse: Callable[[], None]) -> None:
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    index = {name: [str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in tensors.items()}
    comm.swap([{name: value for name, value in state.items() if name not in tensors}, index], receivers, [])
    for tensor in filter(Tensor.numel, tensors.values()):
        comm.exchange(dict.fromkeys(receivers, raw_bytes(tensor)), {})
        pulse()


def _receive(comm: Communicator, sender: int, pulse: Callable[[], None]) -> dict[str, Any]:
    """Nothing is adopted until all of it has come."""
    try:
        state, index = comm.swap(None, [], [sender])[sender]
        tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in index.items()}
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PeerLost(f"A member's state did not arrive whole: {error}") from None
    for tensor in filter(Tensor.numel, tensors.values()):
        comm.exchange({}, {sender: tensor.view(-1).view(torch.uint8)})
        pulse()
    return state | tensors
