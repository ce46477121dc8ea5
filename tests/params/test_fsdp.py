"""A sharded model against plain PyTorch on one big batch, and against one worker's bits."""

import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

from lab import workload
from lab.processes import last_step, on_ranks, rows, summary, wait_until
from tests.lm.test_data import TEXTS, write_rows
from tests.lm.test_models import LLAMA
from tests.support import oracle
from vbtrain import EMA, Engine, InputError, Trainer, UsageError
from vbtrain.params.fsdp.recycler import Recycler

TRACE = [5, 1, 12, 2, 9]


def llama():
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA, vocab_size=11, tie_word_embeddings=True))
    model.model.layers[0].unused = nn.Linear(3, 1)
    return model.double()


def tokens():
    return torch.utils.data.TensorDataset(torch.randint(11, (20, 7), generator=torch.Generator().manual_seed(0)))


def next_token_loss(model, batch):
    logits = model(batch[0][:, :-1], use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[0][:, 1:].flatten(), reduction="sum") / 6


def whole_weights(engine):
    found = [engine.state.weights.full_tensor(each) for each in engine.model.parameters()]
    return None if engine.rank else torch.cat([each.detach().flatten() for each in found])


def sharded_llama(group, shards):
    model = llama()
    options = {"micro": 2, "rule": "constant", "clip_norm": 0.5, "model_shards": shards, "group": group}
    with Engine(model, oracle.adamw(model), TRACE, **options) as engine:
        oracle.train(engine, model, tokens(), next_token_loss)
        return whole_weights(engine)


@pytest.mark.parametrize(("workers", "shards"), [(1, "all"), (2, 2), (3, "all"), (4, 2)])
def test_a_tiny_llama_trains_as_in_plain_pytorch(workers, shards):
    model = llama()
    expected = oracle.plain(model, oracle.adamw(model), tokens(), TRACE, next_token_loss, clip=0.5)
    assert_close(on_ranks(sharded_llama, workers, shards)[0], expected, rtol=0, atol=2e-5)  # its norms are float32


VARIANTS = [
    *({"rule": rule} for rule in oracle.RULES),
    *({"precision": "bf16", "state_dtype": "bf16"}, {"precision": "fp16"}, {"keep_fp32": ["bias"]}),
]


def exact_runs(group, shards, folder):
    """With dropout, BatchNorm, uneven shards, evaluation and a moving average."""
    found = []
    for number, options in enumerate(VARIANTS):
        torch.manual_seed(0)
        model = workload.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9) if "linear" in str(options) else oracle.adamw(model)
        options = options | {"micro": 4, "exact": True, "clip_norm": 0.5, "model_shards": shards}
        with Engine(model, optimizer, [21, 4, 2, 37, 9], group=group.sibling(), **options) as engine:
            data = workload.data("train"), workload.data("val")
            trainer = Trainer(engine, workload.loss, *data, folder / str(number), callbacks=[EMA("20 samples")])
            found.append([trainer.fit()[key] for key in ("weights_sha256", "val_loss", "val_ema_loss")])
            found.append(engine.state.fingerprint)
    return found


@pytest.mark.slow
def test_every_rule_and_precision_has_the_bits_of_one_worker(tmp_path):
    assert on_ranks(exact_runs, 3, "all", tmp_path / "3")[0] == on_ranks(exact_runs, 1, 1, tmp_path / "1")[0]
    assert (tmp_path / "3/0/ema.safetensors").read_bytes() == (tmp_path / "1/0/ema.safetensors").read_bytes()


class Greedy(torch.autograd.Function):
    """The second worker has no memory for more than two samples, in one of the passes."""

    @staticmethod
    def forward(context, values, fails):
        context.fails = fails if len(values) > 2 else None
        if context.fails == "forward":
            raise torch.OutOfMemoryError
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        if context.fails:
            raise torch.OutOfMemoryError
        return gradient, None


def short_of_memory(group, fails):
    model = oracle.network()
    model[1].register_forward_hook(lambda _, __, output: Greedy.apply(output, fails if group.rank == 1 else None))
    with Engine(
        model, oracle.sgd(model), oracle.TRACE, micro=6, rule="constant", model_shards=3, group=group
    ) as engine:
        Trainer(engine, "cross-entropy", oracle.dataset(), shuffle=False).fit()
        return whole_weights(engine)


@pytest.mark.parametrize("fails", ["forward", "backward"])
def test_one_worker_runs_out_of_memory_and_nobody_hangs(fails):
    model = oracle.network()
    expected = oracle.plain(model, oracle.sgd(model), oracle.dataset(), oracle.TRACE)
    assert_close(on_ranks(short_of_memory, 3, fails)[0], expected)


def refused(group):
    def attempt(model, make_optimizer=oracle.adamw, between=lambda: None, loss=oracle.summed_loss):
        with pytest.raises((InputError, UsageError)) as caught:
            engine = Engine(model, make_optimizer(model), [8, 8], model_shards=2, group=group.sibling())
            oracle.train(engine, model, oracle.dataset(), loss, until=1)
            between()
            oracle.train(engine, model, oracle.dataset(), loss)
        return str(caught.value)

    frozen, edited = oracle.network(), oracle.network()
    edited[0].forward = lambda inputs: nn.functional.linear(inputs, edited[0].weight.detach().mul_(0.9), edited[0].bias)

    class Skips(nn.Sequential):
        def forward(self, inputs):
            return self[2](self[1](self[0](inputs)) if group.rank else inputs.new_zeros(len(inputs), 300))

    return [
        attempt(oracle.network(), lambda model: torch.optim.Adafactor(model.parameters())),
        attempt(frozen, between=lambda: frozen[0].bias.requires_grad_(False)),
        attempt(edited),
        attempt(Skips(*oracle.network())),
        attempt(oracle.network(), loss=lambda model, batch: oracle.summed_loss(model, batch) + model[0].bias.sum()),
        attempt(oracle.network(), loss=lambda model, batch: model(batch[0][None]).mul_(2).sum()),
    ]


def test_what_sharding_cannot_follow_is_refused():
    wanted = (
        "needs whole tensors",
        "'0.bias' was replaced, frozen",
        "writes to a parameter",
        "in the same order",
        "only a shard",
        "is changed in place",
    )
    assert [text in said for text, said in zip(wanted, on_ranks(refused, 2)[0], strict=True)] == [True] * 6


def write_language_project(project):
    write_rows(project / "a.jsonl", [{"text": text} for text in TEXTS])
    arguments = {"path": "a.jsonl", "tokenizer": "bytes", "context": 32, "val_fraction": 0.1, "cache": "."}
    config = {
        "model": {"name": "causal-lm", "args": {"config": LLAMA}},
        "data": {"name": "documents", "args": arguments},
    }
    config |= {
        "batch": {"size": "100 tokens", "micro": "40 tokens"},
        "stop": 12,
        "exact": True,
        "checkpoint": {"every": 2},
    }
    project.write(config | {"optimizer": {"name": "adamw", "lr": 0.01, "clip_norm": 0.1}})


@pytest.fixture
def language(project):
    write_language_project(project)
    return project


def test_one_hash_from_four_shards_through_a_kill_to_three_and_to_one(language):
    language.run("one")
    command = language.start("run", "config.yaml", "output=run", "workers=4", "model.shards=4", "model.recompute=true")
    wait_until(lambda: last_step(language / "run") >= 3, "a step")
    command.kill()
    language.vbtrain("resume", "run", "workers=3", "--stop-after", min(11, last_step(language / "run") + 2))
    language.vbtrain("resume", "run", "workers=1", "model.shards=1")
    assert summary(language / "run")["weights_sha256"] == summary(language / "one")["weights_sha256"]
    assert [row["fingerprint"] for row in rows(language / "run")] == [
        row["fingerprint"] for row in rows(language / "one")
    ]


def test_a_convolutional_model_keeps_its_bits_on_one_worker_and_in_an_audit(project):
    """Left to itself, one worker would choose channels_last, which rounds differently."""
    project.write({"model": {"name": "cnn", "shards": 2}, "data": "digits", "batch": 64, "stop": 4, "exact": True})
    project.run("one", "model.shards=1", "model.channels_last=false")
    project.run("run", "workers=2", "--stop-after", 2)
    assert "will differ" not in project.vbtrain("resume", "run", "workers=1", "model.shards=1").stderr
    assert summary(project / "run")["weights_sha256"] == summary(project / "one")["weights_sha256"]
    assert "Steps 1 to 4 are as logged" in project.vbtrain("audit", "run").stdout


def test_lora_on_a_mapped_16_bit_file_and_exported(language):
    from vbtrain.tasks.lm.model import causal_lm

    save_file(
        {n: each.bfloat16() for n, each in causal_lm("bytes", False, config=LLAMA).state_dict().items()}, language / "w"
    )
    settings = ["model.weights=w", "precision=bf16", "model.frozen_dtype=bf16", "stop=3"]
    settings += ["model.lora.modules_to_save=[lm_head]"]
    assert "on 2 shards" in language.run("two", *settings, "workers=2", "model.shards=all", "--dry-run").stdout
    language.run("one", *settings)
    assert "Warning" not in language.run("two", *settings, "workers=2", "model.shards=all").stderr
    assert (language / "one/model.safetensors").read_bytes() == (language / "two/model.safetensors").read_bytes()
    language.vbtrain("export", "two", "merged", "--merge")
    assert load_file(language / "merged/model.safetensors").keys() == load_file(language / "w").keys()


@pytest.mark.parametrize(
    ("setting", "message"), [("loss=own.py:loss", "only a shard"), ("callbacks=[own.py:Peek]", "has not")]
)
def test_a_pass_around_the_model_or_on_one_worker_is_explained(project, setting, message):
    code = """
        import torch, vbtrain
        def model():
            return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
        def loss(model, batch):
            return model.forward(batch[0]).sum(), 1
        class Peek(vbtrain.Callback):
            def on_step_end(self, trainer, report):
                if trainer.engine.rank == 0:
                    trainer.engine.model(torch.zeros(1, 64))
    """
    project.write(textwrap.dedent(code), "own.py")
    project.write(
        {"model": {"name": "own.py:model", "shards": 2}, "data": "digits", "batch": 8, "workers": 2, "stop": 3}
    )
    assert message in project.run("run", setting, status=2).stderr


def compiled(group):
    model = oracle.network()
    with (
        Engine(model, oracle.sgd(model), [12, 7], micro=6, rule="constant", model_shards=2, group=group) as engine,
        torch.compiler.set_stance(force_backend="aot_eager"),
    ):
        return Trainer(engine, "cross-entropy", oracle.dataset(), oracle.dataset(), shuffle=False, compile=True).fit()


@pytest.mark.slow
def test_compile():
    model = oracle.network()
    oracle.plain(model, oracle.sgd(model), oracle.dataset(), [12, 7])
    expected = oracle.summed_loss(model, oracle.dataset().tensors).item() / oracle.SIZE
    assert on_ranks(compiled, 2)[0]["val_loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["sync=gossip", "exact=false", "lr.rule=root"], "cannot shard the model"),
        (["sync=dht"], "cannot shard the model"),
        (["optimizer.shards=2"], "Remove `optimizer.shards`"),
        (["workers=3"], "do not divide 3 workers"),
        (["model.channels_last=true"], "model.channels_last: FSDP"),
    ],
)
def test_refusals(hard, settings, message):
    assert message in hard.run("run", "workers=2", "model.shards=2", *settings, status=2).stderr


def test_a_torch_that_is_too_old_is_refused(monkeypatch):
    from vbtrain.params.fsdp import wrap

    monkeypatch.delattr(wrap.FSDPModule, "reset_iter_state")
    with pytest.raises(InputError, match="Upgrade torch"):
        wrap.require_fsdp()


def test_a_buffer_is_used_again_only_when_its_last_view_has_gone():
    buffers, like = Recycler(), {"dtype": torch.float32, "device": torch.device("cpu")}
    view = buffers.allocate((4, 8), **like)[1:].fill_(1)
    address = view.untyped_storage().data_ptr()
    other = buffers.allocate((32,), **like).zero_()
    assert view.eq(1).all() and other.data_ptr() != address
    del view
    assert buffers.allocate((16,), **like).data_ptr() == address
