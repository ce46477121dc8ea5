"""What must hold after any faults."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any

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


def leaves_nothing(trial: Callable) -> Callable:
    """Make a trial, whose first argument is its folder, fail if it leaves a process, shared memory or a socket file."""

    @wraps(trial)
    def checked(folder: Path, *arguments: Any, **options: Any) -> Any:
        with _watching_shared_memory(folder) as mapped:
            result = trial(folder, *arguments, **options)
        wait_until(lambda: not processes_in(folder), "every process to end", 30)
        wait_until(lambda: not any(map(os.path.exists, mapped)), f"{sorted(mapped)} to be freed", 30)
        check(not (left := list((folder / "tmp").glob("vbtrain*"))), f"socket files are left: {left}")
        return result

    return checked


@contextmanager
def _watching_shared_memory(folder: Path) -> Iterator[set[str]]:
    """Collect the files in /dev/shm that this folder's processes map. Other programs' files there do not count."""
    mapped: set[str] = set()
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            paths = {str(entry.inode()): entry.path for entry in os.scandir("/dev/shm")}
            for process in processes_in(folder) if paths else ():
                with suppress(OSError):
                    lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
                    inodes = {line.split()[4] for line in lines if " /dev/shm/" in line}
                    mapped.update(paths[inode] for inode in inodes & paths.keys())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield mapped
    finally:
        done.set()
        watcher.join()
