"""A small Llama on packed rows, against transformers' Trainer.

Both start from the same weights, and take the same rows in the same passes with the same optimizer, so they must reach
the same loss. The Trainer has fused AdamW, no cache, and an allocator that keeps freed memory, as vbtrain's does.
"""

import json
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from lab.bench.common import spread
from lab.bench.language import ARGUMENTS, LLAMA, ROUNDS, write_corpus
from lab.processes import Command, on_ranks, rows
from vbtrain import Callback
from vbtrain.devices.malloc import keep_freed_memory
from vbtrain.tasks.lm.data import language_data

STEPS, BATCH, MICRO, LR = 7, 4, 2, 1e-3
# The number of documents, and their median length. Packing puts the longest first, so the short ones are just enough
# for a run to take nearly all rows. Of the long ones it takes only those that fill a row, where both sides do the same.
CORPORA = {"short documents": (200, 90), "one document in a row": (200, 600)}
PACKED = ARGUMENTS | {"pack": True}
CONFIG = {
    "model": {"name": "causal-lm", "args": {"pretrained": "base"}},
    "data": {"name": "documents", "args": PACKED, "shuffle": False},
    "batch": {"size": BATCH, "micro": MICRO},
    "optimizer": {"name": "adamw", "lr": LR, "weight_decay": 0, "clip_norm": 1},
    "lr": {"schedule": "constant", "rule": "constant"},
    "callbacks": [{"name": f"{__file__}:Clock"}],
    "stop": STEPS,
    "threads": 1,
}


class Clock(Callback):
    """This notes the processor's time at the end of each step."""

    def __init__(self) -> None:
        self._marks: list[float] = []

    def on_step_end(self, *_: Any) -> None:
        self._marks.append(time.process_time())
        if len(self._marks) == STEPS:
            Path("marks.json").write_text(json.dumps(self._marks))


def _prepare(_: Any, folder: Path) -> int:
    """Save the initial weights. Return the number of tokens in all steps but the first, which is not timed."""
    import transformers

    os.chdir(folder)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**LLAMA, use_cache=False)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base")
    data = language_data("documents", "train", **PACKED)
    return int(data.lengths.take(np.arange(BATCH, STEPS * BATCH)).sum())


def _trainer(_: Any, folder: Path) -> tuple[float, float]:
    """Return the processor's seconds for all steps but the first, and the last step's loss."""
    import transformers

    os.chdir(folder)
    keep_freed_memory()
    transformers.logging.disable_progress_bar()
    data = language_data("documents", "train", **PACKED)
    marks = []

    def collate(indices: list[int]) -> dict:
        """transformers finds the documents' boundaries in `position_ids`."""
        batch = data.get_batch(np.array(indices), None)
        targets = batch.pop("targets")
        return batch | {"labels": targets, "shift_labels": targets}

    class TrainersClock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.process_time())

    arguments = transformers.TrainingArguments(
        "hf",
        per_device_train_batch_size=MICRO,
        gradient_accumulation_steps=BATCH // MICRO,
        max_steps=STEPS,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=LR,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        remove_unused_columns=False,
        use_cpu=True,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    trainer = transformers.Trainer(model, arguments, collate, list(range(len(data))), callbacks=[TrainersClock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return marks[-1] - marks[0], trainer.state.log_history[STEPS - 1]["loss"]


def _vbtrain(folder: Path, output: str) -> tuple[float, float]:
    Command("run", "config.yaml", f"output={output}", cwd=folder).wait()
    marks = json.loads((folder / "marks.json").read_text())
    return marks[-1] - marks[0], rows(folder / output)[-1]["loss"]


def against_trainer(folder: Path) -> Iterator[list]:
    yield ["rows", "tokens a CPU second: vbtrain", "Trainer", "vbtrain / Trainer", "last loss of each"]
    (folder / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    for name, (documents, median) in CORPORA.items():
        write_corpus(folder / "a.jsonl", documents, median)
        tokens = on_ranks(_prepare, 1, folder)[0]
        ours, theirs = [], []
        for number in range(ROUNDS):
            seconds, our_loss = _vbtrain(folder, f"run-{median}-{number}")
            ours.append(tokens / seconds)
            seconds, their_loss = on_ranks(_trainer, 1, folder)[0]
            theirs.append(tokens / seconds)
            if abs(our_loss - their_loss) > 1e-4 * their_loss:
                raise RuntimeError(f"vbtrain has reached a loss of {our_loss}, and the Trainer {their_loss}.")
        ratio = statistics.median(ours) / statistics.median(theirs)
        yield [name, spread(ours), spread(theirs), f"{ratio:.2f}", f"{our_loss:.5f}; {their_loss:.5f}"]
