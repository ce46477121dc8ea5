"""Build the schedule of batch sizes and learning rates from a config."""

import logging

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import Config
from vbtrain.fields import values_of
from vbtrain.schedule.config import DatasetInfo, ScheduleConfig
from vbtrain.schedule.options import RateOptions
from vbtrain.schedule.trace import Trace
from vbtrain.schedule.tracefile import read_trace

log = logging.getLogger(__name__)


def read_configured_trace(config: Config) -> Trace | None:
    """Read the file `batch.trace` and log its warnings. Return None if the config names no file."""
    if config.batch.trace is None:
        return None
    trace, warnings = read_trace(config.batch.trace, config.batch.trace_end or "stop")
    for warning in warnings:
        log.warning(warning)
    return trace


def make_schedule_config(
    config: Config, locations: ConfigLocations, trace: Trace | None, data_info: DatasetInfo
) -> ScheduleConfig:
    """Return the config's schedule. `trace` is the content of the config's trace file, if it names one."""
    with locations.errors_at(f"batch.{config.batch.source}"):
        batches = trace or config.batch.make(data_info)
    if config.stop is None and not (config.batch.given or (isinstance(batches, Trace) and batches.steps)):
        raise locations.error("batch", "this batch never ends by itself. Add `stop`, like `stop: 10 epochs`.")
    with locations.errors_at("lr"):
        return ScheduleConfig(batches, config.stop, **values_of(config.lr, RateOptions))
