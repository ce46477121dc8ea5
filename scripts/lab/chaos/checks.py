"""What must hold after any faults."""

import os
from pathlib import Path

import yaml

from lab import workload
from lab.processes import Command, processes_in, summary, wait_until


def unbroken_hash(folder: Path, steps: int) -> str:
    (folder / "config.yaml").write_text(yaml.safe_dump(workload.config(steps)))
    Command("run", "config.yaml", "output=unbroken", "checkpoint.every=1000", cwd=folder).wait(timeout=600)
    return summary(folder / "unbroken")["weights_sha256"]


def check(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)


def require_nothing_left(folder: Path, shared_memory_before: set[str]) -> None:
    wait_until(lambda: not processes_in(folder), "every process to end", 30)
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_memory_before, "shared memory to be freed", 30)
    check(not (left := list((folder / "tmp").glob("vbtrain*"))), f"socket files are left: {left}")
