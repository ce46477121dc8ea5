"""How a sharded model's weights travel: in which type, how early, and with how many meetings of the workers."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.params.test_fsdp import whole_weights
from tests.support import oracle
from vbtrain import Engine, Trainer, UsageError

WIDTH, DEPTH = 33, 8  # an odd width leaves padding in the shards


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dense, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.has_penalty = False

    def forward(self, hidden):
        with torch.autocast(hidden.device.type, enabled=False):
            gate = self.router(hidden).sigmoid()
        penalty = self.dense.weight.square().mean() if self.has_penalty else 0
        return hidden + gate * self.dense(self.norm(hidden)).tanh() + penalty


class Deep(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(3, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.path = range(depth)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for index in self.path:
            hidden = self.blocks[index](hidden)
        return self.head(hidden)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9)


def data():
    return torch.utils.data.TensorDataset(*torch.randint(3, (2, 48), generator=torch.Generator().manual_seed(0)))


def run(engine, model, before_step=lambda number: None):
    """Train, and return for each attempt whether it committed, and the bytes and JSON gathers of its passes."""
    group, found = engine.state.group, []
    gathers, combine = [], group.host_comm.combine
    group.host_comm.combine = lambda *arguments: gathers.append(1) or combine(*arguments)
    for step in engine.steps(data(), shuffle=False):
        before_step(step.number)
        before = group.traffic.bytes, len(gathers)
        for batch in step:
            engine.backward(oracle.summed_loss(model, batch), len(batch[0]))
        counts = group.traffic.bytes - before[0], len(gathers) - before[1]
        found.append((engine.update().committed, *counts))
    return found


def in_16_bits(group, precision, device="cpu"):
    """From the fifth step on, only the second micro-batch uses a matrix in float32."""
    model = Deep().to(device)
    options = {"micro": 4, "exact": True, "precision": precision, "model_shards": group.size, "group": group}
    with Engine(model, sgd(model), [8] * 6, rule="constant", **options) as engine:

        def set_penalty(block, arguments):
            block.has_penalty = engine.step >= 4 and engine._attempt.current.key[-1] == 1

        model.blocks[3].register_forward_pre_hook(set_penalty)
        return run(engine, model), engine.state.fingerprint


def in_each_precision(group):
    return [in_16_bits(group.sibling(), precision) for precision in ("bf16", "fp16")]


def test_matrices_travel_in_16_bits_with_the_bits_of_one_worker():
    for (attempts, fingerprint), (alone, expected) in zip(
        on_ranks(in_each_precision, 2)[0], on_ranks(in_each_precision, 1)[0], strict=True
    ):
        assert fingerprint == expected
        assert [committed for committed, *_ in attempts[-4:]] == [True, False, True, True]
        assert len(attempts) == len(alone) + 1
        wide, narrow, with_penalty = attempts[0][1], attempts[-4][1], attempts[-1][1]
        saved = 2 * 17 * WIDTH * 2  # two bytes for each value of a matrix's shard, forward and backward
        assert wide - narrow == pytest.approx(DEPTH * saved, rel=0.02)
        assert with_penalty - narrow == pytest.approx(saved, rel=0.02)


def after_a_break(group):
    model = Deep(2)
    options = {"micro": 4, "exact": True, "precision": "bf16", "model_shards": group.size, "group": group}
    with Engine(model, sgd(model), [8] * 5, **options) as engine:
        steps = engine.steps(data())
        for step in steps:
            for batch in step:
                engine.backward(oracle.summed_loss(model, batch), len(batch[0]))
            if step.number == 4:
                break
            engine.update()
        steps.close()
        return model(torch.arange(3)).tolist()


def test_a_pass_after_leaving_a_step_has_the_whole_weights():
    assert on_ranks(after_a_break, 2)[0] == on_ranks(after_a_break, 1)[0]


def compiled(group):
    """A compiled layer within a unit, and then the whole loss."""
    found = []
    for whole in (False, True):
        model = Deep(2)
        if not whole:
            model.blocks[0].dense.compile()
            model.blocks[0].router.compile()
        options = {"micro": 4, "exact": True, "precision": "bf16", "model_shards": group.size, "group": group.sibling()}
        with (
            Engine(model, sgd(model), [8] * 5, **options) as engine,
            torch.compiler.set_stance(force_backend="aot_eager"),
        ):
            Trainer(engine, "cross-entropy", data(), shuffle=False, compile=whole).fit()
            found.append(engine.state.fingerprint)
    return found


@pytest.mark.slow
def test_a_compiled_pass_keeps_the_bits_of_one_worker():
    assert on_ranks(compiled, 2)[0] == on_ranks(compiled, 1)[0]


def meetings_and_order(group):
    model, events = Deep(), []
    with Engine(model, sgd(model), [8] * 4, micro=4, rule="constant", model_shards=2, group=group) as engine:
        comm = engine.state.weights.reducer.shard_comm
        start = comm.start_all_gather

        def record_gather(slices):
            events.append("start")
            wait = start(slices)
            return lambda: events.append("wait") or wait()

        comm.start_all_gather = record_gather
        for block in model.blocks:
            block.dense.register_forward_hook(lambda *_: events.append("compute"))
        attempts = run(engine, model, lambda _: events.clear())
        return [gathers for *_, gathers in attempts], events, whole_weights(engine)


def test_a_pass_that_repeats_meets_only_at_its_ends_and_gathers_ahead():
    gathers, events, weights = on_ranks(meetings_and_order, 2)[0]
    assert gathers[0] > 3 * DEPTH and gathers[2:] == [4, 4]
    assert events[4:][: 3 * (DEPTH - 1)] == ["start", "compute", "wait"] * (DEPTH - 1)
    model = Deep()
    assert_close(weights, oracle.plain(model, sgd(model), data(), [8] * 4))


PATHS = {4: [0, 1, 2], 8: [0, 1, 4, 3, 7], 12: [0, 1, 2, 3, 4, 5, 6, 7, 2]}


def changing_paths(group):
    model = Deep()
    with Engine(model, sgd(model), [4] * 13, rule="constant", model_shards=group.size, group=group) as engine:
        run(engine, model, lambda number: setattr(model, "path", PATHS.get(number, range(DEPTH))))
        return whole_weights(engine)


@pytest.mark.slow
def test_all_workers_may_leave_the_promised_path_together():
    assert_close(on_ranks(changing_paths, 3)[0], on_ranks(changing_paths, 1)[0])


def straying(group):
    def attempt(paths):
        model = Deep()
        with pytest.raises(UsageError) as caught:
            engine = Engine(model, sgd(model), [8] * 5, micro=4, model_shards=2, group=group.sibling())
            run(engine, model, lambda number: setattr(model, "path", paths[group.rank] if number == 4 else model.path))
        return str(caught.value), engine.step

    whole = range(DEPTH)
    return [
        attempt(paths) for paths in ([whole, [0, 1, 5]], [whole, [0]], [[0, 1, 7], [0, 1, 2, 7]], [whole, [*whole, 0]])
    ]


def test_a_worker_that_leaves_it_alone_stops_all_before_the_step_commits():
    for said, step in itertools.chain(*on_ranks(straying, 2)):
        assert "in the same order" in said and "blocks." in said and step == 3


def short_of_memory(group, device="cpu"):
    """The last worker runs out of memory in a promised forward pass, and later in a backward pass."""
    model, failures = Deep().to(device), {3: "forward", 6: "backward"}

    def fail(kind):
        if group.rank == group.size - 1 and failures.get(engine.step) == kind:
            del failures[engine.step]
            raise torch.OutOfMemoryError

    def watch(_, __, output):
        assert output.isfinite().all()
        fail("forward")
        if output.requires_grad:
            output.register_hook(lambda _: fail("backward"))

    model.blocks[4].dense.register_forward_hook(watch)
    options = {"micro": 4, "rule": "constant", "clip_norm": 0.1, "model_shards": 2, "group": group}
    with Engine(model, sgd(model), [16] * 8, **options) as engine:
        engine.state.weights._lockstep._spare.new_empty = no_memory
        Trainer(engine, "cross-entropy", data(), shuffle=False).fit()
        return whole_weights(engine), failures


def no_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_a_worker_without_memory_keeps_its_promises_and_the_step_is_redone(workers):
    found = on_ranks(short_of_memory, workers)
    model = Deep()
    assert_close(found[0][0], oracle.plain(model, sgd(model), data(), [16] * 8, clip=0.1))
    assert not found[-1][1]
