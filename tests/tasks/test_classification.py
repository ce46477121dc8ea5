"""The default loss against PyTorch's and transformers' own, for each form of labels."""

import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from vbtrain import Engine, InputError, Trainer
from vbtrain.tasks.losses import cross_entropy


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        ((9, 1), (9, 1)),
        ((9, 1), (9,)),
        ((9,), (9,)),
        ((2, 1, 3, 4), (2, 1, 3, 4)),
        ((2, 1, 3, 4), (2, 3, 4)),
        ((2, 5, 1), (2, 5)),
    ],
)
def test_one_output_is_the_logit_of_class_1(logits, labels, dtype):
    torch.manual_seed(0)
    logits = torch.randn(logits)
    labels = (torch.rand(labels) < 0.5).to(dtype)
    total, count, metrics = cross_entropy(nn.Identity(), (logits, labels))
    assert_close(total, binary_cross_entropy_with_logits(logits.flatten(), labels.flatten().float(), reduction="sum"))
    assert (count, metrics["accuracy"]) == (labels.numel(), ((logits.flatten() > 0) == labels.flatten()).sum())


def test_one_output_learns_and_reports_its_true_accuracy():
    torch.manual_seed(0)
    points = torch.randn(200, 2)
    labels = (points[:, :1] + torch.randn(200, 1) > 0).float()
    data = torch.utils.data.TensorDataset(points, labels)
    model = nn.Linear(2, 1)
    with Engine(model, torch.optim.SGD(model.parameters(), 0.5), 50, stop=20) as engine:
        summary = Trainer(engine, cross_entropy, data, data).fit()
    assert 0.7 < summary["val_accuracy"] == pytest.approx(((model(points) > 0) == labels).float().mean().item())
    assert summary["val_loss"] == pytest.approx(binary_cross_entropy_with_logits(model(points), labels).item())


@pytest.mark.parametrize(
    ("outputs", "labels", "message"),
    [
        (1, [[0.5], [3.2]], "labels from 0 to 1"),
        (4, [0.5, 3.2], "have fractions"),
        (3, [[1.0, 1, 0], [0, 0, 1]], "several labels"),
        (2, [[-1.0, 2], [0, 1]], "negative"),
    ],
)
def test_labels_of_other_tasks_are_refused(outputs, labels, message):
    with pytest.raises(InputError, match=message):
        cross_entropy(nn.Identity(), (torch.zeros(2, outputs), torch.tensor(labels)))


def test_a_dictionary_for_a_plain_module():
    model = nn.Linear(3, 4)
    inputs = torch.randn(5, 3)
    labels = torch.randint(4, (5,))
    assert_close(cross_entropy(model, {"input": inputs, "label": labels}), cross_entropy(model, (inputs, labels)))


def from_transformers(name, **settings):
    import transformers

    kind = getattr(transformers, name)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    sizes |= {"num_key_value_heads": 2, "d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0}
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes | settings)).eval()


TOKENS = torch.randint(3, 20, (6, 7), generator=torch.Generator().manual_seed(0))
MASKED = TOKENS.masked_fill(TOKENS < 11, -100)


@pytest.mark.parametrize(
    ("name", "settings", "labels"),
    [
        ("BertForSequenceClassification", {"num_labels": 3}, TOKENS[:, 0] % 3),
        ("BertForSequenceClassification", {"num_labels": 1}, TOKENS[:, 0] / 3),
        ("BertForSequenceClassification", {"num_labels": 7}, (TOKENS % 2).float()),
        ("BertForTokenClassification", {"num_labels": 20}, MASKED),
        ("BertForMaskedLM", {}, MASKED),
        ("LlamaForCausalLM", {}, MASKED),
        ("T5ForConditionalGeneration", {"num_decoder_layers": 1}, MASKED),
    ],
)
def test_parts_of_a_transformers_batch_add_up_to_the_models_own_loss(name, settings, labels):
    from transformers import BatchEncoding

    model = from_transformers(name, **settings)
    parts = [BatchEncoding({"input_ids": TOKENS[rows], "labels": labels[rows]}) for rows in (slice(1), slice(1, 6))]
    totals, counts, _ = zip(*(cross_entropy(model, part) for part in parts), strict=True)
    assert_close(sum(totals) / sum(counts), model(input_ids=TOKENS, labels=labels).loss)


def test_a_model_that_adds_to_its_loss_is_refused():
    model = from_transformers("MixtralForCausalLM", output_router_logits=True)
    with pytest.raises(InputError, match="own loss is not the mean cross-entropy"):
        cross_entropy(model, {"input_ids": TOKENS, "labels": TOKENS})
