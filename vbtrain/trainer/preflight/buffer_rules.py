"""Finds a buffer's rule: the one by which the changes that the parts of a batch make merge into that of the whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vbtrain.errors import UsageError
from vbtrain.params.layout import as_real
from vbtrain.params.merging import BufferSample, merge
from vbtrain.params.model_buffers import find_buffers
from vbtrain.trainer.preflight.modes import Arithmetic
from vbtrain.trainer.preflight.passes import QUANTIZER_SWITCH, Indices, PassKind, Samples, trial_pass, two_parts
from vbtrain.trainer.preflight.trials import Trials

Values = Mapping[str, Tensor | None]

_RULES = ("mean", "sum", "min", "max", "first")  # where several fit, the earlier is the likelier
_PASS_KINDS = (PassKind(training=True), PassKind(training=True, gradients=True, autocast=True))
_TOLERANCE = 1e-3  # as a share of the change


def fitting_rules(trials: Trials, samples: int, recorded: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the rules that fit, best first, for each buffer that changes in training and has none from the user.

    A buffer keeps the rule that an earlier launch has `recorded` for it.
    """
    buffers = {
        name: buffer
        for name, buffer in find_buffers(trials.model, trials.options.buffers).items()
        if not (buffer.rule or buffer.is_norm_statistic or buffer.key == QUANTIZER_SWITCH)
    }
    kept = {name: [rule] for name, rule in recorded.items() if buffers.pop(name, None)}
    for name, buffer in list(buffers.items()):
        # A quantiser computes these anew in each pass, from its observer's buffers.
        if hasattr(buffer.module, QUANTIZER_SWITCH) and buffer.key in ("scale", "zero_point"):
            kept[name] = ["mean"]
            del buffers[name]
    if not buffers:
        return kept
    for kind in _PASS_KINDS:
        try:
            if not (kind.gradients and trials.sharded):
                return kept | _Search(trials, kind, samples, buffers).run()
        except Exception:  # the loss may need other conditions, and a real error recurs in the first step
            continue
    return kept


class _Search:
    def __init__(self, trials: Trials, kind: PassKind, samples: int, buffers: Mapping[str, Any]) -> None:
        self._trials = trials
        self._kind = kind
        self._rows = range(samples)
        self._samples = Samples(trials, 0, 2 * samples)
        self._buffers = buffers
        self._epsilon = 0.0

    def run(self) -> dict[str, list[str]]:
        """Compare twice: from the buffers' present values, and after a pass, as a first pass is often special."""
        initial = {name: buffer.current for name, buffer in self._buffers.items()}
        once = self._changes({}, self._rows)
        if not once:
            return {}
        repeated = self._changes(once, self._rows)
        later_rows = [row + len(self._rows) for row in self._rows]
        later = self._changes(once, later_rows)
        rules = {name: _likeliest_first(initial[name], once.get(name), name in repeated) for name in once | later}
        for start, rows, whole in (({}, self._rows, once), (once, later_rows, later)):
            parts = [(len(part), self._changes(start, part)) for part in two_parts(rows)]
            for name in rules:
                before = start.get(name, initial[name])
                after = whole.get(name, before)
                rules[name] = [rule for rule in rules[name] if self._fits(name, rule, before, after, parts)]
        return rules

    def _changes(self, start: Values, rows: Indices) -> dict[str, Tensor]:
        """Return the new values of the buffers that a pass changes, after some were set to the values `start`."""
        trials = self._trials
        arithmetic = Arithmetic(constant_draws=True)
        originals = {name: buffer.current for name, buffer in self._buffers.items()}
        with trial_pass(trials, self._kind, arithmetic):
            for name, values in start.items():
                buffer = self._buffers[name]
                setattr(buffer.module, buffer.key, None if values is None else values.clone())
            batch = self._samples.batch(rows)
            trials.device.seed(0)
            with arithmetic:
                trials.loss(trials.model, batch)
            after = {name: buffer.current for name, buffer in self._buffers.items()}
        self._epsilon = max(self._epsilon, arithmetic.epsilon)
        before = originals | dict(start)
        return {name: new.detach() for name, new in after.items() if new is not None and not _same(before[name], new)}

    def _fits(
        self, name: str, rule: str, before: Tensor | None, after: Any, parts: list[tuple[int, dict[str, Tensor]]]
    ) -> bool:
        changed = [BufferSample((n,), size, values[name]) for n, (size, values) in enumerate(parts) if name in values]
        try:
            merged = merge(name, rule, before, changed, len(self._rows)) if changed else before
        except (UsageError, RuntimeError):  # the parts have given it different shapes, or complex values have no order
            return False
        if merged is None or after is None or merged.shape != after.shape or not as_real(after).is_floating_point():
            return _same(merged, after)
        origin = before if before is not None and before.shape == after.shape else torch.zeros_like(after)
        new_values = [after, *(sample.values for sample in changed if sample.values.shape == after.shape)]
        change = (
            max(float(as_real(each - origin).nan_to_num(0, 0, 0).abs().sum()) for each in new_values) / after.numel()
        )
        tolerance = max(_TOLERANCE, 8 * self._epsilon) * change
        return torch.allclose(merged, after, rtol=8 * torch.finfo(after.dtype).eps, atol=tolerance, equal_nan=True)


def _likeliest_first(before: Tensor | None, after: Tensor | None, changes_again: bool) -> list[str]:
    """Order the rules. A buffer that the same samples move only once, in one direction, is likely an extreme."""
    if not changes_again and before is not None and after is not None and before.shape == after.shape:
        for rule, moves_that_way in (
            ("max", as_real(after) >= as_real(before)),
            ("min", as_real(after) <= as_real(before)),
        ):
            if moves_that_way.all():
                return [rule, *(other for other in _RULES if other != rule)]
    return list(_RULES)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
