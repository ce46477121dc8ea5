"""Build the job that the launcher hands to each worker. Nothing here imports torch."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from vbtrain.buckets.local import local_copy
from vbtrain.checkpoint.manifest import NAME, Manifest, latest_checkpoint, read_manifest
from vbtrain.checkpoint.migrate import with_saved_lora_targets
from vbtrain.checkpoint.stored import StoredRun
from vbtrain.config.explain import ConfigLocations
from vbtrain.config.load import expand_shorthand, load_config, make_config, read_config_file
from vbtrain.config.schedule import read_configured_trace
from vbtrain.config.schema import Config
from vbtrain.errors import InputError
from vbtrain.options.batch import SOURCES, Batch
from vbtrain.options.engine import MICRO_BATCH_KEYS
from vbtrain.run.trust import require_trust
from vbtrain.schedule.trace import Trace
from vbtrain.trainer.folder import RunFolder
from vbtrain.trainer.trackers.base import TITLES
from vbtrain.variables import expand, map_texts

# Sends the user an event, such as "started", "progress", "eval", "warning" or "note", with a JSON value.
Emit = Callable[[str, Any], None]


@dataclass(frozen=True)
class Job:
    """A config, with the folder to run it in and the checkpoint to continue from."""

    config: Config
    locations: ConfigLocations
    output: Path
    trace: Trace | None = None  # None with `batch.trace` set: take the copy in the checkpoint
    resume: bool = False  # continue from the output's newest checkpoint, if it has one
    checkpoint: Path | None = None  # continue from this one instead
    stop_after: int | None = None
    record_hashes: bool = False
    from_checkpoint: bool = False  # the config came from a checkpoint, and so includes the live changes
    elastic: bool = False  # further nodes may join while it runs
    config_file: Path | None = None  # the file that the user named, if any


def new_job(path: Path, overrides: Sequence[str], *, resume: bool = False, stop_after: int | None = None) -> Job:
    """Return the job for a config file."""
    config, locations = load_config(path, overrides)
    if resume:
        require_output(config, path, "--resume")
    output = local_copy(config.output) if config.output else _fresh_folder(path.stem)
    trace = read_configured_trace(config)
    return Job(config, locations, output, trace, resume, stop_after=stop_after, config_file=path.absolute())


def require_output(config: Config, path: Path, needed_by: str) -> None:
    """Refuse a config that leaves the run folder's name to the clock, where launches must choose the same one."""
    if config.output is None:
        raise InputError(f"{needed_by} needs a fixed folder. Set `output` in {path}, or add output=runs/NAME.")


def resumed_job(
    path: Path,
    overrides: Sequence[str],
    stop_after: int | None = None,
    *,
    trust_code: bool = False,
    trains: bool = True,
) -> Job:
    """Return the job that continues from `path`, which is a checkpoint or a run folder.

    Unless `trains` is true, the job has no trackers and no swarm.
    """
    names_checkpoint = path.absolute().parent.name == "checkpoints" and path.name.startswith("step-")
    names_checkpoint |= (path / NAME).exists()
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Name a run folder, or a checkpoint in its checkpoints/.")
    if names_checkpoint:
        in_run = path.absolute().parent.name == "checkpoints"
        run_folder = RunFolder(Path(os.path.normpath(path / "../.."))) if in_run else None
        manifest: Manifest | None = read_manifest(path)
    else:
        run_folder = RunFolder(Path(os.path.normpath(path / "..")) if path.name == "checkpoints" else path)
        manifest = latest_checkpoint(run_folder.checkpoints, verify=False)
    if manifest is None:  # killed before its first save
        if not (run_folder and run_folder.holds_run and run_folder.config.exists()):
            raise InputError(f"{path} holds no run. Start one with `vbtrain run CONFIG`.")
        written, locations = read_config_file(run_folder.config)
        raw = written
    elif "config" not in manifest.run:
        raise InputError(
            f"{path} was written by the library and has no config. Run its script again, or open it with engine.load()."
        )
    else:
        locations = ConfigLocations(f"the config in {manifest.folder}")
        stored = StoredRun.of(manifest)
        written = stored.as_written(manifest.run["config"])
        raw = with_saved_lora_targets(stored.config(), manifest)
    # Only the user chooses the output folder, never a stored config.
    raw = {key: value for key, value in expand_shorthand(raw).items() if key != "output"}
    config, locations = make_config(raw if trains else _without_training(raw), overrides, locations, Path.cwd())
    if not trust_code:
        require_trust(config, written, locations)
    if config.output:
        output = local_copy(config.output)
    elif run_folder:
        output = run_folder.path
    else:
        output = _fresh_folder(path.name)
    if manifest and run_folder and not names_checkpoint and output.resolve() != run_folder.path.resolve():
        # The job writes to another folder, so it must name the checkpoint that it starts from.
        manifest = latest_checkpoint(run_folder.checkpoints)
        names_checkpoint = True
    new_batch = any(key[0] == "batch" and (len(key) == 1 or key[1] in SOURCES) for key in locations.overrides)
    trace = read_configured_trace(config) if new_batch or manifest is None else None
    return Job(
        config,
        locations,
        output,
        trace,
        resume=not names_checkpoint,
        checkpoint=manifest.folder if manifest and names_checkpoint else None,
        stop_after=stop_after,
        from_checkpoint=manifest is not None,
    )


def _without_training(raw: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the parts that only training uses, and which may need secrets or trust."""
    log = {key: value for key, value in raw.get("log", {}).items() if key not in TITLES}
    in_swarm = raw.get("sync", {}).get("backend") == "dht"
    return raw | {"log": log} | ({"sync": {"diloco": raw["sync"].get("diloco")}} if in_swarm else {})


def with_trace(job: Job, checkpoint: Manifest | None) -> Job:
    """Return the job with its trace loaded. A resumed job takes it from the checkpoint that the workers verified."""
    config = job.config
    if config.batch.trace is None or job.trace is not None:
        return job
    if checkpoint is None:
        return replace(job, trace=read_configured_trace(config))
    saved = StoredRun.of(checkpoint).config()["batch"]
    # The source of batches may have been changed live since the job was made.
    if saved.get("trace") not in (config.batch.trace, config.to_plain()["batch"]["trace"]):
        micro_batch_settings = {key: getattr(config.batch, key) for key in MICRO_BATCH_KEYS}
        config = config.model_copy(
            update={"batch": Batch.model_validate(map_texts(saved, expand) | micro_batch_settings)}
        )
    return replace(
        job, config=config, trace=saved_trace(checkpoint, config.batch.trace_end) if config.batch.trace else None
    )


def saved_trace(manifest: Manifest, end: str | None) -> Trace:
    """Read the copy of the trace that a checkpoint holds."""
    in_tokens = manifest.content["states"][0]["course"].get("in_tokens", False)
    return Trace(manifest.trace_sizes(), end or "stop", in_tokens=in_tokens)


def _fresh_folder(name: str) -> Path:
    """Return an unused run folder named after `name` and the current time."""
    base = f"runs/{name}-{datetime.now():%Y%m%d-%H%M%S}"
    candidates = (Path(base if number == 1 else f"{base}-{number}") for number in range(1, 10_000))
    return next(path for path in candidates if not path.exists())
