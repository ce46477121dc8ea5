"""From a config to the schedule of batches and rates."""

import logging
from pathlib import Path

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.fields import values_of
from vbtrain.schedule.config import DatasetInfo, RateOptions, ScheduleConfig
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.tracefile import read_trace

log = logging.getLogger(__name__)


def read_configured_trace(config: Config) -> Trace | None:
    if config.batch.trace is None:
        return None
    trace, warnings = read_trace(Path(config.batch.trace), config.batch.trace_end or "stop")
    for warning in warnings:
        log.warning(warning)
    return trace


def make_schedule_config(
    config: Config, locations: ConfigLocations, trace: Trace | None, data_info: DatasetInfo
) -> ScheduleConfig:
    """`trace` is the one from the config's file, if it names one."""
    with locations.blame(f"batch.{config.batch.source}"):
        batches = trace or config.batch.make(data_info)
    if config.stop is None and not (isinstance(batches, Trace) and batches.steps):
        raise locations.error("batch", "this batch never ends by itself. Add `stop`, like `stop: 10 epochs`.")
    with locations.blame("lr"):
        return ScheduleConfig(batches, config.stop, **values_of(config.lr, RateOptions))
