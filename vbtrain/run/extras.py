"""The callbacks and the metrics that a config names."""

import importlib
from collections.abc import Collection
from typing import Any

from vbtrain.config.explain import ConfigLocations
from vbtrain.config.schema import BUILT_IN_CALLBACKS, Config
from vbtrain.errors import InputError
from vbtrain.trainer.callback import Callback
from vbtrain.trainer.metrics import Metrics
from vbtrain.usercode import call_builtin, check_arguments, load_function


def build_callbacks(config: Config, locations: ConfigLocations, only: Collection[str] | None = None) -> list[Callback]:
    """`only` chooses among them by name."""
    callbacks = []
    for number, section in enumerate(config.callbacks):
        if only is None or section.name in only:
            with locations.blame(f"callbacks.{number}"):
                callbacks.append(_build_callback(section.name, dict(section.args)))
    return callbacks


def _build_callback(name: str, arguments: dict[str, Any]) -> Callback:
    if name == "ema" and not arguments:
        raise InputError("`ema` needs a half-life. Write it like {name: ema, args: {half_life: 10k samples}}.")
    if name in BUILT_IN_CALLBACKS:
        return call_builtin(getattr(importlib.import_module("vbtrain"), BUILT_IN_CALLBACKS[name]), **arguments)
    check_arguments(function := load_function(name), 0, arguments)
    if not isinstance(callback := function(**arguments), Callback):
        raise InputError(f"it made a {type(callback).__name__}. Make it a subclass of vbtrain.Callback.")
    return callback


def build_metrics(config: Config, locations: ConfigLocations) -> Any:
    if not config.metrics:
        return None
    with locations.blame("metrics"):
        check_arguments(function := load_function(config.metrics), 0, {})
        Metrics(metrics := function())
    return metrics
