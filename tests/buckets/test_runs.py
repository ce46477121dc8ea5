"""Runs whose `output` is a URL, through the command line. Each command is on a machine with a disk of its own."""

import json
import signal

import pytest

from lab import stores, workload
from lab.chaos import replace_nodes
from lab.processes import processes_in, rows, summary, wait_until
from lab.proxy import at_random
from vbtrain.buckets.index import INDEX, read_index


def download(url, folder):
    """Copy the plain objects, as `aws s3 sync` would."""
    for name, stat in url.list().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (url / name).download(folder / name, stat)
    return folder


def committed_steps(url):
    index, _ = read_index(url) or (None, None)
    names = (index and index.records) or ()
    return sorted(int(name[17:25]) for name in names if name.startswith("checkpoints/step-"))


def test_a_run_goes_on_and_is_read_on_other_machines(hard, bucket, machine):
    bucket = bucket / "checkpoints/mine"  # which must not be taken for a checkpoint
    hard.run("local", "checkpoint.best=val_loss", "eval.every=4")
    first = hard.run(
        bucket, "checkpoint.best=val_loss", "eval.every=4", "workers=2", "--stop-after", 7, env=machine("a")
    )
    assert f"vbtrain resume {bucket}" in first.stdout and "launch-" not in first.stdout + first.stderr
    assert "already holds a run" in hard.run(bucket, status=2, env=machine("b")).stderr
    hard.vbtrain("resume", bucket, "workers=1", env=machine("b"))

    copy = download(bucket, hard / "copy")
    assert summary(copy)["weights_sha256"] == summary(hard / "local")["weights_sha256"]
    assert [row["fingerprint"] for row in rows(copy)] == [row["fingerprint"] for row in rows(hard / "local")]
    for model in ("model.safetensors", "best.safetensors"):
        assert (copy / model).read_bytes() == (hard / "local" / model).read_bytes()
    for checkpoint in (copy / "checkpoints").iterdir():  # nothing is left of those that were pruned or replaced
        files = json.loads((checkpoint / "manifest.json").read_text())["files"]
        assert {path.name for path in checkpoint.iterdir()} == {"manifest.json", *files}

    def both(command, *options, at=""):
        places = (f"local{at}", f"{bucket}{at}")
        return [json.loads(hard.vbtrain(command, each, *options, env=machine("c")).stdout) for each in places]

    for here, there in (both("eval", "--json", at="/checkpoints/best"), both("show", "--json", "--step", 9)):
        assert here == there
    assert "Steps 1 to 12 are as logged" in hard.vbtrain("audit", bucket, env=machine("c")).stdout
    hard.vbtrain("report", bucket, "local", env=machine("c"))
    assert f'"name": "{bucket}"' in (hard / "report.html").read_text()
    assert not [path for name in "abc" for path in (hard / name).rglob("launch-*")]


@pytest.mark.slow
def test_runs_move_between_folders_and_buckets(hard, bucket, machine):
    hard.run("local", "checkpoint.keep=9")
    hard.run("half", "--stop-after", 6)
    for path in filter(lambda path: path.is_file(), (hard / "half").rglob("*")):
        (bucket / "copied" / str(path.relative_to(hard / "half"))).upload(path)
    hard.vbtrain("resume", bucket / "copied", "checkpoint.keep=9", env=machine("a"))
    hard.vbtrain("resume", "half", f"output={bucket}/branch", env=machine("a"))
    source = (bucket / "copied").list()
    hard.vbtrain("resume", bucket / "copied/checkpoints/step-00000009", "output=down", "workers=2", env=machine("a"))
    hard.vbtrain(
        "resume", bucket / "copied/checkpoints/step-00000003", f"output={bucket}/copied-2", "checkpoint.keep=1"
    )
    assert (bucket / "copied").list() == source
    hard.vbtrain("resume", bucket / "copied/checkpoints/step-00000006", env=machine("a"))  # this sets the later aside
    aside = next(name for name in (bucket / "copied").list() if "step-00000009/manifest" in name and "aside" in name)
    hard.vbtrain("resume", (bucket / "copied" / aside).parent, "output=aside", env=machine("a"))
    (bucket / "branch" / INDEX).delete()
    hard.vbtrain("eval", bucket / "branch", env=machine("a"))
    results = [download(bucket / name, hard / name) for name in ("copied", "branch")] + [hard / "down", hard / "aside"]
    assert {summary(run)["weights_sha256"] for run in results} == {summary(hard / "local")["weights_sha256"]}
    assert [[row["step"] for row in rows(run)] for run in results[:3]] == [list(range(1, 13))] * 3


@pytest.mark.slow
def test_a_kill_during_an_upload_leaves_the_checkpoint_before_it(hard, bucket, proxy, machine):
    proxy.fault = lambda method, path: "drop" if "step-00000009/part-00001" in path else "pass"
    run = hard.start(
        "run", "config.yaml", f"output={bucket}", "workers=2", "checkpoint.keep=1", env=machine("a", **proxy.variables)
    )
    wait_until(lambda: any("step-00000009/part-00000" in name for name in bucket.list()), "half a checkpoint")
    run.kill()
    assert committed_steps(bucket)[-1] == 6
    wait_until(lambda: not processes_in(hard.path), "the run's processes to end")
    assert json.loads(hard.vbtrain("status", bucket, "--json", env=machine("a")).stdout)["status"] == "lost"
    assert "from step 6" in hard.vbtrain("resume", bucket, "checkpoint.every=100", env=machine("a")).stderr
    assert not [name for name in bucket.list() if "step-00000009" in name]
    assert not list((hard / "a").rglob("launch-*"))


@pytest.mark.slow
def test_a_killed_first_worker_is_replaced(hard, bucket, machine):
    hard.run("local")
    (hard / "slow").write_text("0.5")
    run = hard.start("run", "config.yaml", f"output={bucket}", "workers=2", env=machine("a"))
    wait_until(lambda: committed_steps(bucket), "a checkpoint")
    next(worker for worker in run.workers() if any(".writer" in file.path for file in worker.open_files())).kill()
    (hard / "slow").unlink()
    run.wait()
    copy = download(bucket, hard / "copy")
    assert summary(copy)["weights_sha256"] == summary(hard / "local")["weights_sha256"]
    assert [row["step"] for row in rows(copy)] == list(range(1, 13)) and summary(copy)["restarts"] == 1


def test_what_cannot_work_is_refused_before_training(hard, bucket, machine):
    (bucket / "model.safetensors").put(b"the user's")
    for arguments, cause in (
        (["output=s3://no-such-bucket/a"], "the bucket 'no-such-bucket' does not exist"),
        ([f"output={bucket}"], f"A run in {bucket} would overwrite model.safetensors"),
        ([f"output={bucket}/swarm", "sync.backend=dht"], "Give each a local `output`"),
    ):
        assert cause in hard.vbtrain("run", "config.yaml", *arguments, status=2, env=machine("a")).stderr
    assert f"{bucket}/none holds no run" in hard.vbtrain("status", bucket / "none", status=2, env=machine("a")).stderr
    assert list(bucket.list()) == ["model.safetensors"]


@pytest.mark.slow
def test_a_failed_run_says_so_in_the_bucket(hard, bucket, machine):
    hard.run(bucket, "max_loss=0.001", "stop=100", status=1, env=machine("a"))
    state = json.loads(hard.vbtrain("status", bucket, "--json", env=machine("b")).stdout)
    assert state["status"] == "failed" and "max_loss" in state["error"] and "launch-" not in state["error"]


@pytest.mark.slow
def test_a_live_run_is_steered_through_a_faulty_proxy(project, bucket, proxy, machine):
    project.write(workload.config(10**6))
    (project / "slow").write_text("0.02")
    proxy.fault = at_random(seed=0)
    run = project.start("run", "config.yaml", f"output={bucket}", env=machine("a", **proxy.variables))
    wait_until(lambda: committed_steps(bucket), "a checkpoint", pause=0.5)
    other = machine("b", **proxy.variables)
    assert "Another run is writing" in project.run(bucket, "--resume", status=2, env=other).stderr
    assert "The run took the change" in project.vbtrain("set", bucket, "optimizer.lr=0.002", env=other).stdout
    state = json.loads(project.vbtrain("status", bucket, "--json", env=other).stdout)
    assert state["status"] == "running" and [change["set"] for change in state["changes"]] == [{"optimizer.lr": 0.002}]
    assert "The run has stopped" in project.vbtrain("stop", bucket, env=other).stdout
    run.wait()
    (project / "slow").unlink()
    assert "are as logged" in project.vbtrain("audit", bucket, env=other).stdout


@pytest.mark.slow
def test_a_frozen_writer_that_wakes_commits_nothing(project, bucket, machine):
    project.write(workload.config(10**6))
    (project / "slow").write_text("0.02")
    frozen = project.start("run", "config.yaml", f"output={bucket}", "restarts=0", env=machine("a"))
    wait_until(lambda: committed_steps(bucket), "a checkpoint", pause=0.5)
    frozen.signal_all(signal.SIGSTOP)
    project.vbtrain("resume", bucket, "--stop-after", committed_steps(bucket)[-1] + 20, env=machine("b"))
    before = bucket.list()
    frozen.signal_all(signal.SIGCONT)
    assert "has been taken over" in frozen.wait(2).stderr
    after = bucket.list()
    assert before.items() <= after.items()
    assert all("/part-" in name or "/segments/" in name for name in after.keys() - before.keys())  # nothing names them


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.skipif(not stores.minio_program(), reason="it needs MinIO's server, which .ci/run installs")
def test_nodes_with_nothing_but_a_bucket_are_all_replaced(tmp_path, namespaces):
    assert replace_nodes(tmp_path, rounds=1, seed=0, faulty=True)["loss of all nodes"] == 1
