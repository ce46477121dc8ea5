"""What the check runs in processes of their own. Each result is a line of JSON at once, so that a kill loses none.

Usage: python -m lab.gpu_check.parts machine | WORKLOAD STEPS TRAINER ...    It is also a plugin for pytest.
"""

import json
import os
import platform
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

RESULTS = "GPU_CHECK_RESULTS"  # the variable that names the file for the results


def record(**result: Any) -> None:
    with open(os.environ[RESULTS], "a") as file:
        print(json.dumps(result), file=file)


def cause(text: str) -> str:
    """Return the line of a failure's text that most likely says why. torchrun's own error only follows from it."""
    lines = [line.removeprefix("E ").strip() for line in text.splitlines() if line.strip()]
    errors = [line for line in lines if re.search(r"(Error|Exception|Lost|Expired)\b: \S", line)]
    errors = [line for line in errors if "ChildFailedError" not in line]
    return (errors or lines or ["no message"])[-1]


def describe_machine() -> None:
    import torch

    try:
        torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:
        record(problem=str(error).splitlines()[0])
        return
    gigabytes = torch.cuda.mem_get_info()[1] / 2**30
    versions = {"Python": platform.python_version(), "torch": torch.__version__, "CUDA": torch.version.cuda}
    versions |= {"cuDNN": torch.backends.cudnn.version(), "NCCL": torch.cuda.nccl.version()}
    versions |= {
        name: metadata.version(name) for name in ("triton", "transformers") if any(metadata.distributions(name=name))
    }
    record(
        gpu=f"{torch.cuda.get_device_name()}, {gigabytes:.0f} GiB; the first of {torch.cuda.device_count()}",
        host=f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        versions={
            name: ".".join(map(str, each)) if isinstance(each, tuple) else each for name, each in versions.items()
        },
    )


def measure(workload: str, steps: int, labels: list[str]) -> None:
    from lab.bench import gpu

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        gpu.write_workload(workload, folder)
        for label in labels:
            try:
                record(trainer=label, speed=gpu.trainers(workload)[label](folder, steps))
            except Exception as error:
                print(error, flush=True)
                record(trainer=label, error=cause(str(error)))


def pytest_xdist_node_collection_finished(ids: list[str]) -> None:
    record(collected=list(ids))


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        record(test=report.nodeid, outcome=report.outcome, error=cause(report.longreprtext) if report.failed else None)


def pytest_collectreport(report: Any) -> None:
    if report.failed:
        record(test=report.nodeid, outcome="failed", error=cause(report.longreprtext))


if __name__ == "__main__":
    if sys.argv[1] == "machine":
        describe_machine()
    else:
        measure(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
