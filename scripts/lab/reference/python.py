"""The page on the library's public names, from their signatures and docstrings."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import vbtrain
from lab.reference.markdown import bullets, join_page, paragraph

_INTRODUCTION = """This page lists every public name of the package `vbtrain`. [The library](../library.md) shows how
they work together, and [Config keys](keys.md) explains the options that they share with a config."""

# The public names in the order of the page, each with its public methods and properties.
MEMBERS = {
    "Engine": "steps backward reduce prefetch update count_steps scheduler skip save load snapshot restore consensus "
    "close step position rank workers",
    "Step": "",
    "Report": "",
    "Trainer": "fit evaluate request_stop log signal",
    "launch": "",
    "whole_batch": "",
    "fetch": "",
    "Adaptive": "",
    "Given": "",
    "PerWorker": "",
    "Timed": "",
    "AllReduce": "",
    "Gossip": "",
    "Swarm": "address",
    "Callback": "on_start on_step_start on_micro_batch_end on_step_end on_eval_end on_log on_end close state_dict "
    "load_state_dict",
    "EMA": "applied",
    "EarlyStop": "",
    "Profile": "",
    "Rollback": "decisions",
    "Mixer": "mix start wait close",
    "SwarmAverager": "address average start wait close",
    "InputError": "",
    "UsageError": "",
    "TrainingError": "",
}
_WITHOUT_SIGNATURE = ("Step", "Report", "Callback", "InputError", "UsageError", "TrainingError")
_INTERNAL_PARAMETERS = ("self", "in_tokens")


def page() -> str:
    blocks = ["# Python names", paragraph(_INTRODUCTION)]
    for name, members in MEMBERS.items():
        public = getattr(vbtrain, name)
        blocks.append(f"## {name}")
        if name not in _WITHOUT_SIGNATURE:
            blocks.append(f"```python\nvbtrain.{name}{_signature(public)}\n```")
        blocks += _docstring(public)
        for member_name in members.split():
            member = getattr(public, member_name)
            signature = "" if isinstance(member, property) else _signature(member)
            blocks.append(f"### {name}.{member_name}")
            blocks.append(signature and f"```python\n{member_name}{signature}\n```")
            blocks += _docstring(member)
    return join_page(blocks)


def _signature(function: Any) -> str:
    """Return the parameters with their defaults, but without annotations, which name internal types."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in _INTERNAL_PARAMETERS
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def _docstring(public: Any) -> Iterator[str]:
    """Yield the paragraphs, examples and lists of a docstring as Markdown."""
    for block in inspect.getdoc(public).split("\n\n"):
        if block.startswith(">>>"):
            yield f"```pycon\n{block}\n```"
        elif block.startswith("- "):
            yield bullets(re.split(r"^- ", block, flags=re.MULTILINE)[1:])
        else:
            yield paragraph(block)
