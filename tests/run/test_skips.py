"""`data.skip` from the command line: in the config, on a resume and live."""

import json
import re

from lab import workload
from lab.processes import last_step, rows, summary, wait_until

CONFIG = workload.config(0) | {"stop": "1M samples", "batch": {"size": 8, "micro": 4}, "eval": {"every": 10**6}}
CONFIG |= {"lr": {"schedule": "linear"}, "checkpoint": {"every": 10**6, "keep": 9}, "workers": 2}


def positions(project, source, step, *overrides):
    shown = json.loads(project.vbtrain("show", source, *overrides, "--step", step, "--json").stdout)
    return [sample["position"] for sample in shown["samples"]]


def test_a_live_skip_survives_a_kill_is_a_resume_with_it_and_passes_the_audit(project):
    project.write(CONFIG | {"data": CONFIG["data"] | {"skip": [[2, 5]], "loaders": 1}})
    (project / "slow").write_text("0.02")
    run, command = project / "run", project.start("run", "config.yaml", "output=run")
    wait_until(lambda: last_step(run) >= 3, "step 3")
    assert "past the positions [[6, 9]]" in project.vbtrain("set", "run", "data.skip=[[6, 9]]", status=2).stderr
    change = "data.skip=[[10, 900000]]"
    done = project.vbtrain("set", "run", change)
    assert "cannot be skipped any more" in done.stderr
    step = int(re.search(r"after step (\d+)\.", done.stdout)[1])
    command.kill()
    (project / "slow").unlink()
    end = last_step(run) + 3
    assert "Live changes still hold" in project.run("run", "--resume", "--stop-after", end, "workers=1").stderr

    assert positions(project, "run", 1) == [0, 1, 5, 6, 7, 8, 9, 10]
    assert positions(project, "run", step + 1) == list(range(900000, 900008))
    future = 900000 + 8 * (end - step)
    assert positions(project, "run", end + 1, f"data.skip=[[0, {future + 1}]]")[0] == future + 1
    project.vbtrain("audit", "run")
    project.run("resumed", "--stop-after", step, "workers=1")
    project.vbtrain("resume", "resumed", change, "--stop-after", end)
    assert summary(project / "resumed")["weights_sha256"] == summary(run)["weights_sha256"]
    assert len(rows(run)) == end
