"""Everything that a release wrote must be written again, with the same values. New fields may stand beside it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lab.processes import ROOT, rows, summary
from lab.release.cases import CASES, LIBRARY_PROGRAM, STOP_AFTER, WORKLOAD

_MEASURED = {"seconds", "total_seconds", "samples_per_second", "bytes_sent", "messages_sent"}
_MEASURED |= {"tokens_per_second", "peak_memory_bytes", "lost_seconds", "goodput", "mfu"}


class Version:
    """The vbtrain package in `tree`."""

    def __init__(self, tree: Path, folder: Path) -> None:
        self._folder = folder
        env = os.environ | {"PYTHONPATH": str(tree), "CUDA_VISIBLE_DEVICES": ""}
        program = [sys.executable, "-P", Path(__file__).with_name("server.py")]
        self._server = subprocess.Popen(program, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def run(self, *arguments: object) -> tuple[str, str]:
        """Returns the standard output and error."""
        log = self._folder / "log"
        print(json.dumps([str(self._folder), str(log), list(map(str, arguments))]), file=self._server.stdin, flush=True)
        status = int(self._server.stdout.readline())
        out, err = (log.with_suffix(suffix).read_text() for suffix in (".out", ".err"))
        if status:
            raise AssertionError(f"{arguments} ended with status {status}:\n{err}")
        return out, err

    def __enter__(self) -> "Version":
        return self

    def __exit__(self, *_: object) -> None:
        self._server.communicate(timeout=60)


def has_commit(commit: str) -> bool:
    return subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode == 0


def unpack(commit: str, tree: Path) -> Path:
    """Put a commit's package into a new folder, and return that."""
    tree.mkdir()
    archive = subprocess.run(["git", "archive", commit, "vbtrain"], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    return tree


def compare(commit: str, cases: list[str], folder: Path) -> Iterator[tuple[str, str, list[str]]]:
    """Yields each case with the release's hash and the differences."""
    tree = unpack(commit, folder / "release")
    (folder / "workload.yaml").write_text(yaml.safe_dump(WORKLOAD))
    with Version(tree, folder) as released, Version(ROOT, folder) as working:
        for case in cases:
            if (arguments := CASES[case]) is None:
                old, new = (json.loads(version.run(LIBRARY_PROGRAM)[0]) for version in (released, working))
                yield case, old["weights_sha256"], list(_differences(old, new, "output"))[:3]
                continue
            released.run("vbtrain", "run", *arguments, f"output={case}/released")
            working.run("vbtrain", "run", *arguments, f"output={case}/working")
            released.run("vbtrain", "run", *arguments, f"output={case}/resumed", "--stop-after", STOP_AFTER)
            _, said = working.run("vbtrain", "resume", f"{case}/resumed", "--trust-code")
            problems = [line for line in said.splitlines() if "differ" in line]
            old = _results(folder / case / "released")
            for name in ("working", "resumed"):
                problems += _differences(old, _results(folder / case / name), name)
            yield case, old["summary"]["weights_sha256"], problems[:3]


def _results(run: Path) -> dict[str, Any]:
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["checkpoint"]["every"]  # its default is new, and does not reach the result
    return {
        "summary": summary(run),
        "train": rows(run),
        "eval": rows(run, "eval"),
        "trace": (run / "trace.csv").read_text(),
        "config": config,
        "files": {path.name: True for path in run.iterdir()},
    }


def _differences(old: Any, new: Any, place: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key not in new:
                yield f"{place}.{key} is gone"
            elif key not in _MEASURED:
                yield from _differences(value, new[key], f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, f"{place}[{index}]")
    elif json.dumps(old) != json.dumps(new):  # as text, so that NaN equals NaN
        yield f"{place} was {str(old)[:70]} and is {str(new)[:70]}"
