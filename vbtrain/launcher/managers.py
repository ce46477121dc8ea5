"""Read the nodes of a run from the variables of the cluster manager that started this command."""

import logging
import os
import re
import socket
import zlib

import psutil

from vbtrain.errors import InputError
from vbtrain.launcher.start import RendezvousOptions
from vbtrain.processes import under_torchrun, wait_until

log = logging.getLogger(__name__)

_PORTS = range(20_000, 30_000)  # below those that Linux gives to outgoing connections, and Kubernetes to services
_DNS_SECONDS = 600.0
_ALONE = "To train on each node by itself, add --nodes 1."


def choose_nodes(nodes: str | None, rendezvous: str | None, swarm: bool) -> RendezvousOptions | None:
    """Return the nodes that --nodes and --rendezvous name, else those of the cluster manager, else None.

    `swarm` says that the run finds its peers by itself.
    """
    if nodes == "1" and rendezvous is None:
        return None
    if nodes is not None or rendezvous is not None:
        return RendezvousOptions.parse(nodes, rendezvous)
    if swarm or under_torchrun():
        return None
    if "SKYPILOT_NODE_IPS" in os.environ:  # this comes first, as SkyPilot may itself run on Slurm
        return _skypilot()
    if "PET_NNODES" in os.environ and "PET_MASTER_ADDR" in os.environ:
        return _kubeflow()
    if "SLURM_JOB_ID" in os.environ:
        return _slurm()
    return None


def _skypilot() -> RendezvousOptions | None:
    addresses = os.environ["SKYPILOT_NODE_IPS"].split()
    if len(addresses) < 2:
        return None
    return _meet_at("SkyPilot", len(addresses), addresses[0], _port_for(os.environ.get("SKYPILOT_TASK_ID", "")))


def _kubeflow() -> RendezvousOptions | None:
    count = _number("PET_NNODES")
    if count == 1:
        return None
    host = os.environ["PET_MASTER_ADDR"]
    options = _meet_at("Kubernetes", count, host, _number("PET_MASTER_PORT", 29500))
    # The first pod's name enters the cluster's DNS only once that pod runs.
    if not wait_until(lambda: _resolves(host), _DNS_SECONDS, 1):
        raise InputError(f"PET_MASTER_ADDR: the name '{host}' is still unknown. Check that the first pod has started.")
    return options


def _slurm() -> RendezvousOptions | None:
    """Return the nodes of this `srun` step. The job's own variables also reach commands that run only once."""
    # `srun --pty` gives a terminal to only one of its tasks. A further `srun` in it inherits just the variable.
    typed_by_hand = "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal()
    if typed_by_hand or "SLURM_STEP_NODELIST" not in os.environ:
        allocated = _number("SLURM_JOB_NUM_NODES")
        if allocated > 1:
            log.warning(f"This trains on one of the job's {allocated} nodes. To use them all, start it with `srun`.")
        return None
    tasks = _number("SLURM_STEP_NUM_TASKS")
    count = _number("SLURM_STEP_NUM_NODES")
    if tasks > count:
        raise InputError(
            f"Slurm started {tasks} tasks on {count} node(s), but vbtrain starts a node's workers itself. Use "
            "--ntasks-per-node=1, and give that task all the node's GPUs. For a separate run in each task, add "
            "--nodes 1 to vbtrain's arguments."
        )
    if count == 1:
        return None
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID')}"
    return _meet_at("Slurm", count, first_host(os.environ["SLURM_STEP_NODELIST"]), _port_for(step))


def first_host(node_list: str) -> str:
    """Return the first name in a Slurm node list, such as 'rack1-gpu07' for 'rack[1-2]-gpu[07-09,12],login'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _meet_at(manager: str, count: int, host: str, port: int) -> RendezvousOptions | None:
    log.info(f"{manager} started this command on {count} nodes, which will train one run together. {_ALONE}")
    return RendezvousOptions.parse(str(count), f"{host}:{port}")


def _port_for(job: str) -> int:
    """Return a port that all nodes of a job derive alike, and that another job on them is unlikely to have."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _number(variable: str, default: int = 1) -> int:
    text = os.environ.get(variable, str(default))
    if not re.fullmatch(r"[1-9][0-9]{0,4}", text):
        raise InputError(f"{variable} is '{text}', and must be a positive number. Or give --nodes and --rendezvous.")
    return int(text)


def _resolves(host: str) -> bool:
    try:
        socket.getaddrinfo(host, None)
    except OSError:
        return False
    return True
