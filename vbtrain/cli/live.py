"""The commands status, set and stop inspect a run, or control it while it trains. None imports torch."""

import json
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vbtrain.buckets.local import local_copy, url_of, with_urls
from vbtrain.cli.console import out, print_lines, say
from vbtrain.cli.display import describe_metrics
from vbtrain.errors import InputError, TrainingError
from vbtrain.processes import wait_until
from vbtrain.trainer.bucket_mailbox import mailbox_of

if TYPE_CHECKING:
    from vbtrain.trainer.folder import RunFolder

_POLL_SECONDS = 0.05
_BUCKET_POLL_SECONDS = 1.0

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or its URL in a bucket.", show_default=False)]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", min=0, max=1e6, help="How long to wait for the run to answer.")
]


def status(
    run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False
) -> None:
    """Show whether a run is live, and how far it has come.

    A run is running, finished, stopped, failed or lost.
    """
    from vbtrain.trainer.folder import RunFolder, describe_change
    from vbtrain.trainer.status import read_status

    run = local_copy(run)
    state = read_status(RunFolder(run))
    if as_json:
        print(json.dumps(state))
        return
    if state["steps"]:
        of_total = f" of {state['steps']:,}"
    elif state["status"] == "running":
        of_total = " of an unknown number"
    else:
        of_total = ""
    lines = {"status": state["status"], "step": f"{state['step']:,}{of_total}", "samples": f"{state['samples']:,}"}
    formats = {
        "batch_size": ("batch", ","),
        "workers": ("workers", ","),
        "loss": ("loss", ".4g"),
        "lr": ("rate", ".3g"),
    }
    lines |= {label: format(state[key], spec) for key, (label, spec) in formats.items() if state[key] is not None}
    if "batch_tokens" in state:
        lines["batch"] = f"{state['batch_tokens']:,} tokens, in {state['batch_size']:,} samples"
    for node in state.get("nodes", ()):
        speed = f", {node['samples_per_second']:,g} samples/s" if node["samples_per_second"] else ""
        lines[f"node {node['name']}"] = f"{node['workers']} worker(s){speed}{', a straggler' * node['straggler']}"
    if metrics := describe_metrics(state):
        lines["validation"] = f"{metrics} (at step {state['val_step']:,})"
    changes = [f"{describe_change(change['set'])} after step {change['step']:,}" for change in state["changes"]]
    if len(changes) > 5:
        changes = [f"{len(changes) - 5} earlier", *changes[-5:]]
    if changes:
        lines["changes"] = "; ".join(changes)
    if "error" in state:
        lines["error"] = state["error"]
    if state["status"] in ("stopped", "lost"):
        lines["to go on"] = f"vbtrain resume {shlex.quote(with_urls(run))}"
    print_lines(lines)


def set_(
    run: Run,
    changes: Annotated[
        list[str],
        typer.Argument(metavar="KEY=VALUE ...", help="The new settings, like `batch.size=256`.", show_default=False),
    ],
    timeout: Timeout = 1800,
) -> None:
    """Change a setting of a run while it trains.

    You can change the source of batch sizes, `batch.trace_end`, `stop`, `optimizer.lr`, `data.skip`, the weights of a
    mixture, `eval.every` and `checkpoint.every`.
    """
    from vbtrain.config.live import make_request
    from vbtrain.trainer.status import is_live

    run = local_copy(run)
    advice = f"To go on with the change: {shlex.join(['vbtrain', 'resume', with_urls(run), *changes])}"
    folder = _live_folder(run, advice)
    mailbox = mailbox_of(run)
    deadline = time.monotonic() + timeout
    wait_until(lambda: folder.config.exists() or not is_live(folder), timeout, _poll_seconds(run))
    request = make_request(folder.config, changes)
    key = mailbox.post(request)
    answer: dict[str, Any] | None = None

    def answered_or_ended() -> bool:
        nonlocal key, answer
        live = is_live(folder)  # checked first, since a run may answer just before it ends
        answer = mailbox.take_answer(key)
        if live and answer is None and not mailbox.holds(key):  # a launch that was just starting has cleared it
            key = mailbox.post(request)
        return answer is not None or not live

    try:
        in_time = wait_until(answered_or_ended, deadline - time.monotonic(), _poll_seconds(run))
    finally:
        withdrawn = mailbox.withdraw(key)
        mailbox.tidy_up()
    if answer is None and in_time:
        raise TrainingError(f"The run ended before it confirmed the change. {advice}")
    if answer is None:
        outcome = "so the change is withdrawn" if withdrawn else "but may still take the change; see `vbtrain status`"
        raise TrainingError(f"The run did not answer within {timeout:g} s, {outcome}.")
    if "refused" in answer:
        raise InputError(f"{answer['refused']} The run goes on as it was.")
    for warning in answer["warnings"]:
        say("warning", warning)
    out.print(f"The run took the change after step {answer['step']}.")


def stop(run: Run, timeout: Timeout = 1800) -> None:
    """Tell a live run to save and exit, and wait until it has."""
    from vbtrain.trainer.folder import RunFolder
    from vbtrain.trainer.status import is_live, read_status

    run = local_copy(run)
    folder = _live_folder(run, "There is nothing to stop.")
    folders = [folder, *map(RunFolder, sorted(run.glob("peers/*/")))]
    keys: dict[Path, str] = {}

    def all_stopped() -> bool:
        """Return whether no run is live. Post a stop request to each live one that has none."""
        live = list(filter(is_live, folders))
        for live_folder in live:
            if not mailbox_of(live_folder.path).holds(keys.get(live_folder.path, "")):
                keys[live_folder.path] = mailbox_of(live_folder.path).post({"stop": True})
        return not live

    try:
        in_time = wait_until(all_stopped, timeout, _poll_seconds(run))
    finally:
        for path, key in keys.items():
            mailbox_of(path).withdraw(key)
            mailbox_of(path).tidy_up()
    if not in_time:
        raise TrainingError(
            f"The run has not stopped within {timeout:g} s. To stop it sooner, send it SIGTERM, which also saves, and "
            "abandons a step that takes long."
        )
    state = read_status(folder)
    if state["status"] not in ("stopped", "finished"):
        raise TrainingError(f"The run ended without saving: it is {state['status']}. {state.get('error', '')}".strip())
    out.print(f"The run has {state['status']} after step {state['step']}.")


def _poll_seconds(run: Path) -> float:
    return _BUCKET_POLL_SECONDS if url_of(run) else _POLL_SECONDS


def _live_folder(run: Path, advice: str) -> "RunFolder":
    """Return the folder of a run that is running, or raise an InputError that ends with `advice`."""
    from vbtrain.trainer.folder import RunFolder
    from vbtrain.trainer.status import read_status

    folder = RunFolder(run)
    current_status = read_status(folder)["status"]
    if current_status != "running":
        raise InputError(f"The run in {run} is not running, but {current_status}. {advice}")
    return folder
