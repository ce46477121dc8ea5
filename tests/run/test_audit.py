"""`vbtrain audit`."""

import json

import pytest

from lab.processes import rows
from tests.support import faulty

EXACT = faulty.CONFIG | {"exact": True, "checkpoint": {"every": 4, "keep": 2}}


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_a_flipped_bit_of_one_gradient_is_found_from_any_checkpoint_before_it(project):
    project.write(EXACT | {"checkpoint": {"every": 4}})
    project.run("run", env={"FAULT": "bit-flip:1:7"})
    project.run("sound", "workers=3")
    spoilt, sound = ([row["fingerprint"] for row in rows(project / name)] for name in ("run", "sound"))
    step = next(number for number, pair in enumerate(zip(spoilt, sound, strict=True), 1) if pair[0] != pair[1])
    assert step in (6, 7) and not set(spoilt[step - 1 :]) & set(sound)  # 6 if the first step was done twice
    before = contents(project / "run")
    for steps, start in ((":", "the start"), ("6:", "run/checkpoints/step-00000004")):
        said = project.vbtrain("audit", "run", "--steps", steps, status=1).stdout
        assert f"The first difference is in step {step}, in a replay from {start}." in said
    assert "Steps 1 to 5 are as logged" in project.vbtrain("audit", "run", "--steps", "2:5").stdout
    assert "Steps 9 to 12 are as logged" in project.vbtrain("audit", "run", "--steps", "9:").stdout
    assert contents(project / "run") == before


def test_resumes_with_other_settings_and_a_branch(hard):
    hard.run("run", "workers=2", "--stop-after", 3)
    hard.vbtrain("resume", "run", "batch.micro=5", "optimizer.lr=0.003", "--stop-after", 5)
    adaptive = ["batch.adaptive={min: 8, max: 64, goal: goodput}", "stop=400 samples"]
    hard.vbtrain("resume", "run", *adaptive, "seed=4", "workers=3", "output=branch", "checkpoint.every=1000")
    for steps in (":", "5:", "7:8"):
        hard.vbtrain("audit", "branch", "--steps", steps)
    assert "in step 1," in hard.vbtrain("audit", "branch", "optimizer.weight_decay=0.5", status=1).stdout


def test_a_log_that_was_edited(project):
    project.write(EXACT)
    project.run("run", "workers=1")
    log = project / "run/metrics.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:2] + lines[3:]))
    assert "1 of them have no row" in project.vbtrain("audit", "run").stderr
    log.write_text("".join([*lines[:4], json.dumps(json.loads(lines[4]) | {"loss": 0.001}) + "\n", *lines[5:]]))
    assert "in step 5," in project.vbtrain("audit", "run", status=1).stdout


def test_a_run_that_failed_before_any_checkpoint(project):
    project.write(EXACT | {"checkpoint": {}})
    project.run("run", env={"FAULT": "raise:0:9"}, status=1)
    assert f"Steps 1 to {len(rows(project / 'run'))} are" in project.vbtrain("audit", "run").stdout


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        (["exact=false"], [], "`exact: true`"),
        ([], ["--steps", "3:99"], "steps 1 to 3"),
        ([], ["--steps", "0:2"], "FIRST:LAST"),
        ([], ["sed=1"], "Did you mean 'seed'"),
    ],
)
def test_refusals(project, settings, arguments, message):
    project.write(EXACT)
    project.run("run", "stop=3", "workers=1", *settings)
    assert message in project.vbtrain("audit", "run", *arguments, status=2).stderr
