"""The shortcuts around a model's own forward pass: the chunked loss, packing, and the dry run."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.lm.architectures import tiny_model
from tests.lm.in_process import job_of, run, set_up, task_of, validation_loss
from vbtrain import InputError
from vbtrain.devices.base import Device
from vbtrain.engine.losses import unpack
from vbtrain.params.blocks import recompute
from vbtrain.run import plan as planning
from vbtrain.tasks.lm import head
from vbtrain.tasks.lm.model import check_fit
from vbtrain.tasks.lm.next_token import Method, add_token_losses
from vbtrain.tasks.lm.packed_attention import keep_documents_apart
from vbtrain.tasks.losses import language_loss

TOKENS = torch.randint(2, 250, (2, 12), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 0, 1, 2, 3, 4, 0, 1, 2, 3]])


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("name", "changes", "method"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.02}, Method(True, "balancing")),
        ("mixtral", {"output_router_logits": False}, Method(True, "none")),
        ("qwen3_moe", {"router_aux_loss_coef": 1e-9}, Method(True, "balancing")),
        ("granitemoe", {"logits_scaling": 4.0}, Method(False, "balancing")),
        ("jetmoe", {}, Method(False, "own")),
        ("bamba", {}, Method(False, "own")),  # it has a z-loss
        ("gemma2", {"final_logit_softcapping": 4096.0}, Method(False, "none")),  # too high for small logits to show
    ],
)
def test_the_loss_has_what_the_model_adds_and_padding_does_not_count(name, changes, method, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 257 * 5)
    model, reference = tiny_model(name, **changes), tiny_model(name, **changes)
    assert add_token_losses(model) == method
    recompute(model, [])
    mask = (torch.arange(12) < torch.tensor([[12], [5]])).long()
    targets = TOKENS.roll(-1, 1).masked_fill(mask == 0, -100)
    expected = reference(input_ids=TOKENS, attention_mask=mask, labels=targets, shift_labels=targets).loss
    total, count, _ = unpack(language_loss(model, {"input_ids": TOKENS, "targets": targets}))
    assert_close(total / count, expected)
    assert_close(gradients(model, total / count), gradients(reference, expected), rtol=1e-3, atol=1e-7)


def test_a_micro_batch_without_a_target_has_no_balancing_loss():
    add_token_losses(model := tiny_model("mixtral"))
    total, count, _ = unpack(language_loss(model, {"input_ids": TOKENS, "targets": torch.full_like(TOKENS, -100)}))
    assert total == 0 and count == 0


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(InputError, match="is_decoder: true"):
        add_token_losses(tiny_model("bert", is_decoder=False))


def separately(model):
    """The logits of each document of TOKENS on its own."""
    documents = TOKENS.flatten().tensor_split((POSITIONS.flatten() == 0).nonzero()[1:, 0])
    return torch.cat([model(input_ids=each[None]).logits[0] for each in documents]).view(2, 12, -1)


@pytest.fixture
def flash_kernels(monkeypatch):
    """Plain PyTorch in the place of flash attention's two functions. transformers' own code chooses between them."""
    from transformers import modeling_flash_attention_utils as flash

    def whole(query, key, value, **_):
        arguments = (each.transpose(-2, -3) for each in (query, key, value))
        return nn.functional.scaled_dot_product_attention(*arguments, is_causal=True).transpose(-2, -3)

    def varlen(query, key, value, cu_seqlens_q, max_seqlen_q, **_):
        lengths = cu_seqlens_q.diff().tolist()
        assert cu_seqlens_q.dtype == torch.int32 and max(lengths) <= max_seqlen_q
        return torch.cat(list(map(whole, query.split(lengths), key.split(lengths), value.split(lengths))))

    def options(max_seqlen_q=None, **_):
        return {"max_seqlen_q": max_seqlen_q}

    kernels = (whole, varlen, None, None, None), (options, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: kernels)


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash_attention_2"])
def test_packed_documents_stay_apart_under_each_attention(attention, flash_kernels):
    model = tiny_model("llama").eval()
    expected = separately(model)
    model.config._attn_implementation = attention
    assert not torch.allclose(model(input_ids=TOKENS, position_ids=POSITIONS).logits, expected, atol=1e-3)
    keep_documents_apart(model)
    assert_close(model(input_ids=TOKENS, position_ids=POSITIONS).logits, expected)
    assert_close(model.lm_head(model.model(TOKENS, position_ids=POSITIONS, use_cache=True)[0]), expected)
    assert model(input_ids=TOKENS, position_ids=torch.arange(12)[None]).to_tuple()[1] is not None  # its cache


def test_flash_attention_is_not_called_before_the_model_is_on_its_device():
    model = tiny_model("llama")
    model.config._attn_implementation = "flash_attention_2"  # which is not installed
    keep_documents_apart(model)
    assert add_token_losses(model).chunked and model.config._attn_implementation == "flash_attention_2"
    for precision, exact, cause in [("fp32", False, "16 bits"), ("bf16", True, "not deterministic")]:
        with pytest.raises(InputError, match=cause):
            check_fit(model, None, precision, exact)


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [("mamba2", torch.bfloat16, "attend across"), ("roberta", torch.float32, "pack: false")],
)
def test_a_model_that_cannot_be_packed_is_refused(name, dtype, cause):
    with pytest.raises(InputError, match=cause):
        keep_documents_apart(tiny_model(name).to(dtype))


TEACHERS = {}


def teachers_loss(model, batch):
    """The loss of a teacher that is no part of the model."""
    if "own" not in TEACHERS:
        TEACHERS["own"] = tiny_model("llama", initializer_range=0.5).requires_grad_(False)
    inputs = {"input_ids": batch["input_ids"], "position_ids": batch["position_ids"]}
    logits = TEACHERS["own"](**inputs).logits + 0 * model(**inputs).logits
    total = nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    return total, (batch["targets"] != -100).sum()


def without_positions(model, batch):
    return model(batch["input_ids"]).logits.sum(), 1


def with_a_mask(model, batch):
    ones = torch.ones_like(batch["input_ids"])
    return model(batch["input_ids"], position_ids=batch["position_ids"], attention_mask=ones).logits.sum(), 1


def test_packed_documents_stay_apart_under_the_users_own_loss(tmp_path):
    set_up(tmp_path, tiny_model("llama"))
    found = run(tmp_path, "data.args.pack=true", f"loss={__file__}:teachers_loss", "stop=1")["val_loss"]
    assert found == pytest.approx(validation_loss(tiny_model("llama", initializer_range=0.5)), rel=1e-5)
    for loss, cause in [("without_positions", "without `position_ids`"), ("with_a_mask", "with an `attention_mask`")]:
        with pytest.raises(InputError, match=cause):
            task_of(tmp_path, "data.args.pack=true", f"loss={__file__}:{loss}")


def always_raises(model, batch):
    model(input_ids=batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
    raise RuntimeError("This loss is broken.")


@pytest.mark.parametrize("largest", [0, 10**9], ids=["without weights", "with weights"])
@pytest.mark.parametrize("name", ["llama", "llama4_text", "mixtral"])
def test_a_dry_run_fails_with_a_loss_that_always_raises(tmp_path, monkeypatch, name, largest):
    monkeypatch.setattr(planning, "_MOST_PARAMETERS_LOADED", largest)
    set_up(tmp_path, tiny_model(name))
    settings = ["data.args.pack=true", "model.lora=true", "data.args.add_tokens=[<tool>]"]
    lines, _, _ = planning.plan(job_of(tmp_path, *settings), 1, 1, Device())
    assert "trained parameters of" in lines["model"]
    assert name != "llama" or "activations come on top" not in lines["memory"]
    with pytest.raises(RuntimeError, match="This loss is broken"):
        planning.plan(job_of(tmp_path, *settings, f"loss={__file__}:always_raises"), 1, 1, Device())
