"""Language models: tokens a second against transformers' Trainer, and how tokenising grows."""

import json
import math
import os
import random
import shutil
import statistics
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from lab.bench.common import spread
from lab.processes import Command, last_step, on_ranks, rows, wait_until
from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.tasks.lm.data import language_data

ROUNDS, BATCH, SAMPLES, CONTEXT = int(os.environ.get("ROUNDS", 3)), 32, 320, 1024
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 384}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 257}
ARGUMENTS = {"path": "a.jsonl", "tokenizer": "bytes", "context": CONTEXT, "val_fraction": 0, "cache": "."}
CONFIG = {"model": {"name": "causal-lm", "args": {"config": LLAMA}}, "data": {"name": "documents", "args": ARGUMENTS}}
CONFIG |= {"batch": {"size": BATCH, "micro": "2048 tokens"}, "optimizer": {"name": "adamw", "clip_norm": 1}}
CONFIG |= {"stop": "1 epoch", "threads": 1}
MODES = {"padded": {}, "grouped by length": {"train_sampling_strategy": "group_by_length"}, "flattened": {}}


def write_corpus(path: Path, documents: int, median: int = 90) -> None:
    """Write pieces of Python's library, whose lengths in bytes are log-normal with this median."""
    files, rng = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), random.Random(0)
    text = "".join(file.read_text("ascii", "ignore") for file in files)
    with path.open("w") as file:
        for _ in range(documents):
            start = rng.randrange(len(text) - CONTEXT)
            length = min(CONTEXT, 2 + int(rng.lognormvariate(math.log(median), 1)))
            file.write(json.dumps({"text": text[start : start + length]}) + "\n")


def _trainer(_: Any, folder: Path, mode: str) -> float:
    """Batches of 8, four to a step. The first step is not timed, on either side."""
    import transformers

    os.chdir(folder)
    keep_freed_memory()
    data, counts, marks = language_data("documents", "train", **ARGUMENTS), [], []
    samples = [{"input_ids": [*data[i]["input_ids"].tolist(), int(data[i]["targets"][-1])]} for i in range(len(data))]

    def collate(chosen: list[dict]) -> dict:
        counts.append(sum(len(each["input_ids"]) - 1 for each in chosen))
        if mode == "flattened":
            return transformers.DataCollatorWithFlattening()(chosen)
        labels = [torch.tensor(each["input_ids"]) for each in chosen]
        labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": BATCH // 8, "num_train_epochs": 1}
    settings |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "logging_strategy": "no"}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA, use_cache=False))
    arguments = transformers.TrainingArguments("hf", **settings, **MODES[mode])
    trainer = transformers.Trainer(model, arguments, collate, samples, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return sum(counts[BATCH // 8 :]) / (marks[-1] - marks[0])


def against_trainer(folder: Path) -> Iterator[list]:
    write_corpus(folder / "a.jsonl", SAMPLES)
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    speeds = {name: [] for name in ("vbtrain", *MODES)}
    for _ in range(ROUNDS):
        shutil.rmtree(folder / "run", ignore_errors=True)
        Command("run", "config.yaml", "output=run", cwd=folder).wait()
        first, *_, last = rows(folder / "run")
        speeds["vbtrain"].append((last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"]))
        for mode in MODES:
            speeds[mode].append(on_ranks(_trainer, 1, folder, mode)[0])
    yield ["trainer", "tokens/s: median (range)", "vbtrain / this"]
    for name, found in speeds.items():
        ratio = statistics.median(speeds["vbtrain"]) / statistics.median(found)
        yield [name if name == "vbtrain" else f"Trainer, {name}", spread(found), f"{ratio:.2f}"]


def _tokenise(_: Any, folder: Path) -> float:
    from vbtrain.tasks.lm.tokenizer import load_tokenizer

    os.chdir(folder)
    load_tokenizer("bytes")
    started = time.perf_counter()
    language_data("documents", "train", **ARGUMENTS)
    return time.perf_counter() - started


def tokenising(folder: Path) -> Iterator[list]:
    yield ["corpus, MB", "seconds to tokenise", "the worker's own memory at step 10, MB"]
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    for documents in (50_000, 500_000):
        write_corpus(folder / "a.jsonl", documents)
        seconds, run = on_ranks(_tokenise, 1, folder)[0], folder / str(documents)
        command = Command("run", "config.yaml", f"output={run}", cwd=folder)
        wait_until(lambda run=run: last_step(run) >= 10, "step 10")
        memory = command.workers()[0].memory_info()
        command.kill()
        yield [
            f"{(folder / 'a.jsonl').stat().st_size / 1e6:.0f}",
            f"{seconds:.1f}",
            f"{(memory.rss - memory.shared) / 1e6:.0f}",
        ]
