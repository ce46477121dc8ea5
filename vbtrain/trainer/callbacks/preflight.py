"""Run the preflight for a Trainer, and keep the run to what it has found."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from vbtrain.backends import Backend
from vbtrain.data.sources import describe_dataset
from vbtrain.engine.batch_norm import check_one_pass
from vbtrain.engine.step import Step
from vbtrain.errors import InputError, UsageError
from vbtrain.names import listed
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.trainer.callback import BuiltinCallback, RunState
from vbtrain.trainer.preflight.auto_micro import resolve_micro
from vbtrain.trainer.preflight.checks import check_single_samples, preflight
from vbtrain.trainer.preflight.cutting import STREAM_EXAMPLES, check_cut, examine_cutting
from vbtrain.trainer.preflight.findings import Findings
from vbtrain.trainer.preflight.planned import PlannedRun
from vbtrain.trainer.preflight.trials import CopiedItems, trials_of

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class Preflight(BuiltinCallback):
    """Only the first worker makes trial passes, unless the model is sharded. All then act on its findings."""

    def __init__(self, trainer: "Trainer", run: RunState) -> None:
        self._trainer = trainer
        self._run = run
        self._planned = self._plan(trainer.engine.progress.config)
        self._calls_loss = trainer.engine.rank == 0 or self._planned.trials.sharded
        self._tested_batch_size = 0  # of a stream

    def _plan(self, schedule: ScheduleConfig) -> PlannedRun:
        trainer = self._trainer
        engine = trainer.engine
        options = trainer.options
        shuffle = options.shuffle is not False
        data_info = describe_dataset(
            trainer.train, options.epoch_end, engine.options.seed, shuffle, given=schedule.is_given
        )
        return PlannedRun(
            trials=trials_of(trainer),
            val=trainer.val,
            options=options,
            callbacks=trainer.callbacks,
            data_info=data_info,
            schedule=schedule,
            lengths=engine.progress.measure(schedule, data_info),
            requirements=engine.state.requirements,
            backend=Backend(engine.state.strategy, engine.state.membership),
            workers=engine.workers,
            cut=engine.cut,
            steps_done=engine.step,
            elastic_nodes=trainer.elastic_nodes,
            recorded_rules=self._run.findings.buffer_rules,
        )

    def check(self) -> None:
        """Run the preflight. All workers call this."""
        if self._run.is_regrouped:  # the trial passes of the earlier group still hold
            self._adopt(lambda: self._run.findings)
            preflight(self._planned, call_loss=False)
            return
        resolve_micro(self._trainer, self._planned, self._run)
        self._adopt(lambda: preflight(self._planned, self._calls_loss))

    def check_live_batch(self, schedule: ScheduleConfig) -> None:
        """Refuse a live change to batch sizes that the model or the loss cannot take."""
        planned = self._plan(schedule)
        check_one_pass(planned.trials.options, schedule, planned.lengths, planned.backend.strategy, planned.workers)
        check_single_samples(planned)
        check_cut(planned, self._run.findings)

    def on_step_start(self, trainer: "Trainer", step: Step) -> None:
        """Test the loss on a stream's items once a step has read them, since reading ahead could change the stream."""
        planned = self._planned
        if planned.trials.examples is not None or self._tested_batch_size >= min(step.batch_size, STREAM_EXAMPLES):
            return
        if planned.trials.sharded and not trainer.options.shared:  # other samples might lead to other passes
            return
        self._tested_batch_size = step.batch_size

        def examine() -> Findings:
            if not self._calls_loss:
                return Findings()
            trials = replace(planned.trials, examples=CopiedItems(step.first_samples(STREAM_EXAMPLES)) or None)
            return examine_cutting(replace(planned, trials=trials, recorded_rules=self._run.findings.buffer_rules))

        self._adopt(examine)

    def around_step(self, trainer: "Trainer", step: Step) -> AbstractContextManager[None]:
        """Stop at a batch that is cut although the preflight expected none to be, as one in tokens may be."""
        if step.is_cut:
            self._run.findings.refuse_cut(f"step {step.number:,} splits its batch of {step.batch_size:,} samples")
        return nullcontext()

    def _adopt(self, find: Callable[[], Findings]) -> None:
        """Give all workers the first one's findings, or raise its refusal on all."""
        engine = self._trainer.engine
        try:
            own = asdict(find())
        except (InputError, UsageError) as error:
            engine.state.group.gather(str(error))
            raise
        answers = engine.state.group.gather(own)
        if refusals := [answer for answer in answers if isinstance(answer, str)]:
            raise InputError(refusals[0])
        findings = Findings(**answers[0])
        for warning in findings.warnings:
            engine.warn(warning)
        self._report_new_rules(findings.buffer_rules)
        self._run.findings = findings
        # A buffer that no rule fits sees only whole batches, for which `first` takes its value as it is.
        engine.state.weights.buffers.add_rules(findings.buffer_rules | dict.fromkeys(findings.unmergeable, "first"))

    def _report_new_rules(self, rules: dict[str, str]) -> None:
        new = {name: rule for name, rule in rules.items() if name not in self._run.findings.buffer_rules}
        for rule in sorted(set(new.values()) - {"mean"}):
            names = listed([name for name in new if new[name] == rule])
            if self._trainer.engine.step:
                log.warning(f"From now on the buffer {names} merges by the rule `{rule}`, so the result may differ.")
            else:
                log.info(f"The buffer {names} merges by the rule `{rule}`, as trial passes have shown.")
