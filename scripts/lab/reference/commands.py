"""The page on the commands, from their help texts."""

from collections.abc import Iterator
from typing import Any

import typer

from lab.reference.markdown import bullets, entry, join_page, paragraph
from vbtrain.cli.app import app

_INTRODUCTION = """Results go to standard output, and progress, warnings and errors to standard error. The exit status
is 0 when a run has finished or stopped as asked, 1 when training has failed, and 2 for bad input. After saving on a
signal, it is 128 plus the signal's number. `vbtrain --version` prints the version, and every command takes `--help`."""

# The page that explains each command. A subcommand has the page of its group.
_PAGES = {
    "run": "config.md",
    "resume": "checkpoints.md#resuming",
    "verify": "exact.md#checking-your-own-config",
    "audit": "steering.md#audit",
    "eval": "callbacks.md#evaluating-a-checkpoint",
    "export": "language-models.md#export",
    "show": "language-data.md#looking-at-the-samples",
    "status": "steering.md#start-and-watch",
    "set": "steering.md#change",
    "stop": "steering.md#change",
    "compare": "schedules.md#compare",
    "report": "schedules.md#report",
    "validate-trace": "traces.md#making-and-checking-a-trace-file",
    "init": "tutorial.md",
    "schema": "reference/keys.md",
    "trace": "traces.md#making-and-checking-a-trace-file",
}


def page() -> str:
    blocks = ["# Commands", paragraph(_INTRODUCTION)]
    for name, command in typer.main.get_command(app).commands.items():
        blocks += _describe(command, name, f"See [the manual](../{_PAGES[name]}).")
    return join_page(blocks)


def _describe(command: Any, name: str, link: str = "") -> Iterator[str]:
    """Yield the blocks of text for a command, and for its subcommands."""
    subcommands = getattr(command, "commands", {})
    yield f"{'#' * (2 + name.count(' '))} {name}"
    if not subcommands:
        arguments = [parameter.metavar for parameter in command.params if parameter.param_type_name == "argument"]
        options = ["[OPTIONS]"] if len(arguments) < len(command.params) else []
        yield f"```text\n{' '.join(['vbtrain', name, *arguments, *options])}\n```"
    yield paragraph(f"{command.help} {link}")
    yield bullets(map(_describe_parameter, command.params))
    for subname, subcommand in subcommands.items():
        yield from _describe(subcommand, f"{name} {subname}")


def _describe_parameter(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return entry(parameter.metavar.strip("[]"), [], parameter.help)
    name = ", ".join(parameter.opts)
    notes = []
    if not parameter.is_flag:
        name += f" {parameter.metavar}"
        if parameter.required:
            notes.append("required")
        elif parameter.default is not None and parameter.show_default:
            notes.append(f"default `{parameter.default}`")
    if parameter.envvar:
        notes.append(f"or `{parameter.envvar}=1`")
    return entry(name, notes, parameter.help)
