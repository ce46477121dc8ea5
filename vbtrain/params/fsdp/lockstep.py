"""Run the collectives of a sharded model in lockstep, so that a worker that drops out does not hang the rest.

Workers meet before a collective to check that all have come to the same one. Once a pass has had the same collectives
twice, they meet only at its start and its end. At the start each promises to take part in all that came last time. A
worker that then gives up, or takes another path, keeps its promise with substitutes, and says so at the next meeting.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from vbtrain.comm.group import WorkerGroup
from vbtrain.devices.base import Device, is_out_of_memory
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import Abandoned, PeerLost, TrainingError
from vbtrain.interrupts import uninterruptible
from vbtrain.params.fsdp.recycler import Recycler
from vbtrain.params.lockstep import Lockstep

_SAME_UNITS = (
    "All workers must call the same units of a sharded model (the modules that FSDP wraps), in the same order, in "
    "callbacks too. If only some samples use a unit, name a larger one in `model.units`."
)
_GIVEN_UP = "Another worker has given up this step, as after running out of memory."
# A unit's unsharded weights leave holes in the heap that the next unit's do not reuse. Unless freed memory is released
# regularly, the holes grow larger than the shards.
_RELEASE_EVERY = 16


@dataclass(frozen=True)
class Collective:
    """One collective of a pass. It can be promised only if it has a `substitute`."""

    name: str
    size: float = math.inf  # the bytes of its buffer
    # Takes part in it outside a pass, with a buffer of that many bytes.
    substitute: Callable[[Tensor], None] = field(default=lambda _: None, compare=False)


class ShardLockstep(Lockstep):
    """A pass cannot go on without the other workers' shards, so it raises Abandoned once one of them has given up."""

    def __init__(self, group: WorkerGroup, device: Device) -> None:
        super().__init__(group.gather, _SAME_UNITS)
        self._device = device
        self.buffers = Recycler()
        self.under_way: list[Callable[[], object]] = []  # a wait for each collective that has not been awaited yet
        self._collectives = 0
        self._spare = torch.empty(0, dtype=torch.uint8)
        self._pass: str | None = None  # the kind of the running pass
        self._history: list[Collective] = []  # of the running pass
        self._promised = deque[Collective]()
        # For each kind of pass and first collective: the last such pass, and the same if it repeated the one before.
        self._latest: dict[tuple[str | None, Collective], list[Collective]] = {}
        self._expected: dict[tuple[str | None, Collective], list[Collective]] = {}

    def lend(self, sums: Tensor) -> None:
        """Take the gradient sums as the memory in which a worker that has run out of it keeps its promises.

        No larger collective is promised. All workers call this.
        """
        self._spare = sums.view(torch.uint8)[: min(self._gather(sums.nbytes))]

    def watch_forward_passes(self, model: nn.Module) -> None:
        """Make each call of the model a pass, except one that a backward pass repeats."""

        def outside_backward(action: Callable[[], None]) -> Callable[..., None]:
            return torch.compiler.disable(lambda *_: None if self._pass == "backward" else action())

        model.register_forward_pre_hook(outside_backward(lambda: self.begin_pass("forward")), prepend=True)
        model.register_forward_hook(outside_backward(self.end_pass))
        model.register_forward_hook(outside_backward(self.leave_pass), always_call=True)

    def begin_pass(self, kind: str) -> None:
        self._pass = kind
        self._history = []

    def end_pass(self) -> None:
        """Check that all workers have had the same collectives in this pass, and remember them."""
        kind = self._pass
        self._pass = None
        if kind and self._history:
            self._announce(f"the end of a {kind} pass")
            key = (kind, self._history[0])
            self._expected[key] = self._history if self._history == self._latest.get(key) else []
            self._latest[key] = self._history
        self._await_all()

    def leave_pass(self) -> None:
        """Leave a pass that may have failed. The promises for which there is no memory now are kept by `rollback`."""
        self._pass = None
        try:
            self._keep_promises()
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) or isinstance(error, PeerLost)):
                raise

    @contextmanager
    def collective(self, collective: Collective) -> Iterator[None]:
        """Run the block as this collective, once it is sure that all workers will take part."""
        self._collectives += 1
        if self._collectives % _RELEASE_EVERY == 0 and self._device.torch_device.type == "cpu":
            release_freed_memory()
        with uninterruptible():
            if self._promised and self._promised[0] == collective:
                self._history.append(self._promised.popleft())
            else:
                self._announce(collective.name)
                self._promise_after(collective)
            with _too_late_to_give_up(collective):
                yield

    def meet(self, name: str, value: Any = None) -> list[Any]:
        values = self._meet(name, value)
        if self._pass:  # BatchNorm's exchanges come here. A promise must not reach past one, as substitutes skip it.
            self._history.append(Collective(name))
        return values

    def _announce(self, name: str) -> None:
        if not self._meet(name, None):
            raise Abandoned(_GIVEN_UP)

    def _meet(self, name: str, value: Any) -> list[Any]:
        """Meet the others. A worker that leaves the promised path says where, as all must have left it there."""
        if self._promised:
            name += f" (in place of the pass's collective {len(self._history) + 1}, {self._promised[0].name})"
            self._keep_promises()
        return super().meet(name, value)

    def _promise_after(self, collective: Collective) -> None:
        """Record a collective on which all have agreed, and promise the next ones if the pass goes as expected."""
        if self._pass:
            self._history.append(collective)
            done = len(self._history)
            expected = self._expected.get((self._pass, self._history[0]), [])
            if expected[:done] == self._history:
                self._promised.extend(takewhile(lambda each: each.size <= len(self._spare), expected[done:]))

    @torch.no_grad()
    def _keep_promises(self, memory: Tensor | None = None) -> None:
        """Take part in the promised collectives that this worker will not reach, in `memory` or in new memory."""
        with uninterruptible():
            self._await_all()
            while self._promised:
                size = int(self._promised[0].size)
                buffer = self._spare.new_empty(size) if memory is None else memory[:size]
                collective = self._promised.popleft()
                with _too_late_to_give_up(collective):
                    collective.substitute(buffer)
                if memory is not None:
                    buffer.zero_()  # the padding between the sums must stay zero

    def _await_all(self) -> None:
        while self.under_way:
            self.under_way.pop(0)()

    def _give_up_pass(self) -> None:
        self._pass = None
        if self._promised and self._spare.is_cuda:
            torch.cuda.synchronize(self._spare.device)  # FSDP's streams may still be adding to the sums
        while self.under_way or self._promised:  # after a loss each one fails at once, and none may be left for later
            with suppress(PeerLost):
                self._keep_promises(self._spare)

    def rollback(self) -> None:
        self._give_up_pass()
        super().rollback()

    @contextmanager
    def preserving(self, thorough: bool) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._give_up_pass()
            raise


@contextmanager
def _too_late_to_give_up(collective: Collective) -> Iterator[None]:
    """Make running out of memory within a collective fatal, since the other workers can no longer be told."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise TrainingError(
                f"Out of memory in {collective.name}. Use more `model.shards`, or name smaller modules in "
                "`model.units`."
            ) from None
        raise
