"""Detect what other code does to the model's parameters, and either apply it or raise. docs/pytorch.md has the rules.

An assignment to `.data` changes a parameter's address, and an in-place operation changes its version counter. An
in-place operation on `.data` changes only the values, so those are checksummed wherever a missed edit could do harm.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vbtrain.comm.stats import Finding, Retry, StepStats
from vbtrain.devices.base import Device
from vbtrain.devices.malloc import release_freed_memory
from vbtrain.errors import UsageError, WarnOnce
from vbtrain.names import listed, unwrapped
from vbtrain.params.bits import checksums, device_checksums, differing
from vbtrain.params.edits import ForwardEdits
from vbtrain.params.storage import ParameterStorage

# An in-place edit can be undone only if it was made to a clone. In its first steps, a model of at most SMALL_BYTES has
# all its parameters cloned, which reveals those that need a clone from then on.
_PROBING_STEPS = 2
SMALL_BYTES = 256 << 20
_VERSION = operator.attrgetter("_version")


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters by name, without the prefixes that wrapper modules add."""
    return {unwrapped(name): parameter for name, parameter in model.named_parameters()}


def describe_outside_update(names: list[str]) -> str:
    return (
        f"The parameter {listed(names)} needs a gradient, is in none of the engine's optimizers, and is changed by "
        "something else. What engine.backward() leaves in its `.grad` is one worker's sum, not the batch's mean. Give "
        "the engine every optimizer, as in Engine(model, [first, second], ...), or freeze the parameter."
    )


def _checksums_by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(list(tensors.values())), strict=True))


class ParameterWatch:
    """Detects edits to a model's parameters, and their replacement or renaming. It outlives a change of layout.

    With `strict`, the result must not depend on how the batch is split, so any update by another optimizer is refused.
    """

    def __init__(self, model: nn.Module, device: Device, strict: bool, exact: bool) -> None:
        self._model = model
        self._device = device
        self._exact = exact
        self.is_strict = strict
        self._warn = WarnOnce()
        self._steps = 0
        # The parameters edited in place without a clone since the last update, with the passes that may have done it.
        self._overwritten: dict[str, range] = {}
        self._in_micro_batch = False
        self._edited = {  # the parameters that forward passes are known to write to
            unwrapped(f"{name}.weight".lstrip("."))
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }

    def attach(self, trained: Mapping[str, Tensor]) -> None:
        """Record each parameter's storage address."""
        self._trained = trained
        self._scan_model({name: parameter.data for name, parameter in trained.items()})

    def _scan_model(self, trained_storage: dict[str, Tensor]) -> None:
        """Index the model's parameters and modules. Raise UsageError if a trained parameter is no longer in it."""
        parameters = named_parameters(self._model)
        present = set(map(id, parameters.values()))
        trained = set(map(id, self._trained.values()))
        if missing := [name for name, parameter in self._trained.items() if id(parameter) not in present]:
            raise UsageError(
                f"The parameter {listed(missing)} was replaced or removed, so the optimizer holds a tensor that the "
                "model no longer uses. Copy into the parameter, or replace it before making the optimizer."
            )
        # Pruning, for example, keeps the parameter but gives it another name.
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
        """Drop the checksums of unoptimized parameters, after the engine itself has written to all parameters."""
        self._unoptimized_checksums: dict[str, int] = {}

    def _list_members(self) -> list[object]:
        """Return the parameters and the submodules that the scanned modules hold now."""
        return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), self._module_dicts)))

    def check_members(self) -> None:
        """Scan the model again if a parameter or a submodule has been added, removed or replaced."""
        members = self._list_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._scan_model({name: self.storage.tensors[name] for name in self._trained})

    @property
    def clones_all(self) -> bool:
        """Return whether all parameters are replaced by clones while other code runs."""
        return self._is_small and self._steps < _PROBING_STEPS

    @property
    def probes_by_checksums(self) -> bool:
        """Return whether these are the first steps of a model that is too large to be cloned."""
        return not self._is_small and self._steps < _PROBING_STEPS

    def moved(self) -> list[str]:
        """Return the trained parameters that are not in their recorded storage.

        Raise UsageError if one has a new shape, dtype or device. Untrained parameters keep their new storage.
        """
        displaced = self.storage.displaced()
        if not displaced:
            return []
        trained = [name for name in displaced if name in self._trained]
        if incompatible := [name for name in trained if not self.storage.is_compatible(name)]:
            raise UsageError(
                f"The parameter {listed(incompatible)} was moved or cast, or resized, after the engine was made. Do "
                "that before creating the engine."
            )
        untrained = [name for name in displaced if name not in self._trained]
        if trained:  # after a swap, an untrained parameter may be using a trained parameter's storage
            for name in untrained:
                self.storage.parameters[name].data = self.storage.parameters[name].data.clone()
        self.storage.adopt(untrained)
        return trained

    def begin_step(self) -> None:
        """Clear the recorded edits, and checksum the parameters that an optimizer outside the engine might change."""
        self.edits = ForwardEdits(self._exact)
        self._values_before_edit: dict[str, Tensor] = {}
        self._passes = 0
        self._cloned: list[str] = []
        self._repeated: set[str] = set()
        self._new_overwritten: set[str] = set()  # in this attempt
        self._untrained_checksums = _checksums_by_name(self.untrained) if self.probes_by_checksums else {}
        # If none of the engine's optimizers has a parameter, its `.grad` is only this worker's sum, so an update from
        # it would be wrong.
        self._unoptimized = [name for name, parameter in self.untrained.items() if parameter.requires_grad]
        if self._unoptimized:
            checksums = device_checksums([self.untrained[name] for name in self._unoptimized])
            self._read_unoptimized = self._device.read_later(checksums)

    def _stepped_elsewhere(self) -> list[str]:
        """Return the parameters that an optimizer outside the engine has changed before this attempt."""
        before = self._unoptimized_checksums
        values = self._read_unoptimized().tolist() if self._unoptimized else []
        self._unoptimized_checksums = dict(zip(self._unoptimized, values, strict=True))
        return [name for name, value in self._unoptimized_checksums.items() if before.get(name, value) != value]

    def names_to_clone(self) -> list[str]:
        """Return the names of the parameters that are cloned for each micro-batch."""
        names = self.storage.parameters
        return list(names) if self.clones_all else [name for name in self._edited if name in names]

    def _read_versions(self) -> list[int]:
        return list(map(_VERSION, self.storage.parameters.values()))

    def begin_micro_batch(self, names: list[str]) -> None:
        """Clone the parameters with these names, and record every parameter's version counter."""
        self.storage.clone(names)
        self._cloned = names
        self._passes += 1
        self._versions = self._read_versions()
        self._in_micro_batch = True

    def end_micro_batch(self, await_weights: Callable[[], None]) -> None:
        """Record the micro-batch's edits to the parameters, and point them at their recorded storage again."""
        storage = self.storage
        displaced = self.storage.displaced()
        self._in_micro_batch = False
        versions = self._read_versions()
        if versions != self._versions:
            names = {name for name, a, b in zip(storage.parameters, versions, self._versions, strict=True) if a != b}
            self._edited |= names
            for name in names - set(displaced) - self._overwritten.keys():
                self._overwritten[name] = range(self._passes, self._passes + 1)
                self._new_overwritten.add(name)
        for name in filter(storage.is_compatible, displaced):
            await_weights()
            values = storage.restore(name)
            stored = storage.tensors[name]
            changed = differing(values, stored)
            if changed.any():
                self._edited.add(name)
                was_made = self._passes in self._overwritten.get(name, ())
                if was_made and self.edits.really_differing(values, stored).any():
                    self._repeated.add(name)
                if name not in self._values_before_edit:
                    self._values_before_edit[name] = stored.clone()
                self.edits.add(name, changed, values)
        if displaced:
            self.moved()  # handles the parameters whose shape, dtype or device has changed

    def rollback(self) -> None:
        """Discard the clones and assignments of a micro-batch that failed."""
        if self._in_micro_batch:
            for name in filter(self.storage.is_compatible, self.storage.displaced()):
                self.storage.restore(name)
        self._in_micro_batch = False

    def changed_untrained(self) -> list[str]:
        """Return the untrained parameters that this attempt has changed, if it looks for those by checksums."""
        before = self._untrained_checksums
        if not before:
            return []
        after = _checksums_by_name({name: self.untrained[name] for name in before.keys() & self.untrained.keys()})
        return list(dict(after.items() - before.items()))

    def add_overwritten(self, names: list[str]) -> None:
        """Record that this attempt has changed these parameters in place."""
        for name in names:
            if name in self._overwritten:
                continue
            by_passes = name not in self._cloned
            self._overwritten[name] = range(1, self._passes + 1) if by_passes else range(0)
            if by_passes:
                self._new_overwritten.add(name)

    def report(self, stats: StepStats, broadcast: bool) -> None:
        """Record this attempt's findings in `stats`.

        With `broadcast`, the values of overwritten parameters must be sent to the other workers. Those of untrained
        parameters always are.
        """
        # Several passes may each have made the edit. That does no harm if making it again changes nothing, as with a
        # clamp, which the next attempt finds out on a clone.
        if self._new_overwritten and self._passes > 1:
            stats.retry(Retry.EDIT)
        stats.add_finding(Finding.REPEATED, self._repeated)
        for name in self._overwritten.keys() & self.storage.tensors.keys():
            if broadcast or name in self.untrained:
                stored = self.storage.tensors[name]
                self.edits.add(name, torch.ones_like(stored, dtype=torch.bool), stored.clone())
        stats.add_finding(Finding.EDITED, self.edits.changed)
        stats.add_finding(Finding.CONFLICT, self.edits.conflicts)
        stats.add_finding(Finding.OVERWRITTEN, self._overwritten)
        stats.add_finding(Finding.STEPPED, self._stepped_elsewhere())
        self.check_members()
        stats.add_finding(Finding.RENAMED, self.renamed)
        if self.renamed:
            stats.retry(Retry.LAYOUT)

    def review(self, stats: StepStats) -> None:
        """Raise or warn about unsupported edits. All workers pass the same statistics, so they raise together."""
        self._edited.update(stats.names_with(Finding.EDITED), stats.names_with(Finding.OVERWRITTEN))
        if names := stats.names_with(Finding.STEPPED):
            if self.is_strict:
                raise UsageError(describe_outside_update(names))
            self._warn(describe_outside_update(names), "stepped")
        if names := stats.names_with(Finding.REPEATED):
            raise UsageError(
                f"The parameter {listed(names)} was edited in place while no copy of it was kept, and each of "
                "the step's passes has made the edit again, where a plain loop makes it once. Assign to `.data` "
                "instead, as in `p.data = p.data * 0.99`, or make the edit between steps."
            )
        names = sorted({*stats.names_with(Finding.CONFLICT), *self.edits.conflicts})
        if names and Retry.EDIT not in stats.retry_reasons:
            raise UsageError(
                f"The forward pass writes to the parameter {listed(names)}, and gives it other values in each "
                "micro-batch, where a whole batch would give one. Make it a buffer, or if this initialises it, "
                "run one forward pass before training."
            )

    def edited_values(self, name: str) -> Tensor:
        """Return the parameter's values with this step's edits applied.

        Gossip may have mixed the weights since the edits were made. That change is added to the edited values.
        """
        stored = self.storage.tensors[name]
        values = self.edits.values[name]
        if name in self._values_before_edit:
            before = self._values_before_edit[name]
            values = torch.where(stored == before, values, values + (stored - before))
        return torch.where(self.edits.changed[name], values, stored)

    def end_step(self) -> None:
        self._steps += 1
        self._overwritten = {}
        if self._steps == _PROBING_STEPS:  # otherwise the heap would keep the clones' memory for good
            release_freed_memory()

    @contextmanager
    def preserving(self, thorough: bool) -> Iterator[None]:
        """Undo the block's changes to parameters. `thorough` also covers `train()` and edits not seen before."""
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
        """Return the parameters of modules that override `train()`, which may edit them, in strict mode only.

        For example, an adapter that `eval()` merges into a weight leaves a rounding error when it is unmerged.
        """
        modules = [module for module in self._model.modules() if type(module).train is not nn.Module.train]
        ids = {id(parameter) for module in modules if self.is_strict for parameter in module.parameters(False)}
        return {name for name, parameter in self.storage.parameters.items() if id(parameter) in ids}
