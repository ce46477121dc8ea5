"""Assemble the `vbtrain` program. Commands import what they need when they run, so that --help is quick."""

import typer

from vbtrain.cli import live, project, results, show, traces, training
from vbtrain.cli.console import reporting_errors
from vbtrain.version import VERSION

app = typer.Typer(
    help="Train PyTorch models with any batch size at any step, on any number of workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    training.run,
    training.resume,
    training.verify,
    training.audit,
    training.eval_,
    training.export,
    show.show,
    live.status,
    live.set_,
    live.stop,
    results.compare,
    results.report,
    traces.validate_trace,
    project.init,
    project.schema,
):
    app.command(command.__name__.strip("_").replace("_", "-"))(reporting_errors(command))
app.add_typer(traces.app, name="trace")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"vbtrain {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: bool = typer.Option(False, "--version", callback=_show_version, help="Print the version and exit."),
) -> None:
    pass


def main() -> None:
    app(prog_name="vbtrain")
