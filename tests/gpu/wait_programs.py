"""The program that test_waits.py runs on a GPU. It counts how often the host waits in a step of 4 micro-batches."""

import json
import math
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from tests.lm.architectures import tiny_model
from tests.lm.in_process import job_of, set_up
from tests.support import oracle
from vbtrain import Callback, Engine, Trainer
from vbtrain.comm.group import find_group
from vbtrain.devices import device_for
from vbtrain.nested import map_tensors
from vbtrain.run.prepare_model import prepare_task

STEPS, BATCH = 6, 16
GROUP = find_group()


class WithBuffers(nn.Module):
    """A constant mask, a moving average, a counter, and a buffer that begins to change in silence in step 4."""

    def __init__(self):
        super().__init__()
        self.layers = oracle.network()
        self.register_buffer("mask", torch.tensor([0, 0, 0, -math.inf], dtype=torch.float64))
        self.register_buffer("average", torch.zeros(5, dtype=torch.float64))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("late", torch.zeros(5, dtype=torch.float64))
        self.is_late = lambda: False

    def forward(self, inputs):
        if self.training:
            self.average.lerp_(inputs.mean(0), 0.1)
            self.seen += len(inputs)
            if self.is_late():
                self.late.data.lerp_(inputs.mean(0), 0.1)
        return nn.functional.pad(self.layers(inputs), (0, 1)) + self.mask


def partly_trained():
    """One parameter is frozen, and one needs a gradient but is in no optimizer."""
    model = oracle.network()
    model[0].weight.requires_grad_(False)
    return model


def count_waits(engine, loss, data, output, **options):
    """Return the waits from the last but one step's plan to the last one's."""
    counts = {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        assign = engine.state.membership.assign

        def counting_assign():
            counts[engine.step] = sum("synchronizing" in str(each.message) for each in caught)
            return assign()

        engine.state.membership.assign = counting_assign
        torch.cuda.set_sync_debug_mode("warn")
        Trainer(engine, loss, data, output=output, checkpoint={"every": "1 hour"}, **options).fit()
        torch.cuda.set_sync_debug_mode(0)
    return counts[engine.step - 1] - counts[engine.step - 2]


def waits_of(name, make_model, **options):
    def make():
        model = make_model().cuda()
        parameters = list(model.parameters())
        return model, torch.optim.AdamW(parameters[2:] if make_model is partly_trained else parameters, 0.01)

    def loss(model, batch):
        return oracle.summed_loss(model, [each.cuda() for each in batch]), len(batch[0])

    model, optimizer = make()
    steps = STEPS + 2 * isinstance(model, WithBuffers)
    with Engine(model, optimizer, [BATCH] * steps, micro=4 // GROUP.size, rule="constant", **options) as engine:
        model.is_late = lambda: engine.step >= 3
        waits = count_waits(engine, loss, oracle.dataset(), name, shuffle=False)
    expected, optimizer = make()
    for step in range(steps):
        expected.is_late = lambda step=step: step >= 3
        optimizer.zero_grad()
        batch = oracle.dataset()[torch.arange(step * BATCH, (step + 1) * BATCH) % oracle.SIZE]
        (loss(expected, batch)[0] / BATCH).backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], options.get("clip_norm", math.inf))
        optimizer.step()
    assert_close(model.state_dict(), expected.state_dict())
    return waits


def waits_of_language_model(name, **options):
    folder = Path(f"language-{GROUP.rank}")
    folder.mkdir(exist_ok=True)
    set_up(folder.resolve(), tiny_model("llama"))
    job = job_of(folder.resolve(), "data.args.pack=true", "model.lora.rank=2")
    task = prepare_task(job.config, job.locations, device_for(torch.device("cuda", 0)))
    optimizer = torch.optim.AdamW([each for each in task.model.parameters() if each.requires_grad], 1e-3)
    with Engine(task.model, optimizer, [4] * STEPS, micro=1, clip_norm=1, **options) as engine:
        return count_waits(engine, task.loss, task.train, name)


class Shifted(torch.utils.data.Dataset):
    def __init__(self):
        self.samples, self.shift, self.reads = oracle.dataset(), 0, 0

    def __len__(self):
        return oracle.SIZE

    def __getitem__(self, index):
        self.reads += 1
        return self.samples[index][0] + self.shift, self.samples[index][1]


def check_prefetching():
    """The next batch is read before the update, unless a callback might change the data set after it."""

    class Meddle(Callback):
        def on_step_end(self, trainer, report):
            trainer.train.shift += report["step"] == 6
            if report["step"] == 3:  # as from torch.load(map_location="cpu")
                optimizer.load_state_dict(map_tensors(optimizer.state_dict(), torch.Tensor.cpu))

    for callbacks in ([], [Meddle()]):
        model, data, reads = oracle.network().cuda(), Shifted(), []
        optimizer = oracle.adamw(model)
        with Engine(model, optimizer, [4] * 8, rule="constant") as engine:
            if not callbacks:
                optimizer.register_step_pre_hook(lambda *_, data=data, reads=reads: reads.append(data.reads))
            Trainer(engine, "cross-entropy", data, shuffle=False, callbacks=callbacks).fit()
        assert callbacks or np.diff(reads)[-3:].tolist() == [4, 4, 0], reads
        expected = oracle.network()
        inputs, targets = oracle.dataset().tensors
        inputs[24:] += len(callbacks)
        weights = oracle.plain(expected, oracle.adamw(expected), TensorDataset(inputs, targets), [4] * 8)
        assert_close(oracle.weights(model).cpu(), weights)


def main():
    if GROUP.size == 1:
        check_prefetching()
    rules = {"seen": "sum", "average": "mean"}
    found = {
        "default": waits_of("default", oracle.network, clip_norm=0.1),
        "frozen": waits_of("frozen", partly_trained),
        "buffers": waits_of("buffers", WithBuffers, buffers=rules),
        "LoRA and causal-lm": waits_of_language_model("lora"),
        "exact": waits_of("exact", WithBuffers, buffers=rules, exact=True),
        "exact with clipping": waits_of("clipped", partly_trained, exact=True, clip_norm=0.1),
        "exact with causal-lm": waits_of_language_model("exact-lora", exact=True),
    }
    if GROUP.rank == 0:
        print(f"\nFound: {json.dumps(found)}")


if __name__ == "__main__":
    main()
