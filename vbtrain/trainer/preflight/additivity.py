"""Tests whether the loss of a batch is the sum of the losses of its parts, as it must be if batches are cut.

A loss that draws no random numbers is tested directly: L(a, b) against L(a) + L(b). For one that does, the test is
L(a, b) + L(c, d) against L(a, d) + L(c, b), since calls with the same seed and the same shapes make the same draws. The
counts and some of the gradients are compared in the same way. One test has b = a, since a term over samples of the same
class, as in a triplet loss, is often zero on a few different samples.

A loss that returns `whole_batch` must give the same from the joined rows of the parts as from the rows of the whole. If
it draws random numbers, the rows of a must be the same beside b as beside d.
"""

import itertools
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from vbtrain.engine.losses import is_mean_over_samples, unpack
from vbtrain.engine.whole_batch import Rows, WholeBatch, join_rows
from vbtrain.nested import tensors_in
from vbtrain.params.layout import as_real
from vbtrain.trainer.preflight.modes import Arithmetic
from vbtrain.trainer.preflight.passes import Indices, NoAnswer, PassKind, Samples, random_state, trial_pass, two_parts
from vbtrain.trainer.preflight.trials import Trials

# They are tried in this order. Evaluation mode keeps dropout and mixup out of the test.
_PASS_KINDS = (
    PassKind(gradients=True),
    PassKind(),
    PassKind(gradients=True, autocast=True),
    PassKind(autocast=True),
    PassKind(training=True, gradients=True, autocast=True),
    PassKind(training=True, autocast=True),
)
TRIAL_SAMPLES = 8  # in a trial batch. Where a pass holds fewer, there are more comparisons.
_MOST_GRADIENT_ELEMENTS = 1 << 22
_TOLERANCE = 1e-5  # the relative gap that rounding in float32 may cause
_NEGLIGIBLE = 1e-6
_NOISE_MARGIN = 5  # a gap must be this many times larger than what jitter causes


class Outcome(Enum):
    ADDS_UP = auto()  # or at least, nothing shows otherwise
    NO_ANSWER = auto()  # the loss could not be tried
    DOES_NOT_ADD_UP = auto()
    ROWS_DEPEND_ON_BATCH = auto()  # the tensors for `whole_batch` do
    MEAN_FOR_SUM = auto()  # it is divided by its count twice, which is wrong even if the batch is not cut


@dataclass
class _Result:
    """What one call of the loss has given."""

    values: list[Tensor]  # the loss, the count, the gradient, and the first samples' rows for `whole_batch`
    epsilon: float
    shapes: list[torch.Size]  # of the batch
    random_state: list[str]  # after the call
    drew_from_torch: bool
    drew_otherwise: bool
    ends_in_mean: bool
    is_whole_batch: bool


def check_additivity(trials: Trials, samples: int) -> Outcome:
    """Test the loss on batches of this even number of samples."""
    for size, kind in itertools.product(dict.fromkeys([samples, 2]), _PASS_KINDS):
        if kind.gradients and trials.sharded:
            continue
        try:
            outcome = _check(trials, kind, size)
            is_cleared = outcome is not Outcome.ADDS_UP and _adds_up_in_training(trials, kind, size, outcome)
            return Outcome.ADDS_UP if is_cleared else outcome
        except NoAnswer:
            break
        except Exception:  # it may need other conditions or less memory, and a real error recurs in the first step
            continue
    return Outcome.NO_ANSWER


def _check(trials: Trials, kind: PassKind, samples: int) -> Outcome:
    rounds = 2 * TRIAL_SAMPLES // samples
    tests = [_Test(trials, kind, samples, number, constant_draws=False) for number in range(rounds)]
    tests.append(_Test(trials, kind, samples, 0, constant_draws=False, twins=True))
    if tests[0].whole.ends_in_mean:
        return Outcome.MEAN_FOR_SUM
    is_whole_batch = tests[0].whole.is_whole_batch
    fails = any(test.finds_gap() for test in tests)
    if not (fails or is_whole_batch or any(test.is_random for test in tests)):
        return Outcome.ADDS_UP
    # A refusal needs a second test to agree, on other samples and with the draws made constant.
    others = (_Test(trials, kind, samples, number, constant_draws=True) for number in range(rounds, 4 * rounds))
    confirmations = list(itertools.islice(others, rounds))
    ratios = [test.count_ratio_if_loss_ignores_copies() for test in confirmations]
    if ratios.count(2) >= 2:
        return Outcome.MEAN_FOR_SUM
    of_twins = (
        _Test(trials, kind, samples, number, constant_draws=True, twins=True) for number in range(1, rounds + 1)
    )
    if fails and any(test.finds_gap() for test in itertools.chain(confirmations, of_twins, others)):
        return Outcome.ROWS_DEPEND_ON_BATCH if is_whole_batch else Outcome.DOES_NOT_ADD_UP
    return Outcome.DOES_NOT_ADD_UP if ratios.count(1) >= 2 and not is_whole_batch else Outcome.ADDS_UP


def _adds_up_in_training(trials: Trials, kind: PassKind, samples: int, in_evaluation: Outcome) -> bool:
    """Return whether the loss clearly adds up in training mode. In evaluation it may return something else."""
    numbers = range(2 * TRIAL_SAMPLES // samples)
    kind = replace(kind, training=True)
    tests = (_Test(trials, kind, samples, number, constant_draws=True, twins=number == 0) for number in numbers)
    try:
        for test in tests:
            may_be_mean = test.whole.is_whole_batch and in_evaluation is Outcome.MEAN_FOR_SUM
            if test.is_random or may_be_mean or any(_gaps(*test.whole_and_parts())):
                return False
    except Exception:
        return False
    return True


class _Test:
    """One comparison, whose `number` chooses the samples and the seed. With `twins`, each sample is there twice."""

    def __init__(
        self, trials: Trials, kind: PassKind, samples: int, number: int, constant_draws: bool, twins: bool = False
    ) -> None:
        self._constant_draws = constant_draws
        self._trials = trials
        self._kind = kind
        self._twins = twins
        self._rows = list(range(samples // 2)) * 2 if twins else list(range(samples))
        self._samples = Samples(trials, 2 * samples * number, 2 * samples)
        self._number = number
        self.whole = self._call(self._rows)
        self.is_random = self.whole.drew_otherwise
        if self.whole.drew_from_torch:  # some models draw numbers that they do not use
            others = (self._call(self._rows, seed=seed) for seed in (1, 2))
            self.is_random |= not all(torch.equal(other.values[0], self.whole.values[0]) for other in others)

    def finds_gap(self) -> bool:
        """Return whether the two sides of the comparison differ by more than rounding can explain."""
        try:
            left, right = self._swapped() if self.is_random else self.whole_and_parts()
        except NoAnswer:
            return False
        gaps = _gaps(left, right)
        if not any(gaps):
            return False
        if any(_gaps([self.whole], [self._call(self._rows)])):
            return False  # the loss has a state or a source of randomness that is not known here
        jittered = [self._call(self._rows, jitter=seed) for seed in (1, 2)]
        for index, gap in enumerate(gaps):
            noise = max(float((each.values[index] - self.whole.values[index]).norm()) for each in jittered)
            if gap > _NOISE_MARGIN * noise:
                return True
        return False

    def whole_and_parts(self) -> tuple[list[_Result], list[_Result]]:
        parts = two_parts(self._rows)
        return [self.whole], [self._call(*parts)] if self.whole.is_whole_batch else [self._call(part) for part in parts]

    def _swapped(self) -> tuple[list[_Result], list[_Result]]:
        half = len(self._rows) // 2
        a, b, c, d = (list(range(half * group, half * (group + 1))) for group in range(4))
        if self._twins:
            b, d = a, c
        results = [self.whole, self._call(c + d), self._call(a + d), self._call(c + b)]
        if any((each.shapes, each.random_state) != (self.whole.shapes, self.whole.random_state) for each in results):
            raise NoAnswer  # the calls have not made the same draws
        if self.whole.is_whole_batch:  # only the rows can be compared
            return [self.whole], [replace(self.whole, values=[*self.whole.values[:3], results[2].values[3]])]
        return results[:2], results[2:]

    def count_ratio_if_loss_ignores_copies(self) -> int | None:
        """If two copies of some samples have the loss of one, as a mean does, return the ratio of their counts."""
        rows = list(self._rows[: len(self._rows) // 2])
        single = self._call(rows)
        double = self._call(rows + rows)
        loss, count = (float(value) for value in single.values[:2])
        tolerance = max(_TOLERANCE, 2 * double.epsilon)
        if abs(loss) <= _NEGLIGIBLE or abs(float(double.values[0]) - loss) > tolerance * abs(loss):
            return None
        return round(float(double.values[1]) / count)

    def _call(self, *parts: Indices, seed: int = 0, jitter: int | None = None) -> _Result:
        """Call the loss on one batch or, if it returns `whole_batch`, on several whose rows are then joined."""
        trials = self._trials
        arithmetic = Arithmetic(self._constant_draws, jitter)
        samples = sum(map(len, parts))
        with trial_pass(trials, self._kind, arithmetic):
            batches = [self._samples.batch(part) for part in parts]
            shapes = [tensor.shape for tensor in tensors_in(batches)]
            trials.device.seed(10 * self._number + seed)
            before = _random_states(trials)
            with arithmetic:
                result = _joined([trials.loss(trials.model, batch) for batch in batches], parts)
                total, count, _ = unpack(result)
            after = _random_states(trials)
            ends_in_mean = is_mean_over_samples(total, float(count), samples)
            values = [total, torch.as_tensor(count), _gradient(trials, total), _first_rows(result, samples)]
            values = [value.detach().cpu().double().flatten() for value in values]
        if not values[1]:  # the engine leaves out a micro-batch that counts nothing
            values = [torch.zeros_like(value) for value in values]
        if not values[0].isfinite():
            raise NoAnswer
        return _Result(
            values,
            arithmetic.epsilon,
            shapes,
            random_state=after[0] + after[1],
            drew_from_torch=after[0] != before[0],
            drew_otherwise=after[1] != before[1],
            ends_in_mean=ends_in_mean,
            is_whole_batch=isinstance(result, WholeBatch),
        )


def _joined(results: list[Any], parts: tuple[Indices, ...]) -> Any:
    if len(results) == 1:
        return results[0]
    positions = torch.arange(sum(map(len, parts))).split(list(map(len, parts)))
    rows = [Rows(of_part, result.tensors) for of_part, result in zip(positions, results, strict=True)]
    return WholeBatch(results[-1].function, tuple(join_rows(rows, results[0].tensors[0].device)))


def _first_rows(result: Any, samples: int) -> Tensor:
    """Return the first half of the rows for `whole_batch`, if it has one row for each sample, and otherwise a zero."""
    # With two samples, one row from each of the two parts would look like a row for each sample.
    if not isinstance(result, WholeBatch) or samples == 2 or any(len(each) != samples for each in result.tensors):
        return torch.zeros(1)
    return torch.cat([as_real(each[: samples // 2]).detach().cpu().double().flatten() for each in result.tensors])


def _random_states(trials: Trials) -> tuple[list[str], list[str]]:
    """Return the states of torch's default generators, and those of all others."""
    defaults: list[Any] = [torch.default_generator, trials.device.generator]
    others = [generator for generator in trials.generators if generator not in defaults]
    return random_state(defaults), random_state(others)


def _gradient(trials: Trials, loss: Tensor) -> Tensor:
    """Return the gradient of the model's last parameters. It shows a fault in a loss whose value is always the same."""
    if not torch.is_grad_enabled():
        return torch.zeros(1)
    chosen = []
    room = _MOST_GRADIENT_ELEMENTS
    for parameter in reversed(list(trials.model.parameters())):
        has_hooks = parameter._backward_hooks  # noqa: SLF001 (they are documented to see a micro-batch's gradient)
        if parameter.requires_grad and parameter.numel() <= room and not has_hooks:
            chosen.append(parameter)
            room -= parameter.numel()
    gradients = torch.autograd.grad(loss, chosen, materialize_grads=True)
    return torch.cat([as_real(each.to_dense()).flatten() for each in gradients])


def _gaps(left: list[_Result], right: list[_Result]) -> list[float]:
    """Return how far the two sides' sums differ in each of their values, or 0 where that is within tolerance."""
    epsilon = max(result.epsilon for result in left + right)
    gaps = []
    for index in range(len(left[0].values)):
        difference = sum(each.values[index] for each in left) - sum(each.values[index] for each in right)
        gap = float(torch.as_tensor(difference).norm())
        size = sum(float(each.values[index].norm()) for each in left + right)
        gaps.append(gap if gap > max(_TOLERANCE, 2 * epsilon) * size + _NEGLIGIBLE else 0.0)
    return gaps
