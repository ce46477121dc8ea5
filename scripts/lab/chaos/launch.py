"""Faults of one launcher with its workers, and of its run folder."""

import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from lab.chaos.checks import check, leaves_nothing, unbroken_hash
from lab.processes import Command, last_step, processes_in, rows, summary, wait_until

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
_KINDS = {
    "killed launcher": 5,
    "killed worker": 5,
    "killed loader": 1,
    "signal": 4,
    "moved folder": 1,
    "suspension": 0.3,
}


@leaves_nothing
def strike_launch(folder: Path, faults: int, seed: int) -> Counter:
    """A run that finishes before the faults are used up is checked, and another begins."""
    chance, steps, done = random.Random(seed), 20 + 2 * faults, Counter()
    expected, number = unbroken_hash(folder, steps), 0
    while done.total() < faults:
        number += 1
        runs, logs_whole = [folder / f"run-{number}"], True
        while not _finished(runs[-1]):
            settings = [f"workers={chance.randint(1, 4)}", f"data.loaders={chance.choice([0, 0, 1])}", "restarts=1000"]
            output = chance.choice(["file"] * 6 + ["closed pipe"])
            done.update([output] if output != "file" and done.total() < faults else [])
            settings += [f"output={runs[-1]}", "sync.timeout=3"]
            command = Command("run", "config.yaml", "--resume", *settings, cwd=folder, closed_pipe=output != "file")
            try:
                while command.status is None and done.total() < faults:
                    done.update(_strike(command, runs, chance))
                ends = (0, -signal.SIGKILL, *(end for each in _SIGNALS for end in (-each, 128 + each)))
                check(command.wait(None, 600).status in ends, f"the run failed:\n{command.stderr}")
            finally:
                command.kill()
            wait_until(lambda: not processes_in(folder), "the workers to die with their launcher", 30)
            if done.total() < faults and not _finished(runs[-1]) and chance.random() < 0.25:
                damaged = _damage(runs[-1], chance)
                done.update("damaged file" for _ in damaged)
                logs_whole &= "metrics.jsonl" not in damaged
        run = runs[-1]
        check(summary(run)["weights_sha256"] == expected, f"{run} has another hash")
        check(
            (run / "trace.csv").read_text() == (folder / "unbroken/trace.csv").read_text(), f"{run} has a false trace"
        )
        logged = [row["step"] for row in rows(run)]
        check(logged == (list(range(1, steps + 1)) if logs_whole else sorted({*logged})), f"{run} has a false log")
        check(not any(path.exists() for path in runs[:-1]), "a run has written where its folder once was")
    return done


def _finished(run: Path) -> bool:
    with suppress(OSError, ValueError):
        return summary(run)["status"] == "finished"
    return False


def _strike(command: Command, runs: list[Path], chance: random.Random) -> list[str]:
    run, (kind,) = runs[-1], chance.choices(list(_KINDS), list(_KINDS.values()))
    moment = (
        "in a step"
        if kind in ("moved folder", "killed loader")
        else chance.choice(["at any time", "in a step", "in a save"])
    )
    delay, pick, target = chance.random(), chance.random(), last_step(run) + chance.randint(1, 4)
    if moment == "in a step":
        wait_until(lambda: last_step(run) >= target or command.status is not None, "a step", pause=0.002)
    elif moment == "in a save":
        wait_until(lambda: any(run.glob("checkpoints/.*.tmp-*")) or command.status is not None, "a save", pause=0.0005)
    time.sleep(delay * {"at any time": 0.5, "in a step": 0.02, "in a save": 0.002}[moment])
    workers = command.workers()
    if command.status is not None or (kind != "killed launcher" and not workers):
        return []
    with suppress(psutil.NoSuchProcess):
        if kind == "killed launcher":
            command.kill()
        elif kind == "signal":
            command.signal_all(chance.choice(_SIGNALS))
            command.wait(None)
        elif kind == "suspension":
            command.signal_all(signal.SIGSTOP)
            time.sleep(6)
            command.signal_all(signal.SIGCONT)
        elif kind == "moved folder":
            if not (run / "control/launcher").exists():
                return []
            runs.append(run.rename(run.with_name(f"{runs[0].name}-moved-{len(runs)}")))
        else:
            victims = workers if kind == "killed worker" else [each for worker in workers for each in worker.children()]
            if not victims:
                return []
            victims[int(pick * len(victims))].kill()
            wait_until(lambda: not set(workers) & set(command.workers()), "the workers to be replaced")
        return [kind]
    return []


def _damage(run: Path, chance: random.Random) -> list[str]:
    """Cut short or delete any one file, but leave a whole checkpoint."""
    checkpoints = sorted(run.glob("checkpoints/step-*"))
    files = (
        sorted(path for path in [*run.glob("*"), *checkpoints[-1].iterdir()] if path.is_file())
        if checkpoints[1:]
        else []
    )
    if not files or (run.parent / f"{checkpoints[0].name}.hit").exists():
        return []
    victim = chance.choice(files)
    if victim.parent != run:
        (run.parent / f"{victim.parent.name}.hit").touch()
    if chance.random() < 0.5:
        victim.unlink()
    else:
        victim.write_bytes(victim.read_bytes()[: int(victim.stat().st_size * chance.random())])
    return [victim.name]
