import json
import os
import re
import shutil
import subprocess

import pytest

from vbtrain.report.page import write_report
from vbtrain.report.series import POINTS, read_run


@pytest.mark.slow
def test_a_browser_draws_the_plots_and_shows_names_as_text(hard):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium")
    hard.run("<script>", "--stop-after", 5)
    hard.vbtrain("resume", "<script>", "workers=2")
    hard.run("<!--", "lr.rule=root", "--stop-after", 6)
    hard.vbtrain("report", "<script>", "<!--", "--output", "page.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += [
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={hard / 'profile'}",
        "--enable-logging=stderr",
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    shown = subprocess.run(
        [chromium, *flags, "--dump-dom", (hard / "page.html").as_uri()],
        capture_output=True,
        text=True,
        timeout=200,
        check=True,
    )
    body = shown.stdout.rpartition("<body>")[2].partition('<script type="application/json"')[0]
    assert "CONSOLE" not in shown.stderr
    assert " &lt;script&gt;</label>" in body and "<th>lr.rule</th>" in body and "<th>seed</th>" not in body
    plots = re.split(r'<div id="(\w+)" class="js-plotly-plot"', body)[1:]
    assert plots[::2] == ["loss", "val_loss", "batch_size", "lr", "gain", "noise_scale", "throughput", "traffic"]
    assert all('class="js-line"' in plot or 'class="point"' in plot for plot in plots[1::2])


def test_a_long_run_in_progress_is_thinned_without_losing_a_spike(tmp_path):
    rows = (
        {
            "kind": "train",
            "step": n,
            "batch_size": 999 if n == 12_345 else 8,
            "samples": 8 * n,
            "loss": None if n % 7 else 1.0,
            "lr": 0.1,
            "seconds": n / 100,
        }
        for n in range(1, 50_001)
    )
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"kind": "tr')
    run = read_run(tmp_path)
    batch = run["curves"]["batch_size"]
    assert len(batch["y"]) <= 3 * POINTS and batch["step"][batch["y"].index(999)] == 12_345
    assert set(run["curves"]["throughput"]["y"]) == {800} and run["summary"] == {
        "status": "in progress",
        "steps": 50_000,
    }


def test_paths_that_differ_are_shown_from_their_common_folder(tmp_path):
    for name, trace in (("a", "/data/traces/ramp.csv"), ("b", "/data/spot.csv")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.yaml").write_text(f"seed: 1\nbatch: {{trace: {trace}}}")
        (tmp_path / name / "metrics.jsonl").write_text(
            '{"kind": "train", "step": 1, "batch_size": 8, "samples": 8, "loss": 1, "lr": 1, "seconds": 1}\n'
        )
    write_report([tmp_path / "a", tmp_path / "b"], tmp_path / "page.html")
    data = json.loads(re.search(r'id="data">(.*)</script>', (tmp_path / "page.html").read_text())[1])
    assert data["keys"] == ["batch.trace"]
    assert [run["settings"] for run in data["runs"]] == [["traces/ramp.csv"], ["spot.csv"]]
