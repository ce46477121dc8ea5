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
from vbtrain.params.storage import ParameterStorage

# An in-place edit can be taken back only from a copy. In its first steps a small model gets copies of everything,
# which shows the parameters that need one from then on.
_PROBING_STEPS = 2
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
        self._scan_model({name: parameter.data for name, parameter in trained.items()})

    def _scan_model(self, trained_storage: dict[str, Tensor]) -> None:
        parameters = named_parameters(self._model)
        present = set(map(id, parameters.values()))
        trained = set(map(id, self._trained.values()))
        if missing := [name for name, parameter in self._trained.items() if id(parameter) not in present]:
            raise UsageError(
                f"The parameter {listed(missing)} was replaced or removed, so the optimizer holds a tensor that the "
                "model no longer uses. Copy into the parameter, or replace it before making the optimizer."
            )
        # Pruning, say, keeps the parameter and gives it another name.
        self.renamed = [name for name, parameter in self._trained.items() if parameters.get(name) is not parameter]
        self._module_dicts = [
            table for module in self._model.modules() for table in (module._parameters, module._modules)
        ]
        self._members = self._list_members()
        self.untrained = {
            name: parameter
            for name, parameter in parameters.items()
            if id(parameter) not in trained and type(parameter) is nn.Parameter and parameter.layout == torch.strided
        }
        self.storage = ParameterStorage({**self.untrained, **self._trained}, trained_storage)
        self._is_small = sum(tensor.nbytes for tensor in self.storage.tensors.values()) <= SMALL_BYTES
        self.forget_checksums()

    def forget_checksums(self) -> None:
        """The engine itself has written to all parameters."""
        self._unoptimized_checksums: dict[str, int] = {}

    def _list_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._module_dicts)))

    def check_members(self) -> None:
        members = self._list_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._scan_model({name: self.storage.tensors[name] for name in self._trained})

    @property
    def clones_all(self) -> bool:
        """Whether all parameters are lent copies while other code runs."""
        return self._is_small and self._steps < _PROBING_STEPS

    def moved(self) -> list[str]:
        """The trained parameters that are not at home. The others may stay wherever they have gone."""
        if not (displaced := self.storage.displaced()):
            return []
        if incompatible := [
            name for name in displaced if name in self._trained and not self.storage.is_compatible(name)
        ]:
            raise UsageError(
                f"The parameter {listed(incompatible)} was moved or cast, or resized, after the engine was made. "
                "Do that before."
            )
        untrained_moved = [name for name in displaced if name not in self._trained]
        for name in (
            untrained_moved if len(untrained_moved) < len(displaced) else ()
        ):  # after a swap it may lie in a trained parameter's home
            self.storage.parameters[name].data = self.storage.parameters[name].data.clone()
        self.storage.adopt(untrained_moved)
        return [name for name in displaced if name in self._trained]

    def begin_step(self) -> None:
        self.edits = ForwardEdits()
        self._values_before_edit: dict[str, Tensor] = {}
        # A gradient that no optimizer of ours takes is this worker's own sum, and no basis for an update.
        unoptimized = {name: parameter for name, parameter in self.untrained.items() if parameter.requires_grad}
        before = self._unoptimized_checksums
        self._unoptimized_checksums = dict(zip(unoptimized, checksums(list(unoptimized.values())), strict=True))
        self._stepped_elsewhere = [
            name for name, value in self._unoptimized_checksums.items() if before.get(name, value) != value
        ]

    def copied(self) -> list[str]:
        """The parameters that get a copy for each micro-batch."""
        names = self.storage.parameters
        return list(names) if self.clones_all else [name for name in self._edited if name in names]

    def _read_versions(self) -> list[int]:
        return [parameter._version for parameter in self.storage.parameters.values()]

    def begin_micro_batch(self, copied: list[str]) -> None:
        self.storage.clone(copied)
        self._versions = self._read_versions()
        self._in_micro_batch = True

    def end_micro_batch(self, await_weights: Callable[[], None]) -> None:
        storage = self.storage
        displaced = self.storage.displaced()
        self._in_micro_batch = False
        if (versions := self._read_versions()) != self._versions:
            names = {name for name, a, b in zip(storage.parameters, versions, self._versions, strict=True) if a != b}
            self._edited |= names
            self._overwritten |= names - set(displaced)
        for name in filter(storage.is_compatible, displaced):
            await_weights()
            values = storage.restore(name)
            stored = storage.tensors[name]
            if (changed := bits(values) != bits(stored)).any():
                self._edited.add(name)
                self._values_before_edit[name] = (
                    self._values_before_edit[name] if name in self._values_before_edit else stored.clone()
                )
                self.edits.add(name, changed, values)
        if displaced:
            self.moved()

    def abandon(self) -> None:
        for name in filter(self.storage.is_compatible, self.storage.displaced() if self._in_micro_batch else ()):
            self.storage.restore(name)
        self._in_micro_batch = False

    def end_backward(self, stats: StepStats, overwritten: list[str], broadcast: bool) -> None:
        """`overwritten` are those whose checksums have changed. With `pass_on` the other workers must be given them."""
        self._overwritten.update(overwritten)
        for name in self._overwritten & self.storage.tensors.keys():
            if broadcast or name in self.untrained:
                stored = self.storage.tensors[name]
                self.edits.add(name, torch.ones_like(stored, dtype=torch.bool), stored.clone())
        stats.note(Finding.EDITED, self.edits.changed)
        stats.note(Finding.CONFLICT, self.edits.conflicts)
        stats.note(Finding.OVERWRITTEN, self._overwritten)
        stats.note(Finding.STEPPED, self._stepped_elsewhere)
        self.check_members()
        stats.note(Finding.RENAMED, self.renamed)
        stats.redo |= bool(self.renamed)

    def check_findings(self, stats: StepStats) -> None:
        """All workers call this with the same statistics, and so stop together."""
        self._edited.update(stats.found(Finding.EDITED), stats.found(Finding.OVERWRITTEN))
        if names := stats.found(Finding.STEPPED):
            self._raise_or_warn(
                f"The parameter {listed(names)} needs a gradient, is in none of the engine's optimizers, and was "
                "changed by something else. Its `.grad` is one worker's sum, not the batch's mean. Give the engine "
                "every optimizer, as in Engine(model, [first, second], ...), or freeze the parameter.",
                "stepped",
            )
        if names := sorted({*stats.found(Finding.CONFLICT), *self.edits.conflicts}):
            self._raise_or_warn(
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

    def _raise_or_warn(self, message: str, topic: str) -> None:
        if self._strict:
            raise UsageError(message)
        self._warn(message, topic)

    def edited_values(self, name: str) -> Tensor:
        """What the parameter holds after this step's edits. Gossip may have mixed it since they were made."""
        stored = self.storage.tensors[name]
        values = self.edits.values[name]
        if name in self._values_before_edit:
            values = torch.where(
                stored == self._values_before_edit[name], values, values + (stored - self._values_before_edit[name])
            )
        return torch.where(self.edits.changed[name], values, stored)

    def end_step(self) -> None:
        self._steps = self._steps + 1
        self._overwritten = set()
        if self._steps == _PROBING_STEPS:  # the heap would keep the room of those copies for good
            release_freed_memory()

    @contextmanager
    def without_trace(self, thorough: bool) -> Iterator[None]:
        """Take back what the block does to parameters. `thorough` also covers `train()` and edits not yet seen."""
        names = {name for name in self._edited if name in self.storage.parameters}
        if thorough:
            names |= self.storage.parameters.keys() if self._is_small else self._edited_by_modes()
        storage = ParameterStorage(
            self.storage.parameters if thorough else {name: self.storage.parameters[name] for name in names}
        )
        storage.clone(names)
        try:
            yield
        finally:
            for name in storage.displaced():
                storage.restore(name)

    def _edited_by_modes(self) -> set[str]:
        """An adapter that `eval()` folds into a weight comes out again with a rounding error."""
        custom_train_modules = [module for module in self._model.modules() if type(module).train is not nn.Module.train]
        parameter_ids = {
            id(parameter) for module in custom_train_modules if self._strict for parameter in module.parameters(False)
        }
        return {name for name, parameter in self.storage.parameters.items() if id(parameter) in parameter_ids}
