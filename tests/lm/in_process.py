"""Runs and exports without starting a process, for tests that need many of them."""

import json

import torch
import yaml

from vbtrain.comm.group import find_group
from vbtrain.devices.base import Device
from vbtrain.run import export as exporting
from vbtrain.run.check_config import check_job
from vbtrain.run.evaluate import checkpoint_job
from vbtrain.run.job import new_job
from vbtrain.run.prepare_model import prepare_task
from vbtrain.run.worker import WorkerContext, prepare, run_worker
from vbtrain.tasks.lm.tokenizer import load_tokenizer

TEXTS = ["One, two.", "Three and four, five", "Six!", "Seven, eight or nine?", "Ten", "Eleven is 11.", "12", "A dozen"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def set_up(folder, base, **sections):
    """Save `base` as a hub would have it, and write a config that trains on from there."""
    base.save_pretrained(folder / "base")
    load_tokenizer("bytes").save_pretrained(folder / "base")
    write_rows(folder / "a.jsonl", [{"text": text} for text in TEXTS])
    arguments = {"path": "a.jsonl", "val_path": "a.jsonl", "tokenizer": "bytes", "context": 32, "cache": "."}
    config = {
        "model": {"name": "causal-lm", "args": {"pretrained": "base"}},
        "data": {"name": "documents", "args": arguments, "shuffle": False},
        "batch": {"size": 8, "micro": 8},
        "stop": 2,
        "threads": 1,
        "optimizer": {"name": "adamw", "lr": 0.02, "weight_decay": 0},
        "lr": {"schedule": "constant"},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections))


def validation_loss(model):
    """The mean loss on TEXTS, as transformers computes it."""
    tokenizer = load_tokenizer("bytes")
    documents = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in TEXTS]
    with torch.no_grad():
        sums = [model.eval()(input_ids=each, labels=each).loss.item() * (each.numel() - 1) for each in documents]
    return sum(sums) / sum(each.numel() - 1 for each in documents)


def job_of(folder, *overrides, output="run"):
    return check_job(new_job(folder / "config.yaml", [f"output={folder / output}", *overrides]), 1)


def task_of(folder, *overrides):
    job = job_of(folder, *overrides)
    task = prepare_task(job.config, job.locations, Device())
    prepare(job, task)
    return task


def run(folder, *overrides, output="run"):
    """Train, and return the summary."""
    context = WorkerContext(find_group(None), 0, 1, lambda *_: None, lambda: None)
    return run_worker(job_of(folder, *overrides, output=output), context)[0]


def export(folder, name, merge=False, output="run"):
    exporting.export(checkpoint_job(folder / output, ["device=cpu"], trust_code=True), folder / name, merge, ema=False)
    return folder / name
