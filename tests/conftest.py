import atexit
import os
import secrets
import shutil
import socket
import sys
import tempfile

# Before torch is loaded: threads that spin while they wait would starve the tests that run beside them.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
import yaml

from lab import network, stores, workload
from lab.processes import LANGUAGE_MODULES, PRELOADED, Command, context, processes_in, set_variables, wait_until
from vbtrain.buckets.url import Url

torch.set_num_threads(1)
# Each of a test's workers would take seconds to import these. One that is not installed is passed over.
context.set_forkserver_preload([*PRELOADED, *LANGUAGE_MODULES])

# Only the tests in tests/gpu see a GPU, in processes of their own. xdist's workers inherit what is noted here.
os.environ.setdefault("TESTS_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# In a cluster manager's job, the commands of a test would wait for the job's other nodes.
for variable in ("SLURM_JOB_ID", "SKYPILOT_NODE_IPS", "PET_NNODES", "PET_NPROC_PER_NODE"):
    os.environ.pop(variable, None)
# The record of what has been launched, and the secret of swarms on loopback, are the tests' own.
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="vbtrain-state-")
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# No test may reach a cloud, or ask a metadata address for credentials. This port is bound and refuses all connections.
_no_cloud = socket.socket()
_no_cloud.bind(("127.0.0.1", 0))
set_variables(stores.without_cloud(f"http://127.0.0.1:{_no_cloud.getsockname()[1]}"))


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's file puts its folder on `sys.path`, where a later test's `task` would be found instead."""
    monkeypatch.setattr(sys, "path", list(sys.path))


class Project:
    """A folder in which commands run."""

    def __init__(self, path):
        self.path, self.commands = path, []

    def __truediv__(self, name):
        return self.path / name

    def write(self, config, name="config.yaml"):
        (self.path / name).write_text(config if isinstance(config, str) else yaml.safe_dump(config))

    def start(self, *arguments, **how):
        self.commands.append(Command(*arguments, cwd=self.path, **how))
        return self.commands[-1]

    def vbtrain(self, *arguments, status=0, **how):
        command = self.start(*arguments, **how).wait(status)
        assert "Traceback" not in command.stderr
        return command

    def run(self, output, *overrides, **how):
        return self.vbtrain("run", "config.yaml", f"output={output}", *overrides, **how)


@pytest.fixture
def project(tmp_path):
    """Every test that starts a command also checks that no process outlives it."""
    made = Project(tmp_path)
    yield made
    for command in made.commands:
        command.kill()
    wait_until(lambda: not processes_in(tmp_path), "every process to end", 30)


@pytest.fixture
def hard(project):
    """A project whose config has everything that could make two runs differ."""
    project.write(workload.config(12))
    return project


@pytest.fixture
def namespaces():
    if not network.available():
        pytest.skip("network namespaces need root and iproute2")
    return network.Network


@pytest.fixture(scope="session")
def moto_variables():
    pytest.importorskip("moto")
    with stores.moto() as variables:
        yield variables


@pytest.fixture
def bucket(moto_variables, monkeypatch):
    """The URL of an empty folder on moto's S3 server. This process and the commands that it starts can reach it."""
    for name, value in moto_variables.items():
        monkeypatch.setenv(name, value)
    return Url("s3", stores.BUCKET, secrets.token_hex(4))
