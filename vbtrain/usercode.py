"""Load `file.py:function` and `module:function`, and check arguments before a call."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from vbtrain.errors import RELATIVE_PATHS, InputError, suggest


def load_function(reference: str) -> Callable[..., Any]:
    """Import and return the callable that `file.py:function` or `module:function` names."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise InputError(f"'{reference}' names no function. Write file.py:function or module:function.")
    module = _load_file(Path(source)) if source.endswith(".py") else _load_module(source)
    function = getattr(module, name, None)
    if not callable(function):
        public_names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(
            f"{source} has no function '{name}'. {suggest(name, public_names) if public_names else 'Define it.'}"
        )
    return function


def _load_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # as under `python -m vbtrain`
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"there is no module '{name}'. Install it, or name a file as {name}.py:function.") from None


def _load_file(path: Path) -> ModuleType:
    """Import a Python file once, under a module name that is derived from its path."""
    name = f"vbtrain_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"there is no file {path}. {RELATIVE_PATHS}")
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it, as a script can
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def check_arguments(function: Callable[..., Any], positional: int, arguments: Mapping[str, Any]) -> None:
    """Raise InputError unless `function` accepts `positional` positional arguments and these keyword arguments."""
    signature = inspect.signature(function)
    names = list(signature.parameters)[positional:]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        unknown = sorted(arguments.keys() - set(names))
        if unknown:
            name = unknown[0]
            raise InputError(f"there is no argument '{name}'. {suggest(name, names) if names else 'Remove it.'}")
    try:
        signature.bind(*[None] * positional, **arguments)
    except TypeError as error:
        raise InputError(f"{getattr(function, '__name__', 'the function')}{signature}: {error}.") from None


def call_builtin(function: Callable[..., Any], *positional: Any, **arguments: Any) -> Any:
    """Call one of vbtrain's functions with arguments from a config, after validating them against its annotations."""
    check_arguments(function, len(positional), arguments)
    parameters = inspect.signature(function).parameters
    for name, value in arguments.items():
        try:
            arguments[name] = TypeAdapter(parameters[name].annotation).validate_python(value)
        except ValidationError as error:
            # For a union, prefer the error of a member whose type fits the value, as it says more.
            problem = min(error.errors(), key=lambda entry: entry["type"].endswith(("_type", "_parsing")))
            if problem["type"] == "value_error":  # from one of our validators
                raise InputError(f"{'.'.join(map(str, [name, *problem['loc']]))}: {problem['ctx']['error']}") from None
            if problem["type"] == "extra_forbidden":
                raise InputError(f"{'.'.join(map(str, [name, *problem['loc']]))} is not a known key.") from None
            raise InputError(f"{name}: {problem['msg']}, not {value!r}.") from None
    return function(*positional, **arguments)
