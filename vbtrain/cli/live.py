"""The commands that look at a run, or reach it while it trains: status, set and stop. None imports torch."""

import json
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vbtrain.cli.console import out, print_lines, say
from vbtrain.errors import InputError, TrainingError

if TYPE_CHECKING:
    from vbtrain.trainer.folder import RunFolder

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]
Timeout = Annotated[float, typer.Option(metavar="SECONDS", min=0, max=1e6, help="The longest wait for the run.")]


def status(run: Run, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say whether a run is running, finished, stopped, failed or lost, and where it stands."""
    from vbtrain.cli.display import describe_metrics
    from vbtrain.trainer.folder import RunFolder, describe_change
    from vbtrain.trainer.status import read_status

    facts = read_status(RunFolder(run))
    if as_json:
        print(json.dumps(facts))
        return
    of = f" of {facts['steps']:,}" if facts["steps"] else " of an unknown number" * (facts["status"] == "running")
    lines = {"status": facts["status"], "step": f"{facts['step']:,}{of}", "samples": f"{facts['samples']:,}"}
    forms = {"batch_size": ("batch", ","), "workers": ("workers", ","), "loss": ("loss", ".4g"), "lr": ("rate", ".3g")}
    lines |= {label: format(facts[key], form) for key, (label, form) in forms.items() if facts[key] is not None}
    if "batch_tokens" in facts:
        lines["batch"] = f"{facts['batch_tokens']:,} tokens, in {facts['batch_size']:,} samples"
    if metrics := describe_metrics(facts):
        lines["validation"] = f"{metrics} (at step {facts['val_step']:,})"
    if changes := [f"{describe_change(each['set'])} after step {each['step']:,}" for each in facts["changes"]]:
        lines["changes"] = "; ".join([f"{len(changes) - 5} earlier"] * (len(changes) > 5) + changes[-5:])
    if "error" in facts:
        lines["error"] = facts["error"]
    if facts["status"] in ("stopped", "lost"):
        lines["to go on"] = f"vbtrain resume {shlex.quote(str(run))}"
    print_lines(lines)


def set_(
    run: Run,
    changes: Annotated[list[str], typer.Argument(metavar="KEY=VALUE ...", show_default=False)],
    timeout: Timeout = 1800,
) -> None:
    """Change a live run's source of batches, stop, optimizer.lr, eval.every or checkpoint.every."""
    from vbtrain.config.live import make_request
    from vbtrain.trainer.control import Mailbox
    from vbtrain.trainer.status import is_live

    instead = f"To go on with the change: {shlex.join(['vbtrain', 'resume', str(run), *changes])}"
    folder, mailbox, deadline = _live_folder(run, instead), Mailbox(run), time.monotonic() + timeout
    _wait(lambda: folder.config.exists() or not is_live(folder), deadline)
    request = make_request(folder.config, changes)
    key, answer = mailbox.post(request), None

    def answered() -> bool:
        nonlocal key, answer
        live, answer = is_live(folder), mailbox.take_answer(key)
        if live and answer is None and not mailbox.holds(key):  # a launch that was just starting has cleared it
            key = mailbox.post(request)
        return answer is not None or not live

    try:
        in_time = _wait(answered, deadline)
    finally:
        withdrawn = mailbox.withdraw(key)
        mailbox.tidy_up()
    if answer is None and in_time:
        raise TrainingError(f"The run ended before it confirmed the change. {instead}")
    if answer is None:
        then = "so the change is withdrawn" if withdrawn else "but may still take the change; see `vbtrain status`"
        raise TrainingError(f"The run did not answer within {timeout:g} s, {then}.")
    if "refused" in answer:
        raise InputError(f"{answer['refused']} The run goes on as it was.")
    for warning in answer["warnings"]:
        say("warning", warning)
    out.print(f"The run took the change after step {answer['step']}.")


def stop(run: Run, timeout: Timeout = 1800) -> None:
    """Have a live run save and stop."""
    from vbtrain.trainer.control import Mailbox
    from vbtrain.trainer.folder import RunFolder
    from vbtrain.trainer.status import is_live, read_status

    folder = _live_folder(run, "There is nothing to stop.")
    folders, keys = [folder, *map(RunFolder, sorted(run.glob("peers/*/")))], dict[Path, str]()

    def over() -> bool:
        live = list(filter(is_live, folders))
        for each in live:
            if not Mailbox(each.path).holds(keys.get(each.path, "")):
                keys[each.path] = Mailbox(each.path).post({"stop": True})
        return not live

    try:
        in_time = _wait(over, time.monotonic() + timeout)
    finally:
        for path, key in keys.items():
            Mailbox(path).withdraw(key)
            Mailbox(path).tidy_up()
    if not in_time:
        raise TrainingError(f"The run has not stopped within {timeout:g} s. SIGTERM also saves, and drops a long step.")
    facts = read_status(folder)
    if facts["status"] not in ("stopped", "finished"):
        raise TrainingError(f"The run ended without saving: it is {facts['status']}. {facts.get('error', '')}".strip())
    out.print(f"The run has {facts['status']} after step {facts['step']}.")


def _live_folder(run: Path, advice: str) -> "RunFolder":
    from vbtrain.trainer.folder import RunFolder
    from vbtrain.trainer.status import read_status

    folder = RunFolder(run)
    if (now := read_status(folder)["status"]) != "running":
        raise InputError(f"The run in {run} is not running, but {now}. {advice}")
    return folder


def _wait(condition: Callable[[], Any], deadline: float) -> bool:
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
