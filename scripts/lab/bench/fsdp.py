"""A Llama of 109 million parameters on 4 shards: memory and speed, against a hand-written FSDP2 loop."""

import os
import re
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml

from lab.bench.common import spread, start_gloo
from lab.bench.saving import peak_memory
from lab.processes import Command, on_ranks, rows, summary
from vbtrain.devices.malloc import keep_freed_memory

ROUNDS, WORKERS, STEPS = int(os.environ.get("ROUNDS", 3)), 4, 5
LLAMA = {"model_type": "llama", "num_hidden_layers": 15, "hidden_size": 768, "intermediate_size": 2048}
LLAMA |= {"num_attention_heads": 12, "num_key_value_heads": 12, "vocab_size": 2048}
CONFIG = {"model": {"name": "causal-lm", "args": {"config": LLAMA}, "shards": "all"}, "workers": WORKERS, "threads": 1}
CONFIG |= {"data": f"{__file__}:data", "batch": {"size": WORKERS, "micro": 1}, "optimizer": "adamw", "stop": STEPS}
CONFIG |= {"checkpoint": {"every": "1 hour"}}  # only the last save, since earlier ones take spare memory for a copy


def data(split: str) -> Any:
    """It is called before the model is made, and notes what the worker needs without one."""
    from transformers import AutoConfig, AutoModelForCausalLM

    import vbtrain.params.fsdp.weights  # noqa: F401

    with torch.device("meta"):
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA))
    if split == "train":
        Path(f"idle-{os.getpid()}").write_text(str(peak_memory()))
    tokens = torch.randint(2048, (64, 33), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(tokens[:, :-1], tokens[:, 1:]) if split == "train" else None


def by_hand(group: Any, folder: Path) -> tuple[float, int, int]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    os.chdir(folder)
    keep_freed_memory()
    start_gloo(group)
    dataset, idle, mesh = data("train"), peak_memory(), init_device_mesh("cpu", (group.size,))
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    optimizer, marks = torch.optim.AdamW(model.parameters(), fused=True), []
    for step in range(STEPS):
        inputs, targets = dataset[step * group.size + group.rank]
        torch.nn.functional.cross_entropy(model(inputs[None], use_cache=False).logits[0], targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        marks.append(time.perf_counter())
    return (marks[-1] - marks[0]) / (STEPS - 1), peak_memory() - idle, sum(each.numel() for each in model.parameters())


def _ours(folder: Path) -> tuple[float, int]:
    for path in folder.glob("idle-*"):
        path.unlink()
    shutil.rmtree(folder / "run", ignore_errors=True)
    Command("run", "config.yaml", "output=run", cwd=folder).wait(timeout=900)
    idle, logged = min(int(path.read_text()) for path in folder.glob("idle-*")), rows(folder / "run")
    return (logged[-1]["seconds"] - logged[0]["seconds"]) / (STEPS - 1), summary(folder / "run")[
        "peak_memory_bytes"
    ] - idle


def against_fsdp2(folder: Path) -> Iterator[list]:
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    plan = Command("run", "config.yaml", "--dry-run", cwd=folder).wait().stdout
    found = {"vbtrain, saving included": [], "FSDP2 by hand": []}
    for _ in range(ROUNDS):
        found["vbtrain, saving included"].append(_ours(folder))
        seconds, peaks, (parameters, *_) = zip(*on_ranks(by_hand, WORKERS, folder, timeout=900), strict=True)
        found["FSDP2 by hand"].append((max(seconds), max(peaks)))
    yield [f"{parameters:,} parameters", "seconds a step", "a worker's peak above idle, MB", "of the whole state"]
    for name, results in found.items():
        seconds, peaks = zip(*results, strict=True)
        peak = statistics.median(peaks)
        yield [name, spread(seconds, ".2f"), f"{peak / 1e6:.0f}", f"{peak / 16 / parameters:.0%}"]
    yield ["the dry run's estimate", "", re.search(r"([\d.]+ \w+)\s+on\s+4\s+shards", plan)[1], ""]
