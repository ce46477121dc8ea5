"""Start vbtrain commands and groups of ranks as real processes.

They are forked from a server that has imported torch once, which saves each of them several seconds.
"""

import ctypes
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[2]
_CLONE_NEWNET = 0x40000000
_SEARCH_PATH = list(sys.path)  # before a test loads a user's file, which adds that file's folder
CLOUD_PREFIXES = ("AWS_", "GOOGLE_", "GCE_", "AZURE_", "STORAGE_EMULATOR", "IDENTITY_")

PRELOADED = ["vbtrain.launcher.groups", "vbtrain.launcher.nodes", "vbtrain.membership.swarm.node"]
LANGUAGE_MODULES = ["transformers.models.llama.modeling_llama", "peft"]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)

# Under nohup, commands would ignore the hang-ups that tests send them. Unlike that setting, a handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def cloud_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(CLOUD_PREFIXES)}


def set_variables(env: dict[str, str]) -> None:
    """Set variables, and drop all earlier ones that name a cloud's credentials or endpoints."""
    for name in cloud_variables():
        del os.environ[name]
    os.environ.update(env)


def enter_namespace(name: str | None) -> None:
    if name:
        with open(f"/run/netns/{name}") as handle:
            if ctypes.CDLL(None).setns(handle.fileno(), _CLONE_NEWNET):
                raise OSError(f"cannot enter the namespace {name}")


def _command_main(
    arguments: list[str],
    cwd: Path,
    env: dict[str, str],
    namespace: str | None,
    logs: list[str],
    closed_pipe: bool,
    search_path: list[str],
) -> None:
    from vbtrain.cli.app import main

    multiprocessing.set_start_method(None, force=True)  # as in a real command, and not this server's
    os.setsid()
    os.chdir(cwd)
    sys.path[:] = search_path
    set_variables(env)
    tempfile.tempdir = None
    enter_namespace(namespace)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
        if closed_pipe:  # as under `| head -0`
            reader, writer = os.pipe()
            os.close(reader)
            os.dup2(writer, descriptor)
    sys.argv = ["vbtrain", *arguments]
    main()


class Command:
    """A running `vbtrain ...`."""

    def __init__(
        self,
        *arguments: object,
        cwd: Path,
        env: dict[str, str] | None = None,
        namespace: str | None = None,
        closed_pipe: bool = False,
    ):
        self._logs = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        env = cloud_variables() | (env or {})
        settings = (list(map(str, arguments)), cwd, env, namespace, [log.name for log in self._logs], closed_pipe)
        self._process = context.Process(target=_command_main, args=(*settings, _SEARCH_PATH))
        self._process.start()
        self.pid = self._process.pid

    @property
    def stdout(self) -> str:
        return Path(self._logs[0].name).read_text()

    @property
    def stderr(self) -> str:
        return Path(self._logs[1].name).read_text()

    @property
    def status(self) -> int | None:
        return self._process.exitcode

    def wait(self, expect: int | None = 0, timeout: float = 200) -> "Command":
        self._process.join(timeout)
        if self.status is None:
            self.kill()
            raise TimeoutError(f"still running after {timeout} s:\n{self.stderr}")
        if expect is not None and self.status != expect:
            raise AssertionError(f"exit status {self.status}, not {expect}:\n{self.stdout}{self.stderr}")
        return self

    def workers(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            children = psutil.Process(self.pid).children()
            return sorted((child for child in children if child.status() != psutil.STATUS_ZOMBIE), key=lambda c: c.pid)
        return []

    def signal_all(self, number: int) -> None:
        """As a terminal or a scheduler does: to the launcher's whole process group."""
        if self.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._process.join(30)


def _rank_main(
    function: Callable, arguments: tuple, rank: int, places: list[tuple], store: str, pipe: Any, env: dict
) -> None:
    import torch
    import torch.distributed as dist

    from vbtrain.comm.group import WorkerGroup
    from vbtrain.processes import die_with_parent

    class ReusableGroup(WorkerGroup):
        siblings = 0

        def sibling(self) -> WorkerGroup:
            """The same workers on new connections, since an engine closes those that it is given."""
            self.siblings += 1
            return WorkerGroup(
                dist.PrefixStore(str(self.siblings), self.store), rank, self.size, str(host), address, self.timeout
            )

    die_with_parent()
    set_variables(env)
    torch.set_num_threads(1)
    try:
        host, namespace, address = places[rank]
        enter_namespace(namespace)
        group = ReusableGroup(dist.FileStore(store, -1), rank, len(places), str(host), address, timeout=120)
        pipe.send_bytes(pickle.dumps((True, function(group, *arguments))))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))
    pipe.poll(300)  # a rank that has finished must not look dead to one that has not


def on_ranks(
    function: Callable, hosts: int | Sequence[int], *arguments: Any, network: Any = None, timeout: float = 280
):
    """Call `function(group, *arguments)` on each rank and return the results. `hosts` has each host's size."""
    sizes = [hosts] if isinstance(hosts, int) else hosts
    places = [
        (host, network.names[host], network.address(host)) if network else (host, None, "127.0.0.1")
        for host, size in enumerate(sizes)
        for _ in range(size)
    ]
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe() for _ in places]
        processes = [
            context.Process(
                target=_rank_main,
                args=(function, arguments, rank, places, f"{folder}/store", theirs, cloud_variables()),
            )
            for rank, (_, theirs) in enumerate(pipes)
        ]
        results, waiting = {}, {ours: rank for rank, (ours, _) in enumerate(pipes)}
        try:
            for process, (_, theirs) in zip(processes, pipes, strict=True):
                process.start()
                theirs.close()
            while waiting:
                ready = wait(list(waiting), timeout)
                if not ready:
                    raise TimeoutError(f"ranks {sorted(waiting.values())} did not finish")
                rank = waiting.pop(ready[0])
                succeeded, results[rank] = pickle.loads(ready[0].recv_bytes())
                if not succeeded:
                    raise AssertionError(f"rank {rank} failed:\n{results[rank]}")
        finally:
            for process in processes:
                if process.pid:
                    process.kill()
                    process.join(30)
    return [results[rank] for rank in range(len(places))]


def wait_until(condition: Callable[[], Any], what: str, timeout: float = 120, pause: float = 0.02) -> Any:
    deadline = time.monotonic() + timeout
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
    return found


def processes_in(folder: Path) -> list[psutil.Process]:
    """Everything that a command starts inherits its working folder."""
    found = psutil.process_iter(["cwd", "status"])
    return [each for each in found if each.info["cwd"] == str(folder) and each.info["status"] != psutil.STATUS_ZOMBIE]


def rows(run: Path, kind: str | tuple[str, ...] = "train", file: str = "metrics.jsonl") -> list[dict]:
    kinds = (kind,) if isinstance(kind, str) else kind
    text = (run / file).read_text() if (run / file).exists() else ""
    return [row for row in map(json.loads, text.split("\n")[:-1]) if row["kind"] in kinds]


def last_step(run: Path) -> int:
    with suppress(OSError, IndexError, ValueError):
        return int((run / "trace.csv").read_bytes().split(b"\n")[-2].split(b",")[0])
    return 0


def summary(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())
