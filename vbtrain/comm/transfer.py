"""Send a state, which has named tensors and JSON values, from one member to others."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vbtrain.comm.communicator import Communicator, raw_bytes
from vbtrain.errors import PeerLost

Pulse = Callable[[], None]  # called after each tensor, to show progress


def send_state(
    comm: Communicator, state: dict[str, Any], receivers: Sequence[int], pulse: Pulse = lambda: None
) -> None:
    """Send the JSON values with an index of the tensors, and then each tensor."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    index = {name: [str(tensor.dtype).removeprefix("torch."), tensor.shape] for name, tensor in tensors.items()}
    comm.exchange_json([{name: value for name, value in state.items() if name not in tensors}, index], receivers, [])
    for tensor in filter(Tensor.numel, tensors.values()):
        comm.exchange(dict.fromkeys(receivers, raw_bytes(tensor)), {})
        pulse()


def receive_state(comm: Communicator, sender: int, pulse: Pulse = lambda: None) -> dict[str, Any]:
    """Return the state that `send_state` sends. It goes into new tensors, so a failed transfer changes nothing."""
    try:
        state, index = comm.exchange_json(None, [], [sender])[sender]
        tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in index.items()}
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise PeerLost(f"A member's state did not arrive whole: {error}") from None
    for tensor in filter(Tensor.numel, tensors.values()):
        comm.exchange({}, {sender: tensor.view(-1).view(torch.uint8)})
        pulse()
    return dict(state) | tensors
