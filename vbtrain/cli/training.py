"""The commands run, resume, verify, audit, eval and export all load the model."""

import os
import re
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vbtrain.buckets.local import with_urls
from vbtrain.buckets.pull import pulled
from vbtrain.cli.console import out, print_lines, print_plot, print_table, say
from vbtrain.cli.display import Display, print_summary
from vbtrain.cli.output import make_output_lossy
from vbtrain.errors import InputError, TrainingError
from vbtrain.processes import under_torchrun

if TYPE_CHECKING:
    from vbtrain.launcher.start import RendezvousOptions
    from vbtrain.run.job import Job

ConfigPath = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="The YAML file that describes the run.", show_default=False)
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE ...]",
        help="Settings that override the config, like `optimizer.lr=0.01`.",
        show_default=False,
    ),
]
Checkpoint = Annotated[
    Path, typer.Argument(metavar="CKPT", help="A checkpoint, or a run folder, whose newest checkpoint is used.")
]
StopAfter = Annotated[
    int | None, typer.Option(metavar="STEP", min=1, help="Save and exit after this step. The schedule stays as it is.")
]
Nodes = Annotated[
    str | None,
    typer.Option(metavar="MIN[:MAX]", help="Train on this many machines. With MIN:MAX, they may come and go."),
]
Rendezvous = Annotated[
    str | None,
    typer.Option(
        metavar="FOLDER|URL|HOST:PORT", help="Where the machines find each other. Give the same on all of them."
    ),
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code",
        envvar="VBTRAIN_TRUST_CODE",
        help="Allow the code, trackers and peers that the run names, although you have not launched them here.",
    ),
]


def run(
    config: ConfigPath,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the config and show the plan, but do not train.")
    ] = False,
    stop_after: StopAfter = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in `output` if there is one.")] = False,
    nodes: Nodes = None,
    rendezvous: Rendezvous = None,
) -> None:
    """Train the model that a config describes."""
    from vbtrain.launcher.managers import choose_nodes
    from vbtrain.run.job import new_job, require_output

    display = make_display()
    job = new_job(config, overrides or [], resume=resume, stop_after=stop_after)
    node_options = choose_nodes(nodes, rendezvous, swarm=job.config.sync.backend == "dht")
    torchrun_has_nodes = under_torchrun() and os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    if torchrun_has_nodes or (node_options and node_options.max_nodes > 1):
        require_output(job.config, config, "A run on several nodes")
    if dry_run:
        _show_plan(job, node_options)
    else:
        _train(job, display, node_options)


def resume(
    checkpoint: Checkpoint,
    overrides: Overrides = None,
    stop_after: StopAfter = None,
    nodes: Nodes = None,
    rendezvous: Rendezvous = None,
    trust_code: TrustCode = False,
) -> None:
    """Continue a run from its checkpoint, on any number of workers.

    The settings come from the checkpoint. With `output=FOLDER`, the run continues in that folder as a branch.
    """
    from vbtrain.launcher.managers import choose_nodes
    from vbtrain.run.job import resumed_job

    display = make_display()
    job = resumed_job(pulled(checkpoint), overrides or [], stop_after, trust_code=trust_code)
    _train(job, display, choose_nodes(nodes, rendezvous, swarm=job.config.sync.backend == "dht"))


def verify(
    config: ConfigPath,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=2, metavar="N", help="How many steps each trial run takes.")] = 20,
) -> None:
    """Check that a config gives the same weights on any workers.

    This takes the first steps three times: on one worker, on several, and with a stop and a resume.
    """
    from vbtrain.run.job import new_job

    display = make_display(quiet=True)
    job = new_job(config, overrides or [])
    from vbtrain.launcher.verify import verify

    trials = verify(job, steps, display, lambda name: say("note", f"Running {name}."))
    print_table(
        ("run", "weights_sha256", "largest difference"),
        [(trial.name, trial.sha256[:16], f"{trial.largest_difference:.3g}") for trial in trials],
    )
    differing = [trial for trial in trials if trial.sha256 != trials[0].sha256]
    if not differing:
        out.print("All runs have the same bits.")
    elif not job.config.exact:
        out.print("The runs differ, as they may without `exact: true`.")
    else:
        step, tensor = differing[0].first_difference or (steps, "the final weights")
        out.print(f"Not exact: '{differing[0].name}' first differs after step {step}, in {tensor}.", soft_wrap=True)
        raise TrainingError(
            "Look for randomness or state in the model or data that is not drawn from torch, NumPy or `random`, "
            "or not kept in the state_dict."
        )


def audit(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of an exact run.", show_default=False)],
    overrides: Overrides = None,
    steps: Annotated[
        str,
        typer.Option(
            metavar="FIRST:LAST",
            help="The steps to replay, like `100:200`. By default, all of them.",
            show_default=False,
        ),
    ] = ":",
    trust_code: TrustCode = False,
) -> None:
    """Replay an exact run, and check it against its log.

    The replay runs on one worker, and names the first step that differs.
    """
    ends = re.fullmatch(r"([1-9]\d{0,17})?:([1-9]\d{0,17})?|([1-9]\d{0,17})", steps)
    if not ends:
        raise InputError("--steps takes FIRST:LAST, like 100:200. Steps count from 1, and either end may be left out.")
    bounds = (ends[1] or ends[3], ends[2] or ends[3])  # a single number is both ends
    first, last = (int(bound) if bound else None for bound in bounds)

    from vbtrain.launcher.logs import forward_logs
    from vbtrain.launcher.result import user_facing_errors
    from vbtrain.run.audit import audit
    from vbtrain.trainer.folder import RunFolder

    forward_logs(lambda *_: None)  # the run has shown these messages, and the replay's settings are not the run's
    reported_at = time.monotonic()

    def on_step(step: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > 10:
            reported_at = time.monotonic()
            say("note", f"Replayed step {step:,}.")

    with user_facing_errors():
        verdict = audit(RunFolder(pulled(run)), overrides or [], first, last, on_step, trust_code)
    start = with_urls(verdict.start or "the start")
    edited = f"The code has changed since those steps were taken: {', '.join(verdict.edited)}."
    difference = verdict.difference
    if not difference:
        out.print(f"Steps {verdict.first} to {verdict.last} are as logged, in a replay from {start}.", soft_wrap=True)
        if verdict.edited:
            say("warning", edited)
        if verdict.unlogged:
            say("warning", f"{verdict.unlogged:,} of them have no row in the log; later fingerprints cover them.")
        return
    out.print(f"The first difference is in step {difference['step']}, in a replay from {start}.", soft_wrap=True)
    sides = ("logged", "replayed")
    print_table(("", *difference["logged"]), [(side, *map(str, difference[side].values())) for side in sides])
    if verdict.edited:
        raise TrainingError(f"{edited} That may be the cause.")
    if verdict.changed_features:
        raise TrainingError(
            f"Version 0.1.0 took these steps, and {verdict.changed_features} may give other bits now. "
            "Audit them with 0.1.0."
        )
    if verdict.machine_differences:
        raise TrainingError(
            f"This machine is not of the run's kind, which may be the cause: {verdict.machine_differences}."
        )
    raise TrainingError(
        "If the code, the data and the kind of machine are the run's, that step was computed wrongly. Resume from a "
        "checkpoint before it."
    )


def eval_(
    checkpoint: Checkpoint,
    overrides: Overrides = None,
    split: Annotated[
        str,
        typer.Option(metavar="NAME", help="The split to evaluate, such as `test`. Your data function gets this name."),
    ] = "val",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Evaluate a checkpoint on any split of its data.

    This writes no files. It runs on one worker unless you add `workers=N`.
    """
    from vbtrain.launcher.function import launch
    from vbtrain.launcher.result import user_facing_errors
    from vbtrain.run.evaluate import checkpoint_job, evaluate
    from vbtrain.trainer.logs import strict_json

    make_display(quiet=True)
    job = checkpoint_job(pulled(checkpoint), overrides or [], trust_code)
    with user_facing_errors(), redirect_stdout(sys.stderr):  # the user's code may print
        if job.config.workers == 1:
            row = evaluate(job, split)
        else:
            row = launch(evaluate, job.config.workers, args=(job, split))
    if as_json:
        print(strict_json(row), end="")
    else:
        # `value == value` leaves out NaN.
        values = {key: f"{value:.6g}" for key, value in row.items() if key.startswith("val_") and value == value}
        print_lines({"checkpoint": str(job.checkpoint), "step": f"{row['step']:,}", "split": split} | values)


def export(
    checkpoint: Checkpoint,
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The folder to write. It must be new or empty.", show_default=False)
    ],
    merge: Annotated[
        bool, typer.Option("--merge", help="Write the whole model, with its LoRA adapter merged in.")
    ] = False,
    ema: Annotated[
        bool, typer.Option("--ema", help="Write the moving average of the weights, which the callback `ema` keeps.")
    ] = False,
    trust_code: TrustCode = False,
) -> None:
    """Write a run's model for transformers or peft to load.

    The folder also gets the run's tokenizer and chat template.
    """
    from vbtrain.launcher.result import user_facing_errors
    from vbtrain.run.evaluate import checkpoint_job
    from vbtrain.run.export import export

    make_display(quiet=True)
    with user_facing_errors():
        job = checkpoint_job(pulled(checkpoint), ["device=cpu"], trust_code)
        export(job, folder, merge, ema)
    out.print(f"Wrote {folder} from {with_urls(job.checkpoint)}.", soft_wrap=True)


def make_display(quiet: bool = False) -> Display:
    """Return a display that also shows the package's log, and make standard output and error safe to write to."""
    from vbtrain.launcher.logs import forward_logs

    make_output_lossy()
    display = Display(quiet)
    forward_logs(display, is_primary=not under_torchrun() or os.environ["RANK"] == "0")
    return display


def _train(job: "Job", display: Display, node_options: "RendezvousOptions | None") -> None:
    """Run the job, print its summary or error, and exit with its status."""
    from vbtrain.launcher.start import start

    with display:
        result = start(job, display, node_options)
    if result.summary:
        print_summary(result.summary, result.output)
    elif result.message:
        say("warning" if result.kind == "done" else "error", result.message)
    raise typer.Exit(result.exit_status)


def _show_plan(job: "Job", node_options: "RendezvousOptions | None") -> None:
    """Print what --dry-run shows."""
    from vbtrain.launcher.start import check_launch

    check_launch(job, node_options)
    from vbtrain.devices.base import Device
    from vbtrain.launcher.result import user_facing_errors
    from vbtrain.run.check_config import check_job, local_workers
    from vbtrain.run.plan import plan
    from vbtrain.run.worker import select_device

    workers_per_node = local_workers(job.config)
    workers = workers_per_node * (node_options.max_nodes if node_options else 1)
    with user_facing_errors():
        lines, trace, warnings = plan(
            check_job(job, workers),
            workers_per_node,
            workers,
            Device() if job.config.device == "xla" else select_device(job.config, 0),
        )
    print_lines(lines)
    if trace:
        print_plot(trace.sizes)
    for warning in warnings:
        say("warning", warning)
