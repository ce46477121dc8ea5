"""Secrets reach no file, report, tracker or message."""

import json
import random
import shutil
import stat
import string

import pytest
import yaml

from lab.processes import ROOT, summary, wait_until
from vbtrain.checkpoint.manifest import latest_checkpoint, update_run_record
from vbtrain.membership.swarm.options import SwarmOptions
from vbtrain.redaction import hide_secrets, scrub
from vbtrain.variables import escape, expand

TOKEN, PASSWORD = "s3cr3t-t0ken", "pa55/w0rd"
URL = f"data.args.url=postgres://me:{PASSWORD}@127.0.0.1/db"


def files_with(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [str(path) for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]


def test_literal_secrets_are_not_saved_and_a_resume_asks_for_them(own):
    arguments = ["run", "home/config.yaml", "output=out/a", f"model.args.token={TOKEN}", URL]
    planned = own.vbtrain(*arguments, "--dry-run")
    ran = own.vbtrain(*arguments, "--stop-after", 3)
    assert TOKEN not in planned.stdout + planned.stderr + ran.stdout + ran.stderr
    said = own.vbtrain("resume", "out/a", status=2).stderr
    assert "VBTRAIN_SECRET_MODEL_ARGS_TOKEN" in said and "model.args.token=VALUE" in said
    own.vbtrain("resume", "out/a", URL, env={"VBTRAIN_SECRET_MODEL_ARGS_TOKEN": TOKEN})
    assert summary(own / "out/a")["status"] == "finished"
    own.vbtrain("compare", "home/config.yaml", f"model.args.token={TOKEN},wrong-t0ken", "output=out/grid")
    own.vbtrain("report", "out/a", "out/grid", "-o", "out/report.html")
    assert not files_with(own / "out", TOKEN, PASSWORD, "wrong-t0ken")
    assert not list((own / "out").rglob("*t0ken*"))


def test_a_variable_is_read_from_the_environment_and_saved_by_name(own):
    arguments = ["run", "home/config.yaml", "output=out", "model.args={token: '${KEY}', width: 5}", "stop=${STEPS}"]
    arguments.append("batch=${STEPS}")
    assert "KEY is not set" in own.vbtrain(*arguments, status=2, env={"STEPS": "4"}).stderr
    said = own.vbtrain(*arguments, status=1, env={"KEY": "wrong-t0ken", "STEPS": "4"}).stderr
    assert "turned away ${KEY}" in said and "wrong-t0ken" not in said
    own.vbtrain(*arguments, "--stop-after", 2, env={"KEY": TOKEN, "STEPS": "4"})
    own.vbtrain("resume", "out", env={"KEY": TOKEN, "STEPS": "4"})
    assert yaml.safe_load((own / "out/config.yaml").read_text())["model"]["args"]["token"] == "${KEY}"
    assert summary(own / "out")["steps"] == 4 and not files_with(own / "out", TOKEN)


def test_a_live_run_can_be_changed_without_its_secrets(own):
    run = own.start("run", "home/config.yaml", "output=out", f"model.args.token={TOKEN}", "stop=10M steps")
    wait_until(lambda: (own / "out/config.yaml").exists(), "the run")
    own.vbtrain("set", "out", "optimizer.lr=0.01", "checkpoint.every=auto")
    own.vbtrain("stop", "out")
    run.wait()
    assert not files_with(own / "out", TOKEN)


def test_the_secret_in_an_old_checkpoint_is_not_copied_on(project):
    shutil.copytree(ROOT / "tests/fixtures/format-2", project / "old")
    checkpoint = latest_checkpoint(project / "old/checkpoints")
    log = {"mlflow": {"uri": f"http://me:{PASSWORD}@127.0.0.1:9"}}
    update_run_record(checkpoint.folder, {"config": checkpoint.run["config"] | {"log": log}})
    project.vbtrain("resume", "old", "output=new", "log.mlflow=false", "workers=1")
    assert not files_with(project / "new", PASSWORD)


@pytest.mark.slow
def test_trackers_get_no_secret_from_the_config_or_the_command_line(own):
    from mlflow import MlflowClient

    (own / "out").mkdir()
    uri = f"sqlite:///{own / 'out/tracked.db'}"
    trackers = ["log.wandb=true", f"log.mlflow.uri={uri}", "log.tensorboard=true"]
    own.vbtrain("run", "home/config.yaml", "output=out/a", f"model.args.token={TOKEN}", URL, *trackers)
    client = MlflowClient(uri)
    (tracked,) = client.search_runs([client.get_experiment_by_name("vbtrain").experiment_id])
    assert tracked.data.params["model.args.token"] == "${VBTRAIN_SECRET_MODEL_ARGS_TOKEN}"
    assert list((own / "out").rglob("*.wandb")) and not files_with(own / "out", TOKEN, PASSWORD)


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": "hunter2x"},
        {"hfToken": "hunter2x"},
        {"storage_options": {"aws_secret_access_key": "hunter2x"}},
        {"headers": {"Authorization": "Bearer hunter2x"}},
        {"credentials": ["me", "hunter2x"]},
        {"urls": ["https://me:hunter2x@example.org/a"]},
        {"url": "redis://:hunter2x@example.org"},
        {"url": "https://example.org/a?sv=1&sig=hunter2x"},
        {"dsn": "host=db password=hunter2x"},
        {"dsn": "host=db password='a hunter2x'"},
        {"dsn": "Server=db;Uid=me;Pwd=hunter2x;"},
        {"dsn": "Password = hunter2x"},
        {"dsn": "me:hunter2x@tcp(db)/a"},
        {"url": "postgresql://me:hunter2x@/db?host=/run/socket"},
        {"url": "redis://:1234/hunter2x@db"},
        {"url": "postgresql://me:a hunter2x@db/a"},
        {"url": "postgresql://me:a@hunter2x@db/a"},
        {"url": "https://hunter2x@example.org/a.git"},
        {"headers": ["Authorization: Bearer hunter2x"]},
        *({key: "hunter2x"} for key in ("db_pass", "wandb_key", "PGPASSWORD", "hftoken")),
    ],
)
def test_secrets_are_found_in_the_forms_that_people_write(settings):
    assert "hunter2x" not in json.dumps(hide_secrets(settings))


def test_settings_that_only_look_like_secrets_are_kept():
    settings = {"eos_token": "</s>", "pad_token": "PAD", "token": True, "max_tokens": 5, "tokenizer": "gpt2"}
    settings |= {"key": "text", "url": "http://example.org:80/a@b", "password": None, "secret": "${MINE}"}
    settings |= {"forward_pass": "fused", "prompt": "Next token: the", "repo": "ssh://git@example.org/a"}
    assert hide_secrets(settings) == settings


def test_messages_leave_out_a_secret_in_the_forms_that_errors_quote(monkeypatch):
    monkeypatch.setenv("DB", "postgresql://me:in%21variable@db/a")
    expand("${DB}", ("data", "args", "url"))
    hide_secrets({"password": "back\\slash"})
    said = scrub(repr(["in%21variable", "in!variable", "back\\slash"]))
    assert "variable" not in said and "slash" not in said


def test_any_text_survives_escaping_and_expanding():
    generator = random.Random(0)
    for _ in range(2000):
        text = "".join(generator.choices(["$", "{", "}", "${A}", *string.ascii_letters[:2]], k=6))
        assert expand(escape(text), ()) == text


def test_a_swarm_on_loopback_has_a_secret_of_the_users_own(tmp_path, monkeypatch):
    monkeypatch.delenv("VBTRAIN_SWARM_SECRET", raising=False)
    keys = []
    for user in ("one", "one", "other"):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / user))
        keys.append(SwarmOptions().key())
    assert keys[0] == keys[1] != keys[2]
    assert stat.S_IMODE((tmp_path / "one/vbtrain/swarm-secret").stat().st_mode) == 0o600
