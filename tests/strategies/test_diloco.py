"""DiLoCo against golden values and plain PyTorch, on real processes."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from lab import workload
from lab.chaos import churn_diloco
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.support import oracle
from vbtrain import AllReduce, Engine, UsageError
from vbtrain.strategies.diloco.wire import decode, encode


def golden(group):
    model = nn.ParameterList([torch.zeros(1, dtype=torch.float64)])
    backend = AllReduce(diloco={"every": 2, "replicas": 2, "outer_lr": 1, "outer_momentum": 0.7})
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    with Engine(model, optimizer, [3, 1, 5, 4], rule="constant", backend=backend, group=group) as engine:
        for step in engine.steps(TensorDataset(torch.arange(1.0, 20).double()), shuffle=False):
            for (centres,) in step:
                engine.backward(((model[0] - centres) ** 2 / 2).sum(), len(centres))
            engine.update()
            found.append(model[0].item())
    return found


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_golden_values(workers):
    assert on_ranks(golden, workers) == [pytest.approx([0, 0.809625, 0.809625, 3.80558973611])] * workers


def rounded(values, bits):
    if bits == 32:
        return values
    rows, largest = values.view(-1, 64), 2 ** (bits - 1) - 1
    scales = (rows.abs().amax(1, keepdim=True) / largest).float()
    return ((rows / scales).nan_to_num().round() * scales).flatten()


def net():
    """Its 512 weights fill whole rows, in the order of the flat buffer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 64, bias=False), nn.Tanh(), nn.Linear(64, 3, bias=False)).double()


TRACE = [12, 7, 2, 13, 40, 3, 24, 9, 9, 30, 5]


def by_hand(after, every, bits=32, fragments=1, delay=0, replicas=3):
    model, data = net(), oracle.dataset()
    optimizer, batches = oracle.adamw(model), list(oracle.batches(data, TRACE))

    def step(model, optimizer, batch, size):
        optimizer.param_groups[0]["lr"] = 0.01 * (size / TRACE[0]) ** 0.5
        optimizer.zero_grad()
        (oracle.summed_loss(model, batch) / len(batch[0])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    for batch in batches[:after]:
        step(model, optimizer, batch, len(batch[0]))
    pairs, shared = [copy.deepcopy((model, optimizer)) for _ in range(replicas)], oracle.weights(model)
    momentum, errors, counts = (
        torch.zeros(512).double(),
        torch.zeros(replicas, 512).double(),
        torch.zeros(fragments, replicas),
    )
    spans, flying = torch.arange(512).chunk(fragments), []

    def land(now):
        for _, span, change, sent in [each for each in flying if each[0] <= now]:
            flying.pop(0)
            momentum[span] = 0.7 * momentum[span] + change
            shared[span] -= 0.9 * (change + 0.7 * momentum[span])
            for (replica, _), before in zip(pairs, sent, strict=True):
                values = oracle.weights(replica)
                values[span] += shared[span] - before
                nn.utils.vector_to_parameters(values, replica.parameters())

    for number, batch in enumerate(batches[after:], 1):
        for index, part in enumerate(zip(*(each.tensor_split(replicas) for each in batch), strict=True)):
            if len(part[0]):
                step(*pairs[index], part, len(batch[0]))
                counts[:, index] += len(part[0])
        last = number == len(TRACE) - after
        land(999 if last else number)
        for fragment, span in enumerate(spans):
            if last or number % every == fragment * every // fragments:
                sent, weights = (
                    torch.stack([oracle.weights(each)[span] for each, _ in pairs]),
                    counts[fragment].double(),
                )
                owed = errors[:, span] + shared[span] - sent
                messages = torch.stack([rounded(each, bits) for each in owed])
                errors[:, span] = torch.where(weights[:, None] > 0, owed - messages, errors[:, span])
                flying.append((number + delay, span, weights @ messages / weights.sum(), sent))
                counts[fragment] = 0
                land(999 if last else number)
    return shared


def with_engine(group, options, folder, exact):
    for until in (6, None):  # a resume in the middle of a round
        model, backend = net(), AllReduce(diloco={"replicas": 3, "outer_lr": 0.9} | options)
        settings = {"micro": 4, "clip_norm": 0.5, "exact": exact, "backend": backend, "group": group.sibling()}
        with Engine(model, oracle.adamw(model), TRACE, **settings) as engine:
            if not until:
                engine.load(folder)
            oracle.train(engine, model, oracle.dataset(), until=until)
            engine.save(folder)
    return oracle.weights(model)


@pytest.mark.parametrize(
    ("workers", "exact", "options"),
    [
        (3, False, {"after": 2, "every": 3}),
        (2, True, {"after": 0, "every": 4, "bits": 4}),
        (3, False, {"after": 1, "every": 4, "bits": 8, "fragments": 2, "delay": 3}),
        (1, False, {"after": 3, "every": 2, "bits": 16, "fragments": 2, "delay": 0}),
    ],
)
def test_as_replicas_in_plain_pytorch(tmp_path, workers, exact, options):
    for found in on_ranks(with_engine, workers, options, tmp_path / "saved", exact):
        assert_close(found, by_hand(**options), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_a_message_has_that_many_bits(bits):
    values = torch.cat([torch.randn(640, generator=torch.Generator().manual_seed(bits)), torch.zeros(64)])
    message = encode(values, bits)
    assert message.numel() == 704 * bits // 8 + 44 * (bits < 32)
    assert_close(decode(message, bits, torch.float32), rounded(values, bits))


def test_an_edit_between_steps_is_refused():
    model = net()
    with Engine(model, oracle.adamw(model), TRACE, backend=AllReduce(diloco={"after": 1})) as engine:
        oracle.train(engine, model, oracle.dataset(), until=3)
        model[0].weight.data.mul_(0.5)
        with pytest.raises(UsageError, match="would undo the change"):
            oracle.train(engine, model, oracle.dataset())


@pytest.mark.slow
def test_one_hash_on_one_two_and_four_workers_with_kills(project):
    diloco = {"every": 4, "bits": 4, "fragments": 2}
    project.write(
        workload.config(40)
        | {"sync": {"diloco": diloco}, "callbacks": [{"name": "ema", "args": {"half_life": "99 samples"}}]}
    )
    project.run("one", "sync.diloco.replicas=4")
    (project / "slow").write_text("0.01")
    for workers, step in ((4, 1), (2, 11), (4, 22), (1, 29)):  # the first launch's workers are written down
        command = project.start("run", "config.yaml", "output=run", "--resume", f"workers={workers}")
        wait_until(lambda step=step: last_step(project / "run") >= step, f"step {step}")
        command.kill()
    project.vbtrain("resume", "run", "workers=2")
    for name in ("model.safetensors", "ema.safetensors"):
        assert (project / "run" / name).read_bytes() == (project / "one" / name).read_bytes()
    assert [row["loss"] for row in rows(project / "run")] == [row["loss"] for row in rows(project / "one")]
    project.vbtrain("resume", "run", "stop=43")
    said = project.vbtrain("resume", "run", "stop=46", "sync.diloco.outer_lr=0.7", "sync.diloco.bits=8").stderr
    assert "diloco.bits is 4 in the checkpoint and 8 now" in said
    project.vbtrain("audit", "run")


def test_one_replica_hands_its_optimizer_over_when_diloco_is_turned_off(tmp_path):
    """Without an outer step of its own, one replica is plain training."""

    def train(model, diloco, until, state=None):
        with Engine(model, oracle.adamw(model), TRACE, rule="constant", backend=AllReduce(diloco=diloco)) as engine:
            if state:
                engine.load(state)
            oracle.train(engine, model, oracle.dataset(), until=until)
            engine.save(tmp_path / str(until))

    train(net(), {"after": 2, "every": 4, "outer_momentum": 0}, 6)
    train(model := net(), None, None, tmp_path / "6")
    plain = net()
    assert_close(oracle.weights(model), oracle.plain(plain, oracle.adamw(plain), oracle.dataset(), TRACE))


def test_turning_it_off_is_refused_in_mid_round_and_can_be_audited(project):
    project.write(workload.config(40) | {"sync": {"diloco": {"every": 4, "after": 2}}})
    assert "2 replica(s)" in project.run("run", "workers=2", "--stop-after", 8).stderr
    assert "those of step 6" in project.vbtrain("eval", "run").stderr
    assert "`diloco: false`" in project.vbtrain("resume", "run", "model.shards=all", status=2).stderr
    for change in ("sync.diloco=false", "sync.diloco.bits=8"):
        assert "steps 7 to 8 would be lost" in project.vbtrain("resume", "run", change, status=2).stderr
    project.vbtrain("resume", "run", "--stop-after", 10)
    project.vbtrain("resume", "run", "sync.diloco=false", "model.shards=all", "--stop-after", 11)
    project.vbtrain("resume", "run", "sync.diloco={every: 2, after: 12}", "model.shards=1", "--stop-after", 15)
    assert "Steps 1 to 15 are as logged" in project.vbtrain("audit", "run").stdout


def test_early_stopping_waits_for_a_round(project):
    project.write({"model": "mlp", "data": "digits", "batch": 64, "stop": 20, "eval": {"every": 2}})
    project.run("run", "sync.diloco={every: 10, after: 0}", "callbacks=[early-stop]", "optimizer.lr=0.1")
    assert summary(project / "run")["status"] == "finished"
    assert project.run("late", "sync.diloco.after=99").stderr.count("took no local step") == 1


def test_the_dry_run_shows_the_bytes_that_a_round_sends(project):
    project.write({"model": "mlp", "data": "digits", "batch": 64, "workers": 4, "stop": 20})
    for bits in (32, 4):
        setting = f"sync.diloco={{every: 10, after: 0, bits: {bits}}}"
        said = project.run(bits, setting, "--dry-run").stdout.partition("bytes per round")[2]
        project.run(bits, setting)
        assert summary(project / str(bits))["bytes_sent"] == pytest.approx(
            2 * int(said.split()[0].replace(",", "")), rel=0.25
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["sync.backend=dht"], "`exact` in a swarm"),
        (["precision=fp16"], "cannot have fp16"),
        (["optimizer.shards=all"], "cannot shard"),
        (["optimizer.name=adafactor", "lr.rule=root"], "its own state of Adafactor"),
        (["sync.diloco.delay=999"], "`delay` must be below"),
    ],
)
def test_refusals(hard, settings, message):
    assert message in hard.run("run", "sync.diloco=true", *settings, status=2).stderr


@pytest.mark.slow
def test_a_swarm_goes_on_through_joins_and_kills(project):
    assert churn_diloco(project.path, events=3, seed=0)["lost_samples"] > 0
