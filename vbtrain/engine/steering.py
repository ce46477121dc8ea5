"""Applies changes to a live run. They are saved with its state, so a restart with the old settings keeps them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vbtrain.backends import Backend
from vbtrain.duration import Duration
from vbtrain.engine.run_settings import RunSettings
from vbtrain.errors import InputError
from vbtrain.optim.optimizers import Optimizers
from vbtrain.options.engine import EngineOptions
from vbtrain.requirements import Requirements
from vbtrain.schedule.adaptive import PerWorker
from vbtrain.schedule.config import ScheduleConfig
from vbtrain.schedule.data_settings import (
    SKIP,
    check_change,
    configure,
    is_data_key,
    launched_settings,
    needs_token_counts,
)
from vbtrain.schedule.progress import Progress
from vbtrain.schedule.skips import Skips
from vbtrain.schedule.sources import unpack_source

log = logging.getLogger(__name__)

# For each key that changes: its `value` for the engine, and its form in a `config`.
Change = dict[str, dict[str, Any]]

INTERVALS = ("eval.every", "checkpoint.every")
_IN_RUN_SETTINGS = {"batch": ("batch", "reference"), "stop": ("stop",), "optimizer.lr": ("optimizer lr",)}
_JUMP = 1.1  # a change that moves the rate by less is not worth a warning


class Steering:
    """The changes that `vbtrain set` has made, and the log of all changes of settings."""

    def __init__(
        self,
        progress: Progress,
        optimizers: Optimizers,
        run_settings: RunSettings,
        options: EngineOptions,
        requirements: Requirements,
        backend: Backend,
    ) -> None:
        self._progress = progress
        self._optimizers = optimizers
        self._run_settings = run_settings
        self._options = options
        self._backend = backend
        self.requirements = requirements  # those of the settings in force
        self.has_scheduler = False  # the user's own scheduler sets the rate
        self._launched = progress.config
        self._launched_values = self._values()
        self._launched_settings = dict(self._run_settings.settings)
        self._launched_data: dict[str, Any] | None = None  # unknown until `set_data`
        self._launched_intervals: dict[str, Duration] = {}
        self.intervals: dict[str, Duration] = {}  # a Trainer's
        self.live: Change = {}  # the changes in force, each with the values that it has `replaced`
        self.log: list[dict[str, Any]] = []  # every change of settings, live or by a resume, with its `step`
        self.outcomes: dict[str, dict[str, Any]] = {}  # of the orders that this worker has seen, by id
        self.launch_wins = False  # the launch's settings override live changes, even the values that those replaced
        self.overruled = False  # the launch has undone a live change

    def _values(self) -> dict[str, Any]:
        config = self._progress.config
        return {"batch": str(config.batches), "stop": config.stop and str(config.stop), "optimizer.lr": self._lr}

    def _data_values(self) -> dict[str, Any]:
        """Return the settings of the data that are in force, as far as they are known."""
        launched = self._launched_data or {}
        return {key: self.live[key]["value"] if key in self.live else value for key, value in launched.items()}

    @property
    def _lr(self) -> float | None:
        return self._optimizers.main_lr

    def set_intervals(self, intervals: dict[str, Duration]) -> None:
        self._launched_intervals = intervals
        self.intervals = dict(intervals)
        self._launched_values |= {key: str(every) for key, every in intervals.items()}
        self._apply({key: each for key, each in self.live.items() if key in intervals and self._still_holds(key, each)})

    def set_data(self, data: Any, skip: Any) -> None:
        """Take the launch's settings of the data. They apply once the progress is bound to that data."""
        self._launched_data = launched_settings(data, skip)
        self._launched_settings |= self._launched_data
        self.live = {
            key: each for key, each in self.live.items() if not is_data_key(key) or self._still_holds(key, each)
        }
        self._configure_data()

    def _configure_data(self) -> None:
        if values := self._data_values():
            configure(self._progress.curriculum, values)
            self._run_settings.replace(**values)

    @property
    def weights_need_token_counts(self) -> bool:
        return needs_token_counts(self._data_values())

    def check(self, change: Change) -> list[str]:
        """Refuse a change that the run cannot take as it stands. Returns warnings."""
        progress = self._progress
        config = self.schedule_after(change)
        new_data = {key: each["value"] for key, each in change.items() if is_data_key(key)}
        warnings = check_change(progress, self._data_values(), new_data) if new_data else []
        skip = Skips.of(new_data[SKIP]) if SKIP in new_data else None
        if config.is_given != progress.config.is_given:
            raise InputError(
                "Under `batch.given` the data's items are whole steps, so a run cannot change to it or from it. Start "
                "a new run."
            )
        lengths = progress.measure(config, progress.data_info, skip)
        last_step = lengths.steps if lengths.steps is not None or not lengths.timeline else lengths.timeline.steps
        done = progress.schedule_position * config.reference if config.uses_adascale_clock else progress.samples
        is_past_stop = lengths.stop < (progress.tokens if lengths.in_tokens else done) and lengths.steps is None
        if {"batch", "stop", SKIP} & change.keys() and (
            is_past_stop or (last_step is not None and last_step <= progress.step)
        ):
            raise InputError(
                f"With this change the run would have no step left after step {progress.step:,}. `stop` and a trace "
                "count from the run's first step. To end it now, use `vbtrain stop`."
            )
        if (
            not config.stop
            and not (config.trace and config.trace.steps)
            and (progress.config.stop or progress.lengths.steps)
        ):
            raise InputError("With this change the run would never end. Set `stop` too.")
        if "optimizer.lr" in change and (self.has_scheduler or self._lr is None):
            raise InputError("`optimizer.lr` cannot change, as a scheduler or the optimizer's groups set every rate.")
        intervals = [Duration.parse_interval(change[key]["value"]) for key in INTERVALS if key in change]
        stated = progress.data_info.tokens_per_sample or config.in_tokens
        in_tokens = "tokens" in (each.unit for each in intervals) and not stated
        weights_in_tokens = not stated and needs_token_counts(self._data_values() | new_data)
        wanted = self._options.requirements(config.batches)
        requirements = replace(self.requirements, noise=wanted.noise, timed=wanted.timed)
        requirements = replace(requirements, token_counts=lengths.needs_token_counts or in_tokens or weights_in_tokens)
        self._backend.check(requirements, self._backend.membership.group.size)
        return warnings + (config.warnings(lengths) if {"batch", "stop"} & change.keys() else [])

    def schedule_after(self, change: Change) -> ScheduleConfig:
        progress = self._progress
        config = progress.config
        if "batch" in change:
            batches = unpack_source(change["batch"]["value"])
            stop = change["stop"]["value"] if "stop" in change else config.stop
            # The rate stays valid at the batch that it was valid at. A resume learns that from the run's past.
            unknown = isinstance(config.batches, PerWorker) and not config.reference_batch
            return replace(config, batches=batches, stop=stop, reference_batch=None if unknown else config.reference)
        return replace(config, stop=change["stop"]["value"]) if "stop" in change else config

    def take(self, orders: Mapping[str, Change]) -> None:
        """Apply the changes that are new, by their ids. All workers call this between the same two steps."""
        for key in sorted(orders.keys() - self.outcomes.keys() - {entry.get("id") for entry in self.log}):
            try:
                warnings = self.check(change := orders[key])
            except InputError as error:  # it was checked a step earlier, and perhaps before another order
                self.outcomes[key] = {"refused": str(error)}
                continue
            before = self._values() | self._data_values() | {name: str(every) for name, every in self.intervals.items()}
            for name, each in change.items():
                earlier = self.live.get(name, {})
                names = (name,) if is_data_key(name) else _IN_RUN_SETTINGS.get(name, ())
                launched = {setting: self._launched_settings.get(setting) for setting in names}
                founding = earlier.get("founding", launched)
                replaced = [*earlier.get("replaced", ()), before.get(name)]
                self.live[name] = each | {"replaced": replaced, "founding": founding}
            self._apply(change)
            entry = {"step": self._progress.step, "id": key, "after": {name: change[name]["config"] for name in change}}
            entry["before"] = {name: before[name] for name in change.keys() & {"optimizer.lr"}}
            self.log.append(entry)
            if change.keys() - self.intervals.keys():  # otherwise a jump of the rate is the trace's own
                warnings += self.rate_jump("The change")
            self.outcomes[key] = {"step": self._progress.step, "warnings": warnings}
            for warning in self.outcomes[key]["warnings"]:
                log.warning(warning)

    def _apply(self, change: Change) -> None:
        self.intervals |= {key: Duration.parse_interval(change[key]["value"]) for key in INTERVALS if key in change}
        if "optimizer.lr" in change:
            self._optimizers.set_main_lr(change["optimizer.lr"]["value"])
            self._run_settings.replace(**{"optimizer lr": self._optimizers.initial_rates()})
        if {"batch", "stop"} & change.keys():
            self._switch_schedule(self.schedule_after(change))
        if any(map(is_data_key, change)):
            self._configure_data()
            self._progress.set_config(self._progress.config)

    def _switch_schedule(self, config: ScheduleConfig) -> None:
        self._progress.set_config(config)
        self._run_settings.replace(batch=config.batches, stop=config.stop)
        if isinstance(self._launched.batches, PerWorker) and not self._launched.reference_batch:
            self._run_settings.replace(
                reference=replace(config, reference_batch=None).reference
            )  # as a newcomer has it
        wanted = self._options.requirements(config.batches)
        self.requirements = replace(self.requirements, noise=wanted.noise, timed=wanted.timed)

    def rate_jump(self, cause: str) -> list[str]:
        """Return a warning if the next step's rate is far from the last one's."""
        progress = self._progress
        before, after = progress.last_rate, self._optimizers.lr * progress.next_rate()
        if before is None or progress.finished or before / _JUMP <= after <= before * _JUMP:
            return []
        return [f"{cause} takes the rate from {before:.3g} at step {progress.step:,} to {after:.3g} at the next."]

    def settings_before_changes(self) -> dict[str, Any]:
        """Return the settings as they were before any live change. A swarm's members recognise each other by those."""
        return {setting: value for each in self.live.values() for setting, value in each["founding"].items()}

    def _still_holds(self, key: str, change: Mapping[str, Any]) -> bool:
        """Return whether a live change still holds. It does not if the user has since launched with a newer value."""
        launched_values = self._launched_values | (self._launched_data or {})
        if key not in launched_values:  # it is not known yet, or it is the weight of a source that is gone
            return not (is_data_key(key) and self._launched_data)
        launched, value = launched_values[key], change["value"]
        same = launched == (str(unpack_source(value)) if key == "batch" else value)
        return same or (launched in change["replaced"] and not self.launch_wins)

    def state_dict(self) -> dict[str, Any]:
        return {"live": dict(self.live), "log": list(self.log)}

    def load_state_dict(self, saved: Mapping[str, Any], from_member: bool) -> None:
        """Load the live changes. Call this before the progress is loaded, and `restore_rate` after the optimizers."""
        progress = self._progress
        had_changes = bool(self.live)
        self.live = {key: each for key, each in saved["live"].items() if from_member or self._still_holds(key, each)}
        self.log = list(saved["log"])
        self.overruled = len(self.live) < len(saved["live"])
        self.intervals = dict(self._launched_intervals)
        progress.begin_loading()
        self._configure_data()
        if had_changes:
            self._switch_schedule(self._launched)
        self._apply({key: each for key, each in self.live.items() if key != "optimizer.lr"})

    def restore_rate(self) -> None:
        self._apply({key: each for key, each in self.live.items() if key == "optimizer.lr"})
