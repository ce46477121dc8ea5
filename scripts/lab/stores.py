"""Object stores for tests and trials. Each has credentials of its own, so no client looks for a cloud's."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lab.processes import ROOT, wait_until
from vbtrain.processes import die_with_parent

BUCKET = "bucket"


def without_cloud(mock: str) -> dict[str, str]:
    """Return variables that hide the user's credentials, and send each request for a machine's own to `mock`."""
    host = mock.removeprefix("http://")
    return {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_ENDPOINT_URL": mock,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": mock,
        "AWS_METADATA_ENDPOINT": mock,
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "GOOGLE_BASE_URL": mock,
        "AZURE_MSI_ENDPOINT": mock,
        "AZURE_STORAGE_ENDPOINT": mock,
    }


def variables(endpoint: str, secret: str) -> dict[str, str]:
    """Return the variables of a client of the S3 server at `endpoint`."""
    credentials = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secret, "AWS_REGION": "us-east-1"}
    return without_cloud(endpoint) | credentials


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _answers(request: str | urllib.request.Request) -> bool:
    with suppress(OSError), urllib.request.urlopen(request, timeout=10):
        return True
    return False


@contextmanager
def _running(command: list[str], env: dict[str, str]) -> Iterator[None]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=env, cwd="/", preexec_fn=die_with_parent, **quiet) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def moto() -> Iterator[dict[str, str]]:
    """Run moto's S3 server on loopback with one bucket, and yield its clients' variables."""
    port = free_port()
    endpoint = f"http://127.0.0.1:{port}"
    env = variables(endpoint, secrets.token_hex(8))
    with _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], os.environ | env):
        create = urllib.request.Request(f"{endpoint}/{BUCKET}", method="PUT")
        wait_until(lambda: _answers(create), "moto to start", pause=0.1)
        yield env


def minio_program() -> str | None:
    """Return the path of MinIO's server, which .ci/run installs in .minio/."""
    return shutil.which("minio") or shutil.which("minio", path=ROOT / ".minio/bin")


@contextmanager
def minio() -> Iterator[dict[str, str]]:
    """Run a MinIO server on loopback with one bucket, and yield its clients' variables."""
    address = f"127.0.0.1:{free_port()}"
    env = variables(f"http://{address}", secrets.token_hex(8))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "data", BUCKET).mkdir(parents=True)
        settings = {"HOME": folder, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
        settings |= {"MINIO_ROOT_USER": env["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": env["AWS_SECRET_ACCESS_KEY"]}
        with _running([str(minio_program()), "server", "--address", address, f"{folder}/data"], settings):
            wait_until(lambda: _answers(f"http://{address}/minio/health/cluster"), "MinIO to start", pause=0.1)
            yield env
