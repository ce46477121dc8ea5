"""Build the callbacks and the metrics that a config names."""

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
    """Build the config's callbacks. If `only` is given, build just those whose names are in it."""
    callbacks = []
    for number, section in enumerate(config.callbacks):
        if only is None or section.name in only:
            with locations.errors_at(f"callbacks.{number}"):
                callbacks.append(_build_callback(section.name, dict(section.args)))
    return callbacks


def _build_callback(name: str, arguments: dict[str, Any]) -> Callback:
    if name == "ema" and not arguments:
        raise InputError("`ema` needs a half-life. Write it like {name: ema, args: {half_life: 10k samples}}.")
    if name in BUILT_IN_CALLBACKS:
        return call_builtin(getattr(importlib.import_module("vbtrain"), BUILT_IN_CALLBACKS[name]), **arguments)
    function = load_function(name)
    check_arguments(function, 0, arguments)
    callback = function(**arguments)
    if not isinstance(callback, Callback):
        raise InputError(f"this callback is a {type(callback).__name__}. Make it a subclass of vbtrain.Callback.")
    return callback


def build_metrics(config: Config, locations: ConfigLocations) -> Any:
    """Call the config's `metrics` function and return its result, or None if the config has none."""
    if not config.metrics:
        return None
    with locations.errors_at("metrics"):
        function = load_function(config.metrics)
        check_arguments(function, 0, {})
        metrics = function()
        Metrics(metrics)  # validates them here, where an error gets the key's location
    return metrics
