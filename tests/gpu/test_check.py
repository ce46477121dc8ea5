"""scripts/gpu-check: its time limits, and what its report says and leaves out."""

import getpass
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lab.bench import gpu
from lab.gpu_check.__main__ import BENCHMARKS, run_part
from lab.gpu_check.report import Outcome, lines_on_tests, quoted, speed_lines
from lab.processes import ROOT, wait_until

STUCK = """
import subprocess, time
from lab.gpu_check.parts import record
record(trainer="plain", speed=10, child=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""


def test_a_part_ends_with_all_its_processes_when_its_time_is_up(tmp_path):
    outcome = wait_until(lambda: (ran := run_part(["-c", STUCK], 1, tmp_path / "log")).results and ran, "a result")
    child = outcome.results[0]["child"]
    wait_until(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie", "the child's end")
    assert speed_lines({"cnn": outcome}, {"cnn": ["plain", "vbtrain"]})[-2:] == [
        "| cnn | plain | 10 | 1.00 |",
        "| cnn | vbtrain | did not fit in the time |  |",
    ]


@pytest.mark.slow
def test_each_tests_outcome_is_reported(tmp_path):
    tests = (
        "def test_good(): pass\ndef test_bad(): open('/no/such/file')\ndef test_other(): __import__('pytest').skip()"
    )
    (tmp_path / "test_some.py").write_text(tests)
    arguments = ["-m", "pytest", "-p", "lab.gpu_check.parts", "-n1", "-p", "no:cacheprovider", str(tmp_path)]
    outcome = run_part(arguments, 200, tmp_path / "log")
    assert lines_on_tests(outcome)[2:] == [
        "1 passed, 1 failed, 1 skipped.",
        "",
        "- Failed: `test_bad`: `FileNotFoundError: [Errno 2] No such file or directory: '…/file'`",
    ]
    assert "and 2 did not fit in the time" in lines_on_tests(Outcome(outcome.results[:2], None))[2]


def test_the_report_names_no_user_host_or_folder():
    error = f"{getpass.getuser()}@{socket.gethostname()} (10.1.2.3) | cannot open '{Path.home()}/my project/a.py'"
    assert quoted(error) == "`USER@HOST (ADDRESS) ' cannot open '…/a.py'`"


@pytest.mark.slow
def test_without_a_gpu_it_says_so(tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT / "scripts")}
    done = subprocess.run(
        [sys.executable, "-m", "lab.gpu_check"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 2 and "There is no GPU" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_report_has_the_machine_and_the_ratios(project, python, gpu_environment):
    if "STAND_IN_GPUS" not in gpu_environment:
        pytest.skip("on a real GPU, this test would run within the check")
    python("-m", "lab.gpu_check", "cnn", "--steps", 2)
    report = (project / "gpu-check.md").read_text()
    assert "Stand-in for an H100" in report and report.count("| cnn |") == 4 and "failed" not in report


def test_its_trainers_are_the_benchmarks():
    for name, (_, _, labels) in BENCHMARKS.items():
        assert set(labels) <= set(gpu.trainers(name))
