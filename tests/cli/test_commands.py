import json
import os
import pty
import shlex
import subprocess
import sys
import zipfile

import pytest

from lab.processes import ROOT, rows, summary
from tests.support import faulty


def test_commands_that_do_not_train_import_no_torch(project):
    project.write("batchsize\n64\n1\n256\n0\n", "trace.csv")
    project.write({"model": "mlp", "data": "digits", "batch": "trace.csv", "workers": 4, "optimizer": {"lr": 0.1}})
    program = "import sys; sys.modules['torch'] = None; from vbtrain.cli.app import main; main()"

    def output(*arguments):
        return subprocess.run(
            [sys.executable, "-c", program, *arguments], cwd=project.path, capture_output=True, check=True, text=True
        ).stdout

    facts = json.loads(output("validate-trace", "trace.csv", "--config", "config.yaml", "--json"))
    assert [facts[key] for key in ("steps", "samples", "min", "max", "changes")] == [3, 321, 1, 256, 2]
    assert [facts[key] for key in ("idle_steps", "most_idle_workers", "min_lr", "max_lr")] == [1, 3, 0.0125, 0.2]
    assert len(facts["warnings"]) == 1 and facts["epochs"] == round(321 / 1437, 4)
    assert "█" in output("validate-trace", "trace.csv") and "validate-trace" in output("--help")
    assert json.loads(output("schema"))["required"] == ["model", "data", "batch"]


@pytest.mark.parametrize(
    ("arguments", "sizes"),
    [
        ("constant --size 8 --length 20samples", [8, 8, 8]),
        ("ramp --start 8 --end 24 --over 3 --length 4", [8, 16, 24, 24]),
        ("doubling --start 2 --end 8 --every 80tokens --tokens-per-sample 10", [2, 2, 2, 2, 4, 4, 8]),
        ("steps 5:2 9:1", [5, 5, 9]),
        ("sawtooth --low 1 --high 3 --period 3 --length 5", [1, 2, 3, 1, 2]),
        ("spike --base 4 --peak 64 --gap 2 --width 1 --length 4", [4, 4, 64, 4]),
        ("grow config.yaml", [10, 10, 20, 40]),
    ],
)
def test_trace_make(project, arguments, sizes):
    decay = {"schedule": "step", "milestones": [2, 4], "factor": 0.5}
    project.write({"model": "mlp", "data": "digits", "batch": 10, "stop": 8, "lr": decay})
    lines = project.vbtrain("trace", "make", *arguments.split()).stdout.split()
    assert lines == ["step,batchsize", *(f"{step},{size}" for step, size in enumerate(sizes, 1))]


@pytest.mark.parametrize("rule, rates", [("linear", [1, 1, 1, 1]), ("root", [1, 1, 0.5**0.5, 0.5])])
def test_a_grown_batch_run_as_told_has_smiths_rates_or_seesaws(project, rule, rates):
    decay = {"schedule": "step", "milestones": [2, 4], "factor": 0.5, "rule": rule}
    project.write({"model": "mlp", "data": "digits", "batch": 10, "stop": 8, "optimizer": {"lr": 0.1}, "lr": decay})
    note = project.vbtrain("trace", "make", "grow", "config.yaml", "-o", "grow.csv").stderr
    project.run("run", "batch.trace=grow.csv", *shlex.split(" ".join(note.split()).partition("run it with")[2]))
    assert [row["lr"] for row in rows(project / "run")] == pytest.approx([0.1 * each for each in rates])


def test_trace_convert_and_init_overwrite_nothing(project):
    project.write("time,gpus\n0,1\n10,3\n", "log.csv")
    convert = ["trace", "convert", "log.csv", "--samples-per-device", 8, "--seconds-per-step", 5, "-o", "trace.csv"]
    project.vbtrain(*convert)
    assert "exists" in project.vbtrain(*convert, status=2).stderr
    assert "exists" in project.vbtrain("init", status=2).stderr
    assert (project / "trace.csv").read_text() == "step,batchsize\n1,8\n2,8\n3,24\n4,24\n"


@pytest.mark.slow
def test_the_wheel_holds_all_that_init_and_run_need(project):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", project.path, ROOT],
        check=True,
        capture_output=True,
    )
    zipfile.ZipFile(next(project.path.glob("*.whl"))).extractall(project / "site")
    script = 'v="$0 -m vbtrain"; $0 -c "import vbtrain; print(vbtrain.__file__)"'
    script += " && $v init && $v run config.yaml stop=5 output=run && $v report run"
    env = os.environ | {"PYTHONPATH": str(project / "site")}
    shown = subprocess.run(
        ["sh", "-c", script, sys.executable], cwd=project.path, env=env, check=True, capture_output=True, text=True
    )
    assert shown.stdout.startswith(str(project / "site")) and "\x1b" not in shown.stdout + shown.stderr
    assert summary(project / "run")["status"] == "finished"


@pytest.mark.slow
def test_the_live_display_on_a_terminal(project):
    project.write(faulty.CONFIG | {"stop": 30})
    screen, terminal = pty.openpty()
    env = os.environ | {"FAULT": "slow:0:0", "TERM": "xterm", "COLUMNS": "150"}
    arguments = [sys.executable, "-m", "vbtrain", "run", "config.yaml", "output=[red]run"]
    with subprocess.Popen(
        arguments, cwd=project.path, env=env, stderr=terminal, stdout=subprocess.PIPE, text=True
    ) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal reports its end
            while True:
                shown += os.read(screen, 65536)
        assert "[red]run: model.safetensors" in process.stdout.read()
    assert all(
        word in shown.decode() for word in ("━", "step", "batch", "rate", "loss", "samples/s", "left", "val_loss")
    )


def test_compare_survives_divergence_and_goes_on_where_it_stopped(project):
    project.write(faulty.CONFIG | {"stop": 30, "checkpoint": {"every": 100}, "optimizer": {"weight_decay": 0.1}})
    grid = ["compare", "config.yaml", "optimizer.lr=0.1,1e30", "seed=0,1", "workers=1", "output=grid"]
    project.vbtrain(*grid, env={"FAULT": "SIGTERM:0:9"}, status=143)
    first = project.vbtrain(*grid)
    assert "from step 5" in first.stderr
    header, good, diverged, _ = first.stdout.splitlines()
    assert header.split()[:2] == ["optimizer.lr", "runs"] and "±" in good and "2 (2 failed)" in diverged
    again = project.vbtrain(*grid)
    assert again.stdout == first.stdout and "Training" not in again.stderr and (project / "grid/report.html").exists()
    assert "Did you mean" in project.vbtrain("compare", "config.yaml", "lr.rule=root,lineal", status=2).stderr
