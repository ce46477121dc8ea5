"""Run the GPU tests and short benchmarks, and write a report to paste into an issue.

The exit status is 0 if all went well, 1 if something failed or did not fit in the time, and 2 without a GPU.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lab.gpu_check import parts
from lab.gpu_check.report import Outcome, lines_on_tests, machine_lines, speed_lines
from lab.processes import ROOT

BUDGET_SECONDS = 570
MACHINE_SECONDS = 60
# For each workload: its share of the budget, its warm-up and as many timed steps, and its trainers. Compiling is left
# out, as it takes minutes. The tests come last, and get all the time that is left.
BENCHMARKS = {
    "cnn": (0.07, 200, ["plain", "vbtrain", "vbtrain graphs", "vbtrain exact"]),
    "resnet18": (0.11, 60, ["plain", "vbtrain", "vbtrain graphs", "vbtrain graphs, exact, triton"]),
    "resnet50": (0.13, 15, ["plain", "vbtrain"]),
    "gpt2": (0.14, 6, ["plain", "vbtrain", "vbtrain exact"]),
}


def run_part(arguments: list[str], seconds: float, log: Path) -> Outcome:
    """Run Python with these arguments, and end it with all that it has started when its time is up."""
    if seconds <= 0:
        return Outcome([], None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, log.open("a+", errors="replace") as output:
        results = Path(folder, "results.jsonl")
        results.touch()
        start = output.tell()
        search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "scripts")]))
        env = os.environ | {parts.RESULTS: str(results), "PYTHONPATH": search_path, "TMPDIR": folder}
        env.pop("PYTEST_XDIST_WORKER", None)
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(seconds)
        finally:
            _end_all(process)
        output.seek(start)
        whole_lines = results.read_text().split("\n")[:-1]
        return Outcome(list(map(json.loads, whole_lines)), status, parts.cause(output.read()))


def _end_all(process: subprocess.Popen) -> None:
    """Kill a part's process group, and its descendants that have made groups of their own."""
    family = []
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGSTOP)  # so that it starts no more
        family = psutil.Process(process.pid).children(recursive=True)
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    psutil.wait_procs(family, 2)  # until then they hold the GPU's memory
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def _first_line(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True
        ).stdout.splitlines()[0]
    return "unknown"


def _parse_arguments() -> argparse.Namespace:
    known = [*BENCHMARKS, "tests"]
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(known)}; default: all")
    parser.add_argument(
        "--seconds", type=int, default=BUDGET_SECONDS, help="the time for all parts; default: %(default)s"
    )
    parser.add_argument("--steps", type=int, help="each benchmark's timed steps, after as many to warm up")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"), help="the report; default: %(default)s")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"unknown part {min(unknown)}; choose from {', '.join(known)}")
    if options.seconds < 1 or (options.steps is not None and options.steps < 1):
        parser.error("--seconds and --steps must be at least 1")
    if options.output.suffix != ".md" or not os.access(options.output.parent, os.W_OK):
        parser.error("--output must name a .md file in a folder that you can write to")
    options.parts = options.parts or known
    return options


def main() -> int:
    options = _parse_arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part is ended too
    deadline = time.monotonic() + options.seconds
    log = options.output.with_suffix(".log").resolve()
    log.write_text("")

    def run(name: str, arguments: list[str], limit: float) -> Outcome:
        seconds = max(0, min(limit, deadline - time.monotonic()))
        print(f"{name}: up to {seconds:.0f} s", file=sys.stderr)
        return run_part(arguments, seconds, log)

    probe = run("machine", ["-m", parts.__name__, "machine"], MACHINE_SECONDS)
    machine = probe.results[0] if probe.results else {"problem": f"The search for one {probe.why_missing()}."}
    if "problem" in machine:
        print(f"There is no GPU that torch can use, so nothing was checked. {machine['problem']}", file=sys.stderr)
        log.unlink()
        return 2
    commit = _first_line("git", "describe", "--always", "--dirty", "--exclude=*")
    driver = _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    sections = [machine_lines(machine, commit, driver)]

    chosen = {name: each for name, each in BENCHMARKS.items() if name in options.parts}
    all_shares = 1 if "tests" in options.parts else sum(share for share, _, _ in chosen.values())
    outcomes = {}
    for name, (share, steps, trainers) in chosen.items():
        arguments = ["-m", parts.__name__, name, str(options.steps or steps), *trainers]
        outcomes[name] = run(name, arguments, share / all_shares * options.seconds)
    if outcomes:
        sections.append(speed_lines(outcomes, {name: trainers for name, (_, _, trainers) in chosen.items()}))
    if "tests" in options.parts:
        at_once = min(6, max(1, len(os.sched_getaffinity(0)) // 2))
        arguments = ["-m", "pytest", "-p", parts.__name__, "-m", "gpu", f"--numprocesses={at_once}", "--dist=worksteal"]
        outcomes["tests"] = run("tests", [*arguments, "--tb=short", "tests/gpu"], options.seconds)
        sections.append(lines_on_tests(outcomes["tests"]))

    report = "\n\n".join("\n".join(lines).strip() for lines in sections) + "\n"
    options.output.write_text(report, encoding="utf-8")
    print(f"\n{report}")
    print(
        f"Paste {options.output} into an issue. {log.name} has the details, with this machine's paths.", file=sys.stderr
    )
    has_errors = any(result.get("error") for outcome in outcomes.values() for result in outcome.results)
    return int(has_errors or any(outcome.status != 0 for outcome in outcomes.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
