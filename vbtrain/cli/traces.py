"""These commands check, make and convert traces. None of them imports torch."""

import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vbtrain.buckets.url import is_url
from vbtrain.cli.console import print_lines, print_plot, reporting_errors, say
from vbtrain.duration import Duration
from vbtrain.errors import InputError, require_choice
from vbtrain.files import local_path
from vbtrain.sizes import MAX_BATCH
from vbtrain.tasks.catalog import CATALOG

if TYPE_CHECKING:
    from vbtrain.config.schema import Config
    from vbtrain.schedule.config import DatasetInfo
    from vbtrain.schedule.trace import Trace

app = typer.Typer(help="Make a trace file, from a shape or an availability log.", no_args_is_help=True)
make = typer.Typer(
    help="Write a shape as a trace file. A LENGTH is like `500 steps`, `1M samples` or `2B tokens`.",
    no_args_is_help=True,
)
app.add_typer(make, name="make")


def _size(description: str) -> Any:
    return typer.Option(metavar="SIZE", min=1, max=MAX_BATCH, help=description)


def _length(description: str) -> Any:
    return typer.Option(metavar="LENGTH", help=description)


Start = Annotated[int, _size("The first batch size.")]
End = Annotated[int, _size("The last batch size.")]
Total = Annotated[str | None, _length("The length of the whole trace. By default it is that of the shape.")]
Multiple = Annotated[int, _size("Round the sizes between the two ends to a multiple of this.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="The file to write. By default the trace is printed."),
]
DatasetSize = Annotated[int | None, typer.Option(metavar="N", min=1, help="The number of samples in an epoch.")]
Tokens = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="The number of tokens in a sample, for lengths in tokens.")
]


def validate_trace(
    path: Annotated[str, typer.Argument(metavar="TRACE", help="A CSV file of batch sizes, or its URL in a bucket.")],
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also show the idle workers and the learning rates under this config."),
    ] = None,
    dataset_size: DatasetSize = None,
    epoch_end: Annotated[
        str | None,
        typer.Option(metavar="carry|drop|keep", help="How an epoch ends. By default it ends as in the config."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the description as JSON.")] = False,
) -> None:
    """Check a trace file, and describe its batch sizes."""
    from vbtrain.config.load import load_config
    from vbtrain.config.schedule import make_schedule_config
    from vbtrain.run.plan_summary import describe_batches, plan_summary, trace_facts
    from vbtrain.schedule.config import EPOCH_ENDS, DatasetInfo
    from vbtrain.schedule.tracefile import read_trace

    loaded, locations = load_config(config) if config else (None, None)
    require_choice("--epoch-end", epoch_end or "carry", EPOCH_ENDS)
    source = path if is_url(path) else local_path(path)
    trace, warnings = read_trace(source, (loaded and loaded.batch.trace_end) or "stop")
    data_info = _data_info(loaded, dataset_size, epoch_end) if loaded else DatasetInfo.of(dataset_size, epoch_end)
    description = trace_facts(trace, data_info)
    if loaded and locations:
        try:
            schedule_config = make_schedule_config(loaded, locations, trace, data_info)
            planned, _ = plan_summary(
                loaded, schedule_config, data_info, loaded.workers or 1, loaded.optimizer.lr or 1e-3
            )
        except InputError:
            if data_info.size:
                raise
            planned = {"warnings": ["The rates depend on the size of the data set. Give it with --dataset-size."]}
        warnings += planned.pop("warnings")
        description = planned | description
    if as_json:
        print(json.dumps(description | {"warnings": warnings}))
    else:
        print_lines(describe_batches(description))
        print_plot(trace.sizes)
    for warning in warnings:
        say("warning", warning)


def _data_info(
    config: "Config", size: int | None, epoch_end: str | None = None, tokens: int | None = None
) -> "DatasetInfo":
    """Return what is known of the data set without loading it. The arguments take precedence over the config."""
    from vbtrain.schedule.config import DatasetInfo

    built_in = CATALOG.get(config.data.name)
    context = config.data.args.get("context", 128)
    tokens = tokens or (context if config.data.name == "text" and isinstance(context, int) else None)
    size = size or (built_in.train_size if built_in else None)
    return DatasetInfo.of(size, epoch_end or config.data.epoch_end, tokens)


def _write(trace: "Trace", output: Path | None) -> None:
    """Write the trace to a new file, or to standard output if `output` is None."""
    from vbtrain.schedule.tracefile import trace_lines

    if output is None:
        sys.stdout.writelines(trace_lines(trace))
        return
    if output.exists():
        raise InputError(f"{output} exists. Remove it, or choose another --output.")
    output.parent.mkdir(parents=True, exist_ok=True)
    with output.open("x") as file:
        file.writelines(trace_lines(trace))
    say("note", f"Wrote {trace.rows:,} steps, {trace.total:,} samples to {output}.")


def _write_shape(
    shape: dict[str, Any], length: str | None, size: int | None, tokens: int | None, output: Path | None
) -> None:
    """Write the trace of a shape. It is built by the config's `batch` section, so that both give the same trace."""
    from pydantic import ValidationError

    from vbtrain.fields import describe_invalid_value
    from vbtrain.options.batch import SHAPES, Batch
    from vbtrain.schedule.config import DatasetInfo
    from vbtrain.schedule.shapes import UnknownLength, fit

    data_info = DatasetInfo(size, tokens_per_sample=tokens)
    try:
        trace = Batch(**shape, trace_end=SHAPES[next(iter(shape))]).make_shape(data_info)  # type: ignore[arg-type]
        trace = fit(trace, Duration.parse(length), data_info) if length else trace
    except UnknownLength as error:
        flag = "--dataset-size" if error.length.unit == "epochs" else "--tokens-per-sample"
        raise InputError(f"'{error.length}' needs {flag}. Give it, or use steps or samples.") from None
    except ValidationError as error:
        raise InputError(describe_invalid_value(error.errors()[:1])) from None
    _write(trace, output)


@make.command()
@reporting_errors
def constant(
    size: Annotated[int, _size("The batch size.")],
    length: Annotated[str, _length("The length of the trace.")],
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace in which the batch size never changes."""
    _write_shape({"steps": [(size, length)]}, None, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def ramp(
    start: Start,
    end: End,
    over: Annotated[str, _length("The duration of the change.")],
    multiple: Multiple = 1,
    length: Total = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace that changes linearly, and then holds."""
    shape = {"start": start, "end": end, "over": over, "multiple": multiple}
    _write_shape({"ramp": shape}, length, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def doubling(
    start: Start,
    end: End,
    every: Annotated[str, _length("The duration between two doublings.")],
    length: Total = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace that doubles at intervals, and then holds."""
    shape = {"start": start, "end": end, "every": every}
    _write_shape({"doubling": shape}, length, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def steps(
    stages: Annotated[
        list[str], typer.Argument(metavar="SIZE:LENGTH ...", help="The stages, like `128:200 '512:1M samples'`.")
    ],
    length: Total = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace of stages, each with its own size and length."""
    for stage in stages:
        if ":" not in stage:
            raise InputError(f"'{stage}' is not SIZE:LENGTH. Write it like 128:200 or '512:1M samples'.")
    _write_shape({"steps": [stage.split(":", 1) for stage in stages]}, length, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def sawtooth(
    low: Annotated[int, _size("The batch size at the start of each period.")],
    high: Annotated[int, _size("The batch size at the end of each period.")],
    period: Annotated[str, _length("The duration of one climb.")],
    multiple: Multiple = 1,
    length: Total = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace that climbs linearly in every period."""
    shape = {"low": low, "high": high, "period": period, "multiple": multiple}
    _write_shape({"sawtooth": shape}, length, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def spike(
    base: Annotated[int, _size("The usual batch size.")],
    peak: Annotated[int, _size("The batch size during a spike.")],
    gap: Annotated[str, _length("The duration before each spike.")],
    width: Annotated[str, _length("The duration of a spike.")],
    length: Total = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace that alternates between two batch sizes."""
    shape = {"base": base, "peak": peak, "gap": gap, "width": width}
    _write_shape({"spike": shape}, length, dataset_size, tokens_per_sample, output)


@make.command()
@reporting_errors
def grow(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A config whose learning rate decays.")],
    largest: Annotated[
        int | None,
        typer.Option(
            "--max",
            metavar="SIZE",
            min=1,
            max=MAX_BATCH,
            help="The largest batch size. By default it is 16 times the first.",
        ),
    ] = None,
    output: Output = None,
    dataset_size: DatasetSize = None,
    tokens_per_sample: Tokens = None,
) -> None:
    """Write a trace that grows in place of a config's decay.

    Under the rule `linear`, this is the method of Smith et al. Under `root`, it is Seesaw. The command prints the
    overrides with which to run the trace.
    """
    from vbtrain.config.load import load_config
    from vbtrain.config.schedule import make_schedule_config, read_configured_trace
    from vbtrain.schedule.shapes import in_place_of_decay

    loaded, locations = load_config(config)
    data_info = _data_info(loaded, dataset_size, "carry", tokens_per_sample)
    if loaded.lr.schedule == "constant":
        raise locations.error("lr.schedule", "there is no decay to replace. Use cosine, linear, wsd or step.")
    schedule_config = make_schedule_config(loaded, locations, read_configured_trace(loaded), data_info)
    durations = (schedule_config.stop, schedule_config.warmup, *schedule_config.milestones)
    if data_info.size is None and any(duration and duration.unit == "epochs" for duration in durations):
        raise InputError(f"{config} counts in epochs of a size that is not known here. Give --dataset-size.")
    lengths = schedule_config.lengths(data_info)
    reference = schedule_config.reference
    schedule = lengths.schedule
    if lengths.needs_token_counts or schedule.length == float("inf"):
        raise InputError(f"{config}: the run's length is not known. Give --tokens-per-sample, or `stop` in samples.")
    _write(in_place_of_decay(schedule, reference, max(largest or 16 * reference, reference)), output)
    # The run keeps its decay, and the scaling rule cancels it as the batch grows. Lengths in steps would shift under
    # the new trace, so they are restated in samples or tokens.
    unit = "tokens" if lengths.in_tokens else "samples"
    settings = [f"lr.reference_batch={reference}"]
    spans = {"stop": schedule.length, "lr.warmup": schedule.warmup}
    if loaded.lr.schedule == "wsd":
        spans["lr.decay"] = schedule.length - schedule.stable
    settings += [f"{key}={round(amount)} {unit}" for key, amount in spans.items() if amount]
    if schedule.milestones:
        milestones = ", ".join(f"{round(milestone)} {unit}" for milestone in schedule.milestones)
        settings.append(f"lr.milestones=[{milestones}]")
    say("note", f"Keep the config's schedule, and run it with {shlex.join(settings)}")


@app.command()
@reporting_errors
def convert(
    log: Annotated[
        Path,
        typer.Argument(
            metavar="LOG", help="A CSV file of times and device counts, or a log in SkyPilot's or Bamboo's format."
        ),
    ],
    samples_per_device: Annotated[int, _size("How many samples each device adds to a batch.")],
    seconds_per_step: Annotated[float, typer.Option(metavar="SECONDS", min=1e-6, help="How long a step takes.")],
    output: Output = None,
) -> None:
    """Turn a log of available devices into a trace."""
    from vbtrain.schedule.availability import convert, read_availability

    _write(convert(*read_availability(log), samples_per_device, seconds_per_step), output)
