"""The loss in chunks, against torch's cross-entropy of all logits at once."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lab.processes import on_ranks
from tests.lm.architectures import tiny_model
from tests.lm.test_experts import TRACE, data
from tests.params.test_fsdp import whole_weights
from vbtrain import Engine, Trainer
from vbtrain.options.model import Lora
from vbtrain.tasks.lm import head as heads
from vbtrain.tasks.lm.head import add_column_losses, token_losses
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.lora import add_lora, freeze_base
from vbtrain.tasks.losses import language_loss

VOCABULARY = 300


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(heads, "CHUNK_LOGITS", VOCABULARY * 4)


def linear_head(by_columns=True, bias=True):
    head = nn.Linear(16, VOCABULARY, bias=bias)
    if by_columns:
        add_column_losses(head)
    return head


@pytest.mark.parametrize("by_columns", [True, False], ids=["columns", "rows"])
@pytest.mark.parametrize("seed", range(6))
def test_weighted_losses_and_their_gradients_are_torchs(by_columns, seed):
    torch.manual_seed(seed)
    head = linear_head(by_columns, bias=seed % 2 == 0)
    head.weight.requires_grad_(seed % 3 != 1)
    hidden = (10 * torch.randn(3, 7 + seed, 16)).requires_grad_(seed % 3 != 2)
    logits = head(hidden)
    targets = torch.randint(VOCABULARY, hidden.shape[:2]).where(torch.rand(3, 1) < 0.5, logits.argmax(2))
    targets[:, :3] = torch.tensor([-100, 0, VOCABULARY - 1])
    expected = nn.functional.cross_entropy(logits.mT, targets, reduction="none")
    losses, correct = token_losses(head, hidden, targets, VOCABULARY, training=False)
    assert_close(losses, expected)
    assert correct.equal((logits.argmax(2) == targets).float())
    trained = [each for each in (hidden, *head.parameters()) if each.requires_grad]
    weights = torch.randn_like(expected)
    found, wanted = (torch.autograd.grad(each, trained, weights) for each in (losses, expected))
    assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("by_columns", [True, False], ids=["columns", "rows"])
def test_the_heads_gradient_is_summed_in_float32(by_columns, monkeypatch):
    monkeypatch.setattr(heads, "CHUNK_LOGITS", VOCABULARY * 64)
    torch.manual_seed(0)
    head = linear_head(by_columns, bias=False)
    hidden, targets = torch.randn(1, 8192, 16), torch.randint(VOCABULARY, (1, 8192))
    total = nn.functional.cross_entropy(head(hidden[0]), targets[0], reduction="sum")
    (exact,) = torch.autograd.grad(total, head.weight)
    with torch.autocast("cpu", torch.bfloat16):
        losses, _ = token_losses(head, hidden, targets, VOCABULARY, training=True)
    (found,) = torch.autograd.grad(losses.sum(), head.weight)
    assert (found - exact).norm() < 0.004 * exact.norm()  # a sum in bf16 is off by more than 0.01


@pytest.mark.parametrize("target", [-1, VOCABULARY])
def test_a_target_that_is_no_token_is_an_error(target):
    with pytest.raises(RuntimeError, match="out of bounds"):
        token_losses(linear_head(), torch.randn(1, 9, 16), torch.full((1, 9), target), VOCABULARY, training=True)


def test_a_bias_may_rule_out_a_whole_chunk():
    head, hidden, targets = linear_head(), torch.randn(1, 9, 16), torch.arange(9)[None]
    head.bias.data[128:] = -torch.inf
    expected = nn.functional.cross_entropy(head(hidden).mT, targets, reduction="none")
    assert_close(token_losses(head, hidden, targets, VOCABULARY, training=True)[0], expected)


def test_a_hook_on_the_head_gets_logits():
    head, hidden, targets = linear_head(), torch.randn(1, 9, 16), torch.arange(9)[None]
    head.register_forward_hook(lambda _, __, logits: logits.tanh())
    expected = nn.functional.cross_entropy(head(hidden).mT, targets, reduction="none")
    assert_close(token_losses(head, hidden, targets, VOCABULARY, training=True)[0], expected)


@pytest.mark.parametrize("tied", [True, False])
def test_rows_that_lora_trains_get_the_gradient_that_peft_gives_them(tied):
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    tokens = torch.arange(2, 26).view(2, 12)
    model, reference = (tiny_model("llama", tie_word_embeddings=tied) for _ in range(2))
    for each in (model, reference):
        freeze_base(each, Lora())
        add_lora(each, Lora(), 0, [3, 200], None, torch.float32)
    for layer in reference.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.__class__ = TrainableTokensLayer
    add_token_losses(model)
    assert model.lm_head.has_column_losses
    total, count, _ = language_loss(model, {"input_ids": tokens, "labels": tokens})
    (total / count).backward()
    reference(input_ids=tokens, labels=tokens).loss.backward()
    assert_close(*([parameter.grad for parameter in each.parameters()] for each in (model, reference)))


def train(group, options):
    heads.CHUNK_LOGITS = 257
    model = tiny_model("llama", tie_word_embeddings=False)
    add_token_losses(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = options | {"micro": 2, "rule": "constant", "exact": True, "precision": "bf16"}
    with Engine(model, optimizer, TRACE, group=group, **options) as engine:
        Trainer(engine, language_loss, data(), shuffle=False).fit()
        return whole_weights(engine)


@pytest.mark.slow
def test_the_same_bits_alone_and_with_the_head_as_a_sharded_unit():
    sharded = {"model_shards": 2, "model_units": ["LlamaDecoderLayer", "lm_head"]}
    assert on_ranks(train, 1, {})[0].equal(on_ranks(train, 2, sharded)[0])
