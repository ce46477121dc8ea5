"""The shortcuts in attention, against transformers' own masks and kernels."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.lm.architectures import tiny_model
from tests.lm.in_process import run, set_up, task_of
from vbtrain.params.blocks import recompute
from vbtrain.tasks.lm import block_attention, trials
from vbtrain.tasks.lm.experts import autocast_experts
from vbtrain.tasks.lm.masks import build_masks_without_waiting
from vbtrain.tasks.lm.next_token import add_token_losses
from vbtrain.tasks.lm.packed_attention import keep_documents_apart, with_attention_arguments
from vbtrain.tasks.losses import language_loss

TOKENS = torch.randint(2, 250, (2, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setattr(block_attention, "_SHORTEST_BLOCK", 3)


class Pairs(TorchDispatchMode):
    """Counts the pairs of tokens that attention is given."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
            self.count += len(args[0]) * args[0].shape[2] * args[1].shape[2]
        return function(*args, **kwargs or {})


def prepared(model):
    build_masks_without_waiting(model, packed=True)
    keep_documents_apart(model)
    return model


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", {"sliding_window": 4}),
        ("llama4_text", {"attention_chunk_size": 4}),
        ("gpt2", {}),
    ],
)
def test_random_documents_get_transformers_result_from_fewer_pairs(name, changes):
    model, reference = prepared(tiny_model(name, **changes)), tiny_model(name, **changes)
    recompute(model, [])
    generator = torch.Generator().manual_seed(0)
    for share in (0.1, 0.5, 1, 0):
        places = torch.arange(24)
        positions = places - (places * (torch.rand(2, 24, generator=generator) < share)).cummax(1).values
        results, pairs = [], []
        for each in (model, reference):
            with Pairs() as counter:
                output = each(input_ids=TOKENS, position_ids=positions, labels=TOKENS, use_cache=False)
            gradients = torch.autograd.grad(output.loss, list(each.parameters()), materialize_grads=True)
            results.append((output.logits, gradients))
            pairs.append(counter.count)
        assert_close(*results)
        assert share == 0 or pairs[0] < 0.7 * pairs[1]


def test_a_mask_of_any_other_form_is_obeyed():
    model, reference = prepared(tiny_model("llama")), tiny_model("llama")
    noise = torch.rand(2, 1, 24, 24, generator=torch.Generator().manual_seed(0)) < 0.5
    same_block = torch.arange(24)[:, None] // 6 == torch.arange(24) // 6
    for mask in (noise, noise & same_block, same_block.expand_as(noise)):
        assert_close(*(each(input_ids=TOKENS, attention_mask=mask).logits for each in (model, reference)))


def test_an_sdpa_that_the_user_has_registered_stays(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    def own(*args, **options):
        return type(ALL_ATTENTION_FUNCTIONS)()["sdpa"](*args, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", own)
    prepared(tiny_model("llama"))
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is own


def test_transformers_is_left_as_it_was_after_an_error():
    from transformers import masking_utils

    before = masking_utils.find_packed_sequence_indices
    with pytest.raises(IndexError):
        prepared(tiny_model("llama"))(input_ids=TOKENS + 1000)
    assert masking_utils.find_packed_sequence_indices is before


@pytest.mark.slow
def test_a_pass_compiles_as_one_graph():
    model = tiny_model("mixtral", output_router_logits=False, num_hidden_layers=1)
    autocast_experts(model)
    add_token_losses(prepared(model))
    compiled = torch.compile(language_loss, backend="eager", fullgraph=True)
    for positions in ({}, {"position_ids": torch.arange(24).repeat(2, 1) % 7}):
        batch = {"input_ids": TOKENS, "targets": TOKENS} | positions
        with torch.autocast("cpu", torch.bfloat16):
            assert_close(compiled(model, batch)[0], language_loss(model, batch)[0], rtol=1e-3, atol=0)


def test_only_rows_that_learn_from_several_documents_keep_their_positions():
    positions = torch.tensor([[0, 1, 2, 3], [0, 1, 0, 1]])
    batch = {"targets": torch.tensor([[5, 5, 5, 5], [5, 5, -100, 5]]), "position_ids": positions}
    assert with_attention_arguments(batch, flash=False).keys() == batch.keys()
    assert with_attention_arguments(batch, flash=True)["cu_seq_lens_q"].tolist() == [0, 4, 6, 8]
    batch["targets"][1, 3] = -100
    assert with_attention_arguments(batch, flash=True).keys() == {"targets"}
    assert with_attention_arguments({"targets": positions[:1]}, flash=True)["cu_seq_lens_q"].tolist() == [0, 4]


def test_a_loss_of_ones_own_always_gets_positions(tmp_path):
    set_up(tmp_path, tiny_model("llama"))
    settings = ["data.args.pack=true", "data.args.context=2"]
    own = task_of(tmp_path, *settings, "loss=tests.lm.test_shortcuts:teachers_loss")
    assert "position_ids" in own.train.get_batch(np.arange(1), None)
    assert "position_ids" not in task_of(tmp_path, *settings).train.get_batch(np.arange(1), None)


@pytest.mark.parametrize("settings", [["data.args.pack=true", "batch.micro=2"], ["batch.micro=1"]])
def test_boundaries_from_the_host_train_as_a_mask_does(tmp_path, settings):
    set_up(tmp_path, tiny_model("llama"))
    settings = [*settings, "precision=bf16", "optimizer={name: sgd, lr: 0.5}"]
    flash = f"model.args.config={{attn_implementation: {trials._flash_stand_in()}}}"
    assert "cu_seq_lens_q" in task_of(tmp_path, flash, *settings).train.get_batch(np.arange(1), None)
    expected = run(tmp_path, *settings, output="masked")["val_loss"]
    assert run(tmp_path, flash, *settings)["val_loss"] == pytest.approx(expected, rel=1e-3)
