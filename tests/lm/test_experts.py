"""A mixture of experts is balanced over the whole batch, and computes in the precision of its run."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from lab.processes import on_ranks
from tests.lm.architectures import tiny_model
from tests.lm.in_process import set_up, task_of
from tests.support import oracle
from vbtrain import Engine, InputError, Trainer
from vbtrain.engine.losses import unpack
from vbtrain.tasks.lm.model import causal_lm
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.losses import language_loss

pytest.importorskip("transformers")

TRACE = [5, 1, 9, 2]


def data():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(2, 250, (20, 12), generator=generator)
    is_padding = torch.arange(12) >= torch.randint(2, 13, (20, 1), generator=generator)
    return TensorDataset(tokens, tokens.roll(-1, 1).masked_fill(is_padding, -100))


def own_loss(model, batch):
    tokens, targets = batch
    mean = model(input_ids=tokens, attention_mask=(targets != -100).long(), labels=targets, shift_labels=targets).loss
    return mean * len(tokens)


def train(group, changes, options):
    model = tiny_model("mixtral", router_aux_loss_coef=1.0, **changes)
    add_token_losses(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Engine(model, optimizer, TRACE, micro=2, rule="constant", group=group, **options) as engine:
        Trainer(engine, language_loss, data(), shuffle=False).fit()
    return oracle.weights(model)


@pytest.mark.parametrize("workers", [1, 3])
def test_mixtral_matches_its_own_loss_on_one_big_batch(workers):
    model = tiny_model("mixtral", router_aux_loss_coef=1.0).train()
    expected = oracle.plain(model, torch.optim.SGD(model.parameters(), 0.1), data(), TRACE, own_loss)
    assert_close(on_ranks(train, workers, {}, {})[0], expected, rtol=0, atol=2e-6)


def test_mixtral_with_dropout_and_jitter_has_the_same_bits_on_any_workers():
    changes = {"attention_dropout": 0.2, "router_jitter_noise": 0.1}
    assert torch.equal(*(on_ranks(train, workers, changes, {"exact": True})[0] for workers in (1, 2)))


class Products(TorchDispatchMode):
    """Collects the kinds of matrix product, each with its type."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__) in ("mm", "bmm", "_grouped_mm"):
            self.seen.add((name, args[1].dtype))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("overrides", "size", "grouped"),
    [
        ([], 32, True),
        (["model.lora.rank=2"], 32, True),
        (["model.args.config={experts_implementation: eager}"], 32, False),
        (["model.args.config={experts_implementation: batched_mm}"], 32, False),
        ([], 33, False),  # `grouped_mm` fails on rows that are not a multiple of 16 bytes
    ],
)
def test_experts_compute_in_bf16_with_the_kernel_that_was_chosen(tmp_path, overrides, size, grouped):
    every_expert = {"num_local_experts": 3, "num_experts_per_tok": 3}  # or rounding could send a token to another
    reference = tiny_model("mixtral", output_router_logits=False, intermediate_size=size, **every_expert)
    set_up(tmp_path, reference)
    model = task_of(tmp_path, "precision=bf16", *overrides).model
    reference.set_experts_implementation("eager")
    batch = data()[:]
    with torch.autocast("cpu", torch.bfloat16):
        with Products() as products:
            total, count, _ = unpack(language_loss(model, batch))
        expected = own_loss(reference, batch) / len(batch[0])
    assert (("_grouped_mm", torch.bfloat16) in products.seen) == grouped
    assert {dtype for _, dtype in products.seen} == {torch.bfloat16}
    assert_close(total / count, expected, rtol=1e-3, atol=0)
    (total / count + expected).backward()
    for name, parameter in model.named_parameters():
        if "experts" in name and "lora_B" in name:
            assert parameter.grad.any()
        elif "experts" in name and parameter.requires_grad and "lora" not in name:
            wanted = reference.get_parameter(name).grad
            assert (parameter.grad - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(
    ("name", "kernel", "cause"),
    [("llama", "eager", "has no experts"), ("mixtral", "fast", "not supported"), ("mixtral", "grouped_mm", "have 33")],
)
def test_a_kernel_for_experts_that_cannot_act_is_refused(tmp_path, name, kernel, cause):
    set_up(tmp_path, tiny_model(name, intermediate_size=33))
    with pytest.raises(InputError, match=cause):
        task_of(tmp_path, f"model.args.config={{experts_implementation: {kernel}}}")


def test_new_weights_take_a_kernel_for_experts_too():
    keys = {"model_type": "mixtral", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 8}
    model = causal_lm("bytes", False, config=keys | {"experts_implementation": "batched_mm"})
    with Products() as products:
        model(input_ids=data()[:1][0])
    assert "_grouped_mm" not in dict(products.seen)
