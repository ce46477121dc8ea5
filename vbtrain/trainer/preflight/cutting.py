"""Decides whether a run's batches may be cut into micro-batches, and refuses a run that would cut them anyway."""

from dataclasses import replace

from vbtrain.engine.losses import MEAN_FOR_SUM
from vbtrain.errors import InputError
from vbtrain.membership.swarm.membership import SwarmMembership
from vbtrain.schedule.adaptive import PerWorker
from vbtrain.sizes import Tokens
from vbtrain.strategies.diloco.strategy import Diloco
from vbtrain.tasks.losses import is_known_to_add_up
from vbtrain.trainer.preflight.additivity import TRIAL_SAMPLES, Outcome, check_additivity
from vbtrain.trainer.preflight.buffer_rules import fitting_rules
from vbtrain.trainer.preflight.findings import Findings
from vbtrain.trainer.preflight.planned import PlannedRun

STREAM_EXAMPLES = 32  # the tests use this many of a stream's items


def examine_cutting(run: PlannedRun) -> Findings:
    """Test the loss and the buffers, and refuse the run if its batches would be cut and must not be."""
    trials = run.trials
    findings = Findings(buffer_rules=dict(run.recorded_rules))
    if trials.examples is None:
        return findings
    samples = _trial_samples(run)
    if not is_known_to_add_up(trials.loss, trials.model):  # a language model's rows may be too long to try
        outcome = check_additivity(trials, samples)
        if outcome is Outcome.MEAN_FOR_SUM:
            raise InputError(MEAN_FOR_SUM)
        if not trials.options.loss_per_micro:
            findings.loss_adds_up = outcome is not Outcome.DOES_NOT_ADD_UP
            findings.rows_are_independent = outcome is not Outcome.ROWS_DEPEND_ON_BATCH
    for name, rules in fitting_rules(trials, samples, run.recorded_rules).items():
        if rules:
            findings.buffer_rules[name] = _supported_rule(run, name, rules)
        else:
            findings.unmergeable.append(name)
    check_cut(run, findings)
    return findings


def _supported_rule(run: PlannedRun, name: str, rules: list[str]) -> str:
    """Return the first of the rules, or else `mean`, which is the only one that every backend has."""
    try:
        run.backend.check(replace(run.requirements, buffer_rules=rules[0] != "mean"), run.workers)
    except InputError as error:
        if "mean" in rules or not _reason_for_cut(run):
            return "mean"
        raise InputError(
            f"The buffer '{name}' needs the rule `{rules[0]}`. {error} To accept a mean, name `mean` as its rule."
        ) from None
    return rules[0]


def check_cut(run: PlannedRun, findings: Findings) -> None:
    """Refuse the run if its batches would be cut, and the findings forbid that."""
    if cause := _reason_for_cut(run):
        findings.refuse_cut(cause)


def _reason_for_cut(run: PlannedRun) -> str | None:
    """Return a clause that says why some batch would be cut, or None if none would."""
    largest = _largest_batch(run, run.workers)
    if run.schedule.is_given:  # with one worker, the first step that is cut stops the run
        return f"each batch is divided among {run.workers} workers" if run.workers > 1 else None
    if largest is None:
        return "a swarm's batch grows with its speed"
    options = run.trials.options
    passes = len(run.cut(largest, 1))
    if options.measures_noise(run.schedule.batches) and not options.exact and passes <= 2 and largest >= 4:
        return "measuring the gradient noise takes two micro-batches"
    if passes > 1:
        return f"`micro` splits the largest batch into {passes} passes"
    strategy = run.backend.strategy
    replicas = (strategy.options.replicas or run.workers) if isinstance(strategy, Diloco) else 1
    own_streams = run.data_info.size is None and not run.options.shared
    if largest > 1 and (replicas > 1 or (run.workers > 1 and own_streams)):
        return "each batch is divided among several workers or replicas"
    if len(run.cut(largest, run.workers)) > 1:
        return f"each batch is divided among {run.workers} workers"
    elastic = run.elastic_nodes or isinstance(run.backend.membership, SwarmMembership)
    if elastic and len(run.cut(_largest_batch(run, run.workers + 1) or 1, run.workers + 1)) > 1:
        return "a batch is divided among the workers as soon as another joins"
    return None


def _largest_batch(run: PlannedRun, workers: int) -> int | None:
    """Return the largest batch size in the unit of `micro`, or None if it has no limit."""
    source = run.schedule.batches
    largest = source.size * workers if isinstance(source, PerWorker) else run.schedule.largest_batch(run.lengths)
    if not largest or run.trials.options.micro_has_unit_of(source):
        return largest or None
    tokens = run.data_info.tokens.mean
    return max(1, int(largest / tokens if source.in_tokens else largest * tokens))


def _trial_samples(run: PlannedRun) -> int:
    """Return an even number of samples for a trial batch. Beyond two, it is no more than a micro-batch holds."""
    size = max(run.cut(_largest_batch(run, run.workers) or TRIAL_SAMPLES, 1))
    if isinstance(run.trials.options.micro, Tokens):
        size = int(size / run.data_info.tokens.mean)
    return min(TRIAL_SAMPLES, max(2, size - size % 2))
