"""`micro: auto` takes a share in as few passes as fit the memory, and a run keeps that choice."""

import copy
import json
import random
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from lab.processes import on_ranks, summary
from vbtrain import Adaptive, Callback, Engine, Swarm, Trainer
from vbtrain.checkpoint.manifest import read_manifest
from vbtrain.checkpoint.read import Reader
from vbtrain.data.plan import Planner
from vbtrain.devices.free_memory import free_in_cgroups
from vbtrain.options.engine import EngineOptions
from vbtrain.options.micro import MicroChoice
from vbtrain.schedule.plan import Position, RankAssignment
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.losses import cross_entropy, language_loss
from vbtrain.trainer.preflight import auto_micro
from vbtrain.trainer.preflight.footprint import AllocationRecorder, Footprint

MB = 1 << 20


def points(count=512, *shape):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, *shape, 4, generator=generator), torch.arange(count) % 3)


class Wide(nn.Module):
    """A small model whose activations take about `width` * 16 bytes for each position. It notes its passes."""

    passes = []  # noqa: RUF012

    def __init__(self, width=8, middle=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 4)
        self.middle = middle or nn.Identity()
        self.width = width
        type(self).passes = []

    def forward(self, inputs):
        self.passes.append((len(inputs), self.training))
        hidden = self.middle(self.first(inputs))
        hidden = (hidden[..., None] * torch.linspace(0, 1, self.width)).tanh().mean(-1)
        return hidden.mean(1) if hidden.dim() == 3 else hidden


class Started(Callback):
    def on_start(self, trainer):
        self.trial_passes = list(Wide.passes)
        Wide.passes.clear()


def fit(model, trace, data=None, loss=cross_entropy, val=None, trainer=None, **options):
    """Return the engine's choice, and the sizes of this worker's training passes."""
    with Engine(model, torch.optim.SGD(model.parameters(), 0.1), trace, rule="constant", **options) as engine:
        started = Started()
        Trainer(engine, loss, data or points(), val, callbacks=[started], **trainer or {}).fit()
        fit.trial_passes = started.trial_passes
        return engine.options.micro_choice, [size for size, training in Wide.passes if training]


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(auto_micro, "free_memory", lambda *_: size)


def contrast(model, batch):
    features = model(batch[0])
    return functional.cross_entropy(features @ features.T, torch.arange(len(features)), reduction="sum"), len(features)


def test_one_worker_with_enough_memory_is_a_plain_loop():
    model = Wide(middle=nn.BatchNorm1d(4))
    plain = copy.deepcopy(model)
    _, passes = fit(model, [40, 300, 7], loss=contrast, trainer={"shuffle": False})
    assert passes == [40, 300, 7]
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for rows in (slice(40), slice(40, 340), slice(340, 347)):
        total, count = contrast(plain, points()[rows])
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, [100]), ({"micro": 40}, [34, 33, 33]), ({"noise_scale": True}, [50, 50]), ({"exact": True}, [25] * 4)],
)
def test_the_cut_in_a_loop_of_ones_own(options, sizes):
    model = Wide()
    with Engine(model, torch.optim.SGD(model.parameters()), [100], **options) as engine:
        for step in engine.steps(points()):
            for batch in step:
                engine.backward(*cross_entropy(model, batch)[:2])
            engine.update()
    assert [size for size, _ in Wide.passes] == sizes


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_stream_is_measured_on_items_that_it_still_trains_on(loaders):
    streamed = Wide()
    _, passes = fit(streamed, [100] * 3, iter(list(points(250))), contrast, trainer={"loaders": loaders})
    listed = Wide()
    fit(listed, [100, 100, 50], points(250), contrast, trainer={"shuffle": False})
    assert [size for size in passes if size > 8] == [100, 100, 50]
    torch.testing.assert_close(streamed.state_dict(), listed.state_dict())


def test_exact_mode_makes_no_choice(free):
    free(0)
    assert fit(Wide(), [100], exact=True) == (None, [25] * 4)


@pytest.mark.parametrize("trace", [[4, 256], Adaptive(4, 256)])
def test_the_largest_batch_to_come_is_cut_to_fit_and_trials_stay_small(free, trace):
    free(16 * MB)
    choice, _ = fit(Wide(4096, nn.Dropout()), trace, stop=2)
    assert choice.reason == "memory" and 16 <= choice.size <= 64  # a sample holds three tensors of 64 kB at once
    assert max(size for size, _ in fit.trial_passes) <= 8


def test_no_trial_is_made_that_might_not_fit(free):
    free(MB // 2)
    choice, passes = fit(Wide(4096), [3], loss_per_micro=True)
    assert choice.size == 1 and passes == [1] * 3
    assert [size for size, training in fit.trial_passes if training] == [1]


class Ragged(list):
    def __init__(self, lengths, says_so):
        super().__init__((torch.ones(length, 4), 0) for length in lengths)
        self.lengths = np.array(lengths) if says_so else None


def pad(samples):
    return nn.utils.rnn.pad_sequence([inputs for inputs, _ in samples], True), torch.zeros(len(samples), dtype=int)


@pytest.mark.parametrize(
    ("lengths", "says_so", "trace"),
    [([1] * 499 + [64], True, [500]), ([1] * 499 + [64], True, ["500 tokens"]), ([8, 16] * 249 + [64], False, [499])],
)
def test_the_longest_sample_decides(free, lengths, says_so, trace):
    free(16 * MB)
    options = {"trainer": {"collate": pad}, "loss_per_micro": True}
    uniform, _ = fit(Wide(64, nn.Dropout()), [500], Ragged([64] * 500, False), **options)
    choice, _ = fit(Wide(64, nn.Dropout()), trace, Ragged(lengths, says_so), **options)
    assert uniform.size / 2 <= choice.size <= uniform.size < 100


def test_larger_validation_samples_get_smaller_passes(free):
    free(16 * MB)
    choice, passes = fit(Wide(64), [256], val=points(100, 256))
    assert passes == [256] and max(size for size, training in Wide.passes if not training) == choice.evaluation < 20


def random_collate(samples):
    return torch.utils.data.default_collate(random.sample(samples, len(samples)))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        self.seen += len(inputs) * self.training
        return inputs


@pytest.mark.parametrize(
    ("middle", "how", "is_cut"),
    [
        (None, {}, True),
        (nn.Dropout(), {}, False),
        (nn.BatchNorm1d(4), {}, False),
        (Counting(), {}, False),
        (None, {"loss": contrast}, False),
        (None, {"trainer": {"collate": random_collate}}, False),
    ],
)
def test_a_cut_for_speed_is_made_only_if_it_cannot_change_the_result(monkeypatch, free, middle, how, is_cut):
    free(1000 * MB)
    monkeypatch.setattr(auto_micro, "_FAST_BYTES", MB)
    monkeypatch.setattr(auto_micro, "_FAST_BYTES_PER_THREAD", 0)
    choice, passes = fit(Wide(1024, middle), [128], **how)
    assert (choice.reason == "speed") == (len(passes) > 1) == is_cut


def test_a_language_model_on_ragged_rows_gets_a_size_in_tokens():
    from transformers import LlamaConfig, LlamaForCausalLM

    def train(**options):
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
        )
        add_token_losses(model)
        data = Ragged([3, 40, 4, 5] * 8, True)
        data[:] = [torch.arange(length) % 9 for length in data.lengths]
        choice, _ = fit(model, [32], data, language_loss, trainer={"collate": pad_tokens}, **options)
        return choice, model.state_dict()

    choice, weights = train()
    assert (choice.size, choice.reason) == ("1280 tokens", "speed")
    torch.testing.assert_close(weights, train(micro=32)[1])


def pad_tokens(rows):
    pad = nn.utils.rnn.pad_sequence
    return {"input_ids": pad(rows, True), "labels": pad(rows, True, -100)}


def test_trials_leave_no_trace():
    def train(**options):
        model = Wide(middle=nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), Counting(), nn.Dropout().eval()))
        rng = np.random.default_rng(0)
        fit(
            model,
            [50, 50],
            loss=lambda model, batch: cross_entropy(model, (batch[0] + rng.random(), batch[1])),
            **options,
        )
        return model.state_dict(), [module.training for module in model.modules()], rng.random()

    torch.testing.assert_close(train(), train(micro=50), rtol=0, atol=0)


def test_a_resume_keeps_the_choice_while_it_fits(tmp_path, free, caplog):
    def launch(memory, steps):
        free(memory)
        trainer = {"output": tmp_path, "resume": True, "stop_after": steps}
        return fit(Wide(4096, nn.Dropout()), [256] * 4, trainer=trainer)

    first = launch(16 * MB, 1)
    assert launch(1000 * MB, 2) == first == launch(12 * MB, 3) and "differ" not in caplog.text
    assert launch(2 * MB, 4)[0].size < first[0].size and "no longer fit" in caplog.text


def test_a_checkpoint_from_before_auto_goes_on_with_its_size():
    checkpoints = list((Path(__file__).parents[1] / "fixtures").rglob("manifest.json"))
    assert checkpoints
    for path in checkpoints:
        state = Reader(read_manifest(path.parent)).state
        options = EngineOptions()
        options.adopt_micro(MicroChoice(**state["micro_choice"]))
        assert max(options.cut(100 * options.micro, 1, False)) == state["identity"]["micro"]


def unequal_memory(group, shards):
    auto_micro.free_memory = lambda *_: (1000 if group.rank else 16) * MB
    return fit(Wide(4096, nn.Dropout()), [256], group=group, model_shards=shards)


@pytest.mark.parametrize("shards", [1, "all"])
def test_workers_agree_on_what_the_poorest_can_hold(shards):
    first, second = on_ranks(unequal_memory, 2, shards)
    assert first == second and 8 <= first[0].size <= 64 and sum(first[1]) == 128


def test_a_swarm_keeps_the_default_and_a_peer_cuts_further_to_fit(free):
    free(4 * MB)
    choice, passes = fit(Wide(4096), [64], backend=Swarm("auto-micro"))
    assert choice.size == 32 and max(passes) <= 16 and sum(passes) == 64


def test_in_a_loop_of_ones_own_peers_get_one_pass_each_by_speed():
    planner = Planner(None, EngineOptions(), lambda: False)
    plans = [planner.deal(Position(), range(100), RankAssignment(rank, 2, speeds=(3, 1))) for rank in (0, 1)]
    assert [plan.local for plan in plans] == [[(0, range(75))], [(1, range(75, 100))]]


def under_a_real_limit(group):
    model = Wide(1 << 17, nn.Dropout())  # the whole batch would take 1.5 GB
    fit(Wide(), [2])  # so that the imports are done
    limit = psutil.Process().memory_info().vms + 400 * MB
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    choice, passes = fit(model, [256])
    return choice.size, passes


def test_a_real_limit_is_kept_without_a_retry():
    ((size, passes),) = on_ranks(under_a_real_limit, 1)
    assert 8 <= size <= 64 and sum(passes) == 256


def test_limits_of_cgroups(tmp_path):
    files = {
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 500\ninactive_file 200\n",
        "job/task/memory.max": "max",
        "job/task/memory.high": "900",
        "job/task/memory.current": "100",
        "job/task/memory.stat": "inactive_file 0\n",
        "memory/memory.limit_in_bytes": "600",  # version 1, in a container
        "memory/memory.usage_in_bytes": "300",
        "memory/memory.stat": "total_inactive_file 50\n",
        "self": "4:memory:/docker/abc\n1:cpu:/\n0::/job/task\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(free_in_cgroups(tmp_path, tmp_path / "self")) == [350, 500, 800]


def quadratic(inputs):
    return (inputs @ inputs.T).softmax(1)


@pytest.mark.parametrize(
    ("model", "shape", "then"),
    [
        (nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 300)), (300,), torch.sin),
        (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)), (3, 12, 12), torch.sin),
        (nn.TransformerEncoderLayer(24, 2, 48, batch_first=True), (8, 24), torch.sin),
        (nn.Linear(8, 8), (8,), quadratic),
    ],
)
def test_passes_on_two_and_three_samples_predict_one_on_many(model, shape, then):
    def record(samples):
        inputs = torch.randn(samples, *shape)
        with AllocationRecorder(samples) as recorder:
            torch.autograd.grad(then(model(inputs)).sum(), list(model.parameters()))
        return recorder

    real = Footprint(record(700), None).peak(700)
    assert 0.9 * real <= Footprint(record(3), record(2)).peak(700) <= 1.3 * real


def test_the_command_line_shows_records_and_keeps_the_choice(project):
    def recorded():
        return yaml.safe_load((project / "run/config.yaml").read_text())["batch"]["micro"]

    project.write({"model": "mlp", "data": "digits", "batch": 100, "stop": 5})
    assert "at most 100 (auto: " in " ".join(project.run("run", "--dry-run").stdout.split())
    assert "at most 100" in " ".join(project.run("run", "--stop-after", 1).stderr.split())
    assert recorded() == summary(project / "run")["micro"] == 100
    assert "differ" not in project.run("run", "--resume", "--stop-after", 2).stderr and recorded() == 100
    project.vbtrain("resume", "run", "batch=200", "--stop-after", 3)
    assert recorded() == 200
    project.vbtrain("resume", "run", "batch={size: 300, micro: 200}")
    assert recorded() == 200
    evaluated = json.loads(project.vbtrain("eval", "run", "--json").stdout)
    assert evaluated["val_loss"] == summary(project / "run")["val_loss"]
