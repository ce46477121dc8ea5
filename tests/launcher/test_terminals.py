"""Pipes that close or fill, terminals that go away, and jobs that are suspended."""

import os
import pty
import signal
import sys
import time

import pytest

from lab.processes import context, last_step, rows, summary, wait_until
from tests.support import faulty

ENDLESS = ["stop=100000", "checkpoint.every=1 hour", "eval.every=1 hour"]


def run_with_output(folder, arguments, fault, kind):
    """As `vbtrain ... 2>&1 | reader`. Here this process is the reader as well, which closes its end or never reads."""
    from vbtrain.cli.app import main

    os.setsid()
    os.chdir(folder)
    os.environ["FAULT"], sys.argv = fault, ["vbtrain", "run", "config.yaml", "output=run", *arguments]
    reader, writer = pty.openpty() if kind == "terminal" else os.pipe()
    for descriptor in (1, 2):
        os.dup2(os.open("/dev/full", os.O_WRONLY) if kind == "full disk" else writer, descriptor)
    if kind != "unread pipe":
        os.close(reader)
    main()


@pytest.mark.parametrize(
    ("kind", "number"),
    [("closed pipe", signal.SIGINT), ("terminal", signal.SIGHUP), ("unread pipe", signal.SIGTERM), ("full disk", 15)],
)
def test_output_that_fails_stops_neither_training_nor_the_save(project, kind, number):
    project.write(faulty.CONFIG)
    process = context.Process(target=run_with_output, args=(project.path, ENDLESS, "talk:0:0", kind))
    process.start()
    try:
        wait_until(lambda: last_step(project / "run") > 8, "more output than a pipe holds")
        os.killpg(process.pid, number)
        process.join(60)
    finally:
        process.kill()
    assert process.exitcode == 128 + number and summary(project / "run")["status"] == "stopped"
    assert (project / f"run/checkpoints/step-{last_step(project / 'run'):08d}").is_dir()


def test_suspending_the_whole_job_for_longer_than_the_timeout_is_no_hang(project):
    project.write(faulty.CONFIG)
    command = project.start(
        "run",
        "config.yaml",
        "output=run",
        *ENDLESS,
        "sync={backend: gossip, timeout: 2}",
        "restarts=0",
        env={"FAULT": "slow:0:0"},
    )
    wait_until(lambda: last_step(project / "run") > 2, "training")
    command.signal_all(signal.SIGSTOP)
    time.sleep(5)
    before = last_step(project / "run")
    command.signal_all(signal.SIGCONT)
    wait_until(lambda: last_step(project / "run") > before + 3 or command.status is not None, "more steps")
    command.signal_all(signal.SIGTERM)
    assert "warning" not in command.wait(143).stderr and not rows(project / "run", "restart", "events.jsonl")
