"""Runs that a cluster manager starts, and the examples for those managers."""

import json
import os
import shlex
import socket
import subprocess
import sys
import venv

import psutil
import pytest
import torch
import yaml

from lab.processes import ROOT, summary
from vbtrain import Engine, InputError, Trainer
from vbtrain.launcher import managers
from vbtrain.launcher.managers import choose_nodes, first_host
from vbtrain.run.check_config import local_workers
from vbtrain.run.job import new_job

EXAMPLES = ROOT / "examples/clusters"
SBATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
KUBEFLOW = {"PET_NNODES": "3", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": "29511", "PET_NODE_RANK": "1"}
SKYPILOT = {"SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_TASK_ID": "sky-1"}


def srun(nodes, tasks, names="gpu[03-06]", step=0):
    sizes = {"SLURM_STEP_NUM_NODES": str(nodes), "SLURM_STEP_NUM_TASKS": str(tasks)}
    return SBATCH | sizes | {"SLURM_STEP_NODELIST": names, "SLURM_STEP_ID": str(step)}


@pytest.fixture
def under(monkeypatch):
    def choose(variables, nodes=None, rendezvous=None, swarm=False):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return choose_nodes(nodes, rendezvous, swarm)

    return choose


def test_each_manager_gives_its_nodes_and_their_first_host(under):
    for variables, count, host in ((srun(4, 4), 4, "gpu03"), (KUBEFLOW, 3, "127.0.0.1"), (SKYPILOT, 2, "127.0.0.1")):
        found = under(variables)
        assert (found.min_nodes, found.max_nodes, found.host) == (count, count, host)
    assert under(KUBEFLOW).port == 29511
    assert under(srun(4, 4)).port != under(srun(4, 4, step=1)).port  # steps of one job may share their nodes
    assert under(srun(4, 32) | SKYPILOT).max_nodes == 2


@pytest.mark.parametrize(
    ("names", "first"),
    [
        ("a", "a"),
        ("a1,b2", "a1"),
        ("gpu[007-009,012],x", "gpu007"),
        ("r[1-2]-n[3,5].ib", "r1-n3.ib"),
        ("b,a[1-2]", "b"),
    ],
)
def test_the_first_host_of_a_node_list(names, first):
    assert first_host(names) == first


def test_a_command_that_runs_once_waits_for_nobody(under, monkeypatch, caplog):
    assert under(SBATCH | {"SLURM_JOB_NUM_NODES": "1"}) is None and under(srun(1, 1)) is None and not caplog.text
    assert under(KUBEFLOW | {"PET_NNODES": "1"}) is None and under({"SKYPILOT_NODE_IPS": "127.0.0.1"}) is None
    assert under({"SKYPILOT_NUM_NODES": "2"}) is None  # as in a task's `setup`
    assert under(SBATCH) is None and "one of the job's 4 nodes" in caplog.text
    in_shell = srun(4, 4) | {"SLURM_PTY_PORT": "40000"}
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: "/dev/pts/0")
    assert under(in_shell) is None
    monkeypatch.setattr(psutil.Process, "terminal", lambda _: None)  # a task of an `srun` typed into that shell
    assert under(in_shell).max_nodes == 4


def test_flags_torchrun_and_swarms_take_precedence(under):
    torchrun = {"RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    assert under(srun(2, 16), nodes="1") is None and under(srun(2, 16), swarm=True) is None
    assert under(KUBEFLOW | torchrun) is None
    assert under(srun(2, 16), "2:8", "127.0.0.1:5").max_nodes == 8


def test_a_task_for_each_gpu_and_bad_values_are_refused(under):
    for variables in (srun(2, 16), srun(1, 8)):
        with pytest.raises(InputError, match="--ntasks-per-node=1"):
            under(variables)
    with pytest.raises(InputError, match="PET_NNODES is 'two'"):
        under(KUBEFLOW | {"PET_NNODES": "two"})


def test_a_pod_waits_for_the_name_of_the_first(under, monkeypatch):
    answers = iter([False, True, False])
    monkeypatch.setattr(managers, "_resolves", lambda _: next(answers))
    assert under(KUBEFLOW).max_nodes == 3
    monkeypatch.setattr(managers, "_DNS_SECONDS", -1)
    with pytest.raises(InputError, match="still unknown"):
        under(KUBEFLOW)


def test_kubeflow_sets_the_workers_unless_the_config_does(hard, monkeypatch):
    def workers(value, override):
        monkeypatch.setenv("PET_NPROC_PER_NODE", value)
        return local_workers(new_job(hard / "config.yaml", [override]).config)

    assert [workers("3", "workers=null"), workers("auto", "workers=null"), workers("3", "workers=2")] == [3, 1, 2]


@pytest.mark.parametrize(
    "manager", ["kubeflow", *(pytest.param(name, marks=pytest.mark.slow) for name in ("slurm", "skypilot"))]
)
def test_two_nodes_train_one_run_without_flags(hard, manager, request):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = str(server.getsockname()[1])
    kubeflow = KUBEFLOW | {"PET_NNODES": "2", "PET_MASTER_PORT": free_port}
    places = [{"env": kubeflow}] * 2
    if manager != "kubeflow":  # these derive their port, so they get hosts of their own
        network = request.getfixturevalue("namespaces")(2).__enter__()
        request.addfinalizer(network.__exit__)
        addresses = {"SKYPILOT_NODE_IPS": f"{network.address(0)}\n{network.address(1)}"}
        variables = srun(2, 2, "10.77.0.[1-2]") if manager == "slurm" else SKYPILOT | addresses
        places = [{"env": variables, "namespace": name} for name in network.names]
    assert "needs a fixed folder" in hard.vbtrain("run", "config.yaml", status=2, **places[0]).stderr
    for node in [hard.start("run", "config.yaml", "output=nodes", "workers=1", **place) for place in places]:
        node.wait()
    hard.run("alone", "workers=1", "--nodes", "1", **places[0])
    assert summary(hard / "nodes")["weights_sha256"] == summary(hard / "alone")["weights_sha256"]
    assert (summary(hard / "nodes")["workers"], summary(hard / "alone")["workers"]) == (2, 1)


def test_the_kubernetes_manifest_fits_its_schema_and_names_its_first_pod(under, monkeypatch):
    import kubernetes_validate

    service, job = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
    version = kubernetes_validate.utils.latest_version()
    for resource in (service, job):
        kubernetes_validate.validate(resource, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job | {"spec": job["spec"] | {"completion": 2}}, version, strict=True)
    pod = job["spec"]["template"]["spec"]
    monkeypatch.setattr(managers, "_resolves", lambda _: True)
    nodes = under({entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]})
    assert nodes.max_nodes == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert nodes.host == f"{job['metadata']['name']}-0.{service['metadata']['name']}"
    assert pod["subdomain"] == service["metadata"]["name"]


def loopback_only(folder):
    """Return an environment with a home of its own, in which Python contacts no other host."""
    path = [ROOT / "tests/support/loopback_only", EXAMPLES, ROOT]
    own = {"HOME": folder, "REFUSED_HOSTS": folder / "refused", "PYTHONPATH": os.pathsep.join(map(str, path))}
    return os.environ | {name: str(value) for name, value in own.items()}


CHECK_TASK = """
import json, sys
import jsonschema
from sky.utils import schemas

task = json.load(sys.stdin)
jsonschema.validate(task, schemas.get_task_schema())
jsonschema.validate(task["resources"], schemas.get_resources_schema())
assert not jsonschema.Draft7Validator(schemas.get_task_schema()).is_valid(task | {"nodes": 2})
"""


@pytest.mark.slow
def test_the_skypilot_task_fits_its_schema(tmp_path):
    venv.create(tmp_path / "sky", with_pip=True)  # SkyPilot needs an older click than the other test packages do
    python = tmp_path / "sky/bin/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", "skypilot"], check=True)
    task = yaml.safe_load((EXAMPLES / "skypilot.yaml").read_text())
    task["envs"]["OUTPUT"] = "s3://bucket/run"  # as --env does
    environment = loopback_only(tmp_path) | {"SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    subprocess.run([python, "-c", CHECK_TASK], input=json.dumps(task), text=True, env=environment, check=True)
    assert not (tmp_path / "refused").exists()
    _, _, config, _, workers, _ = shlex.split(task["run"])
    assert new_job(ROOT / config, [workers]).config.workers is None


UNDER_RAY = """
import os, tempfile
import ray, vbtrain
import ray_train

def train_and_die_once(config, train=ray_train.train):
    update = vbtrain.Engine.update

    def update_or_die(engine, **options):
        if (engine.step, engine.rank) == (25, 1) and not os.path.exists(f"{config['output']}-died"):
            open(f"{config['output']}-died", "w").close()
            os._exit(1)
        return update(engine, **options)

    vbtrain.Engine.update = update_or_die
    train(config)

ray_train.train = train_and_die_once
with tempfile.TemporaryDirectory() as scratch:  # pytest's folder is too long a path for Ray's sockets
    ray.init(num_cpus=4, num_gpus=0, include_dashboard=False, object_store_memory=10**8, _temp_dir=scratch)
    ray_train.fit(os.path.abspath("run"), os.path.abspath("ray"))
    ray.shutdown()
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_trainer_runs_inside_ray_train_and_survives_a_lost_worker(tmp_path, namespaces):
    # Even with its usage statistics off, Ray asks the clouds' metadata services where it runs, unless this file says.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = loopback_only(tmp_path) | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
        "GLOO_SOCKET_IFNAME": "lo",
    }
    # The network namespace has only loopback, and the kernel ends all processes of the other with its first.
    isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    program = ["sh", "-c", 'ip link set lo up && exec "$0" -c "$1"', sys.executable, UNDER_RAY]
    subprocess.run([*isolated, *program], cwd=tmp_path, env=environment, check=True, timeout=560)
    assert not (tmp_path / "refused").exists() and (tmp_path / "run-died").exists()

    torch.manual_seed(0)
    points = torch.randn(1000, 2)
    dataset = torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with Engine(model, optimizer, trace=[16] * 20 + [100] * 20, micro=8, exact=True) as engine:
        alone = Trainer(engine, "cross-entropy", dataset).fit()
    under_ray = summary(tmp_path / "run")
    assert (under_ray["workers"], under_ray["weights_sha256"]) == (2, alone["weights_sha256"])
