"""Notices what other code does to the model's parameters, and follows it or stops. docs/pytorch.md has the rules.

An assignment to `.data` shows in a parameter's address, and an in-place operation in its version. An in-place
operation on `.data` shows only in the values, so those have checksums wherever a missed edit could do harm.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vbtrain.comm.stats import Finding, StepStats
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import UsageError, WarnOnce
from vbtrain.names import listed, unwrapped
from vbtrain.params.bits import bits, checksums
from vbtrain.params.edits import ForwardEdits
from vbtrain.params.homes import Homes

# An in-place edit can be taken back only from a copy. In its first steps a small model gets copies of everything,
# which shows the parameters that need one from then on.
_FIRST_STEPS = 2
SMALL_BYTES = 256 << 20


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {unwrapped(name): parameter for name, parameter in model.named_parameters()}


class ParameterWatch:
    """It outlives a change of layout. `strict`: the result must not depend on how the batch is cut."""

    def __init__(self, model: nn.Module, strict: bool) -> None:
        self._model = model
        self._strict = strict
        self._warn = WarnOnce()
        self._steps = 0
        self._overwritten: set[str] = set()  # since the last update
        self._in_micro_batch = False
        self._edited = {  # the parameters that forward passes are known to write to
            unwrapped(f"{name}.weight".lstrip("."))
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }

    def attach(self, trained: Mapping[str, Tensor]) -> None:
        """These parameters are at home now."""
        self._trained = trained
        self._survey({name: parameter.data for name, parameter in trained.items()})

    def _survey(self, trained_homes: dict[str, Tensor]) -> None:
        parameters = named_parameters(self._model)
        present = set(map(id, parameters.values()))
        trained = set(map(id, self._trained.values()))
        if gone := [name for name, parameter in self._trained.items() if id(parameter) not in present]:
            raise UsageError(
                f"The parameter {listed(gone)} was replaced or removed, so the optimizer holds a tensor that the "
                "model no longer uses. Copy into the parameter, or replace it before making the optimizer."
            )
        # Pruning, say, keeps the parameter and gives it another name.
        self.renamed = [name for name, parameter in self._trained.items() if parameters.get(name) is not parameter]
        self._tables = [table for module in self._model.modules() for table in (module._parameters, module._modules)]
        self._members = self._list_members()
        self.untrained = {
            name: parameter
            for name, parameter in parameters.items()
            if id(parameter) not in trained and type(parameter) is nn.Parameter and parameter.layout == torch.strided
        }
        self.homes = Homes({**self.untrained, **self._trained}, trained_homes)
        self._small = sum(tensor.nbytes for tensor in self.homes.tensors.values()) <= SMALL_BYTES
        self.forget_values()

    def forget_values(self) -> None:
        """The engine itself has written to all parameters."""
        self._unoptimized: dict[str, int] = {}

    def _list_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._tables)))

    def check_members(self) -> None:
        members = self._list_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._survey({name: self.homes.tensors[name] for name in self._trained})

    @property
    def wary(self) -> bool:
        """Whether all parameters are lent copies while other code runs."""
        return self._small and self._steps < _FIRST_STEPS

    def moved(self) -> list[str]:
        """The trained parameters that are not at home. The others may stay wherever they have gone."""
        if not (away := self.homes.away()):
            return []
        if misfits := [name for name in away if name in self._trained and not self.homes.fits(name)]:
            raise UsageError(
                f"The parameter {listed(misfits)} was moved or cast, or resized, after the engine was made. "
                "Do that before."
            )
        free = [name for name in away if name not in self._trained]
        for name in free if len(free) < len(away) else ():  # after a swap it may lie in a trained parameter's home
            self.homes.parameters[name].data = self.homes.parameters[name].data.clone()
        self.homes.settle(free)
        return [name for name in away if name in self._trained]

    def begin_step(self) -> None:
        self.edits = ForwardEdits()
        self._before: dict[str, Tensor] = {}
        # A gradient that no optimizer of ours takes is this worker's own sum, and no basis for an update.
        loose = {name: parameter for name, parameter in self.untrained.items() if parameter.requires_grad}
        before = self._unoptimized
        self._unoptimized = dict(zip(loose, checksums(list(loose.values())), strict=True))
        self._stepped = [name for name, value in self._unoptimized.items() if before.get(name, value) != value]

    def copied(self) -> list[str]:
        """The parameters that get a copy for each micro-batch."""
        names = self.homes.parameters
        return list(names) if self.wary else [name for name in self._edited if name in names]

    def _read_versions(self) -> list[int]:
        return [parameter._version for parameter in self.homes.parameters.values()]

    def begin_micro_batch(self, copied: list[str]) -> None:
        self.homes.lend(copied)
        self._versions = self._read_versions()
        self._in_micro_batch = True

    def end_micro_batch(self, await_weights: Callable[[], None]) -> None:
        homes = self.homes
        away = self.homes.away()
        self._in_micro_batch = False
        if (versions := self._read_versions()) != self._versions:
            names = {name for name, a, b in zip(homes.parameters, versions, self._versions, strict=True) if a != b}
            self._edited |= names
            self._overwritten |= names - set(away)
        for name in filter(homes.fits, away):
            await_weights()
            values = homes.bring_back(name)
            home = homes.tensors[name]
            if (changed := bits(values) != bits(home)).any():
                self._edited.add(name)
                self._before[name] = self._before[name] if name in self._before else home.clone()
                self.edits.add(name, changed, values)
        if away:
            self.moved()

    def abandon(self) -> None:
        for name in filter(self.homes.fits, self.homes.away() if self._in_micro_batch else ()):
            self.homes.bring_back(name)
        self._in_micro_batch = False

    def end_backward(self, stats: StepStats, overwritten: list[str], pass_on: bool) -> None:
        """`overwritten` are those whose checksums have changed. With `pass_on` the other workers must be given them."""
        self._overwritten.update(overwritten)
        for name in self._overwritten & self.homes.tensors.keys():
            if pass_on or name in self.untrained:
                home = self.homes.tensors[name]
                self.edits.add(name, torch.ones_like(home, dtype=torch.bool), home.clone())
        stats.note(Finding.EDITED, self.edits.changed)
        stats.note(Finding.CONFLICT, self.edits.conflicts)
        stats.note(Finding.OVERWRITTEN, self._overwritten)
        stats.note(Finding.STEPPED, self._stepped)
        self.check_members()
        stats.note(Finding.RENAMED, self.renamed)
        stats.redo |= bool(self.renamed)

    def judge(self, stats: StepStats) -> None:
        """All workers call this with the same statistics, and so stop together."""
        self._edited.update(stats.found(Finding.EDITED), stats.found(Finding.OVERWRITTEN))
        if names := stats.found(Finding.STEPPED):
            self._object(
                f"The parameter {listed(names)} needs a gradient, is in none of the engine's optimizers, and was "
                "changed by something else. Its `.grad` is one worker's sum, not the batch's mean. Give the engine "
                "every optimizer, as in Engine(model, [first, second], ...), or freeze the parameter.",
                "stepped",
            )
        if names := sorted({*stats.found(Finding.CONFLICT), *self.edits.conflicts}):
            self._object(
                f"The forward pass writes to the parameter {listed(names)}, and gives it other values in each "
                "micro-batch, where a whole batch would give one. Make it a buffer, or if this initialises it, "
                "run one forward pass before training.",
                "conflict",
            )
        if (names := stats.found(Finding.OVERWRITTEN)) and (self._strict or stats.micro_batches > 1):
            self.warn_of_overwriting(names)

    def warn_of_overwriting(self, names: list[str]) -> None:
        self._edited.update(names)
        if fresh := self._warn.fresh(names):
            self._warn(
                f"The parameter {listed(fresh)} was edited in place, so this once the edit was made by every "
                "micro-batch or worker that came to it. A clamp or a copy does no harm that way; any other edit "
                "makes the result depend on the workers, also under `exact`. Assign to `.data` instead.",
                own_news=True,
            )

    def _object(self, message: str, topic: str) -> None:
        if self._strict:
            raise UsageError(message)
        self._warn(message, topic)

    def edited_values(self, name: str) -> Tensor:
        """What the parameter holds after this step's edits. Gossip may have mixed it since they were made."""
        home = self.homes.tensors[name]
        values = self.edits.values[name]
        if name in self._before:
            values = torch.where(home == self._before[name], values, values + (home - self._before[name]))
        return torch.where(self.edits.changed[name], values, home)

    def end_step(self) -> None:
        self._steps = self._steps + 1
        self._overwritten = set()
        if self._steps == _FIRST_STEPS:  # the heap would keep the room of those copies for good
            release_freed_memory()

    @contextmanager
    def without_trace(self, thorough: bool) -> Iterator[None]:
        """Take back what the block does to parameters. `thorough` also covers `train()` and edits not yet seen."""
        names = {name for name in self._edited if name in self.homes.parameters}
        if thorough:
            names |= self.homes.parameters.keys() if self._small else self._edited_by_modes()
        homes = Homes(self.homes.parameters if thorough else {name: self.homes.parameters[name] for name in names})
        homes.lend(names)
        try:
            yield
        finally:
            for name in homes.away():
                homes.bring_back(name)

    def _edited_by_modes(self) -> set[str]:
        """An adapter that `eval()` folds into a weight comes out again with a rounding error."""
        own_modes = [module for module in self._model.modules() if type(module).train is not nn.Module.train]
        held = {id(parameter) for module in own_modes if self._strict for parameter in module.parameters(False)}
        return {name for name, parameter in self.homes.parameters.items() if id(parameter) in held}
