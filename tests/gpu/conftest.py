"""These tests run in processes of their own, which see the GPUs that tests/conftest.py hides from the rest.

With STAND_IN_GPUS=1 they run on the stand-in for a GPU instead.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lab.processes import ROOT

_TWO_NCCL_RANKS = 'NCCL_HOSTID=host$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$0" "$@"'


@pytest.fixture(scope="session")
def gpu_environment():
    """One GPU, so that the tests mean the same on a machine with several."""
    first = os.environ["TESTS_CUDA_VISIBLE_DEVICES"].replace("all", "0").split(",")[0]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": first, "PYTHONPATH": f"{ROOT}:{ROOT / 'scripts'}"}
    if "STAND_IN_GPUS" in environment:
        return environment | {"PYTHONPATH": f"{Path(__file__).with_name('stand_in')}:{environment['PYTHONPATH']}"}
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda')"]
    if not os.path.exists("/dev/nvidiactl") or subprocess.run(probe, env=environment, capture_output=True).returncode:
        pytest.skip("needs a CUDA GPU")
    return environment


@pytest.fixture
def real_gpu(gpu_environment):
    if "STAND_IN_GPUS" in gpu_environment:
        pytest.skip("needs a real GPU")


@pytest.fixture
def python(project, gpu_environment):
    def run(*arguments, nccl=False, status=0, env=None):
        """With `nccl`, as two ranks. To NCCL, a host id of its own gives each a GPU of its own."""
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launch += ["--nproc-per-node=2", "--no-python", "sh", "-c", _TWO_NCCL_RANKS]
        command = [*(launch if nccl else []), sys.executable, *map(str, arguments)]
        options = {"cwd": project.path, "env": gpu_environment | (env or {}), "timeout": 280}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def train(python):
    def run(output, *overrides, config="config.yaml", **how):
        return python("-m", "vbtrain", "run", config, f"output={output}", *overrides, **how)

    return run
