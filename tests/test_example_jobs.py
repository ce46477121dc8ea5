"""The examples of real jobs take the same steps as sentence-transformers, trl or plain PyTorch.

Each trains by SGD, under which the change of the weights shows any error in the gradient's scale.
"""

import json
import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from lab.processes import ROOT, rows
from tests.support.sweeps import sweep

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
RATE = 0.01
PLAIN_STEPS = [f"optimizer={{name: sgd, lr: {RATE}}}", "lr={rule: constant}", "data.shuffle=false", "stop=2"]


def train(project, name, *overrides):
    project.vbtrain("run", EXAMPLES / name / "config.yaml", "output=run", *PLAIN_STEPS, *overrides)
    return [row["loss"] for row in rows(project / "run")]


def sgd_step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    model.zero_grad()
    return loss.item()


def assert_same_change(found, expected, initial):
    """Assert that the changes from the `initial` weights agree to a thousandth of their norm."""
    error = sum((found[name] - expected[name]).square().sum() for name in initial).sqrt()
    change = sum((expected[name] - initial[name]).square().sum() for name in initial).sqrt()
    assert error < 1e-3 * change


def copy_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def test_embeddings_against_sentence_transformers(project):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    task = runpy.run_path(str(EXAMPLES / "embeddings/task.py"))
    lines = [json.dumps({"query": query, "passage": passage}) for query, passage in task["python_methods"]()[:50]]
    project.write("\n".join(lines), "pairs.jsonl")
    no_dropout = "model.args.config_kwargs={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}"
    batches = "batch={steps: [[13, 1], [22, 1]], micro: 4}"
    losses = train(project, "embeddings", "workers=2", "data.args.path=pairs.jsonl", no_dropout, batches)

    model = task["model"]("sentence-transformers/all-MiniLM-L6-v2").eval()
    initial = copy_of(model)
    pairs = task["data"]("train", project / "pairs.jsonl")
    expected = []
    for batch in (pairs[:13], pairs[13:35]):
        features = [model.preprocess(list(texts)) for texts in zip(*batch, strict=True)]
        expected.append(sgd_step(model, MultipleNegativesRankingLoss(model)(features, None)))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert_same_change(load_file(project / "run/model.safetensors"), model.state_dict(), initial)


def test_a_repeated_passage_is_no_negative():
    rank_passages = runpy.run_path(str(EXAMPLES / "embeddings/task.py"))["rank_passages"]
    embeddings = torch.eye(2)[[0, 1, 0]]
    total, count, metrics = rank_passages(embeddings, embeddings, torch.tensor([7, 8, 7]))
    assert total < 1e-6 and metrics["accuracy"] == count == 3


@pytest.mark.parametrize("layers", sweep([2, 30], in_ci=[2]))
def test_dpo_against_trl(project, layers):
    """trl continues from vbtrain's first step, as an adapter starts at random. The example must turn dropout off."""
    from datasets import Dataset
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers, attention_dropout=0.2, dtype="float32")
    base.save_pretrained(project / "base")
    AutoTokenizer.from_pretrained(name).save_pretrained(project / "base")
    task = runpy.run_path(str(EXAMPLES / "dpo/task.py"))
    questions = [task["sum_question"](a, b) for a, b in ((1, 2), (3, 4), (5, 60), (700, 8), (9, 1), (20, 30))]
    project.write("\n".join(map(json.dumps, questions)), "pairs.jsonl")
    settings = ["data.args.path=pairs.jsonl", "batch={steps: [[2, 1], [3, 1]], micro: 2}", "checkpoint.keep_every=1"]
    losses = train(project, "dpo", f"model.args.pretrained={project / 'base'}", *settings)
    project.vbtrain("export", "run/checkpoints/step-00000001", "first")
    project.vbtrain("export", "run", "second")

    chats = [
        {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
        for row in questions[3:]
    ]
    model = AutoPeftModelForCausalLM.from_pretrained(project / "first", is_trainable=True, dtype="float32")
    for module in model.modules():  # trl turns off only nn.Dropout
        module.attention_dropout = 0.0
    initial = {key: weight for key, weight in copy_of(model).items() if "lora" in key}
    options = {"optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "max_steps": 1, "beta": task["BETA"]}
    options |= {"use_cpu": True, "bf16": False, "save_strategy": "no"}
    trainer = DPOTrainer(
        model,
        base,
        args=DPOConfig(str(project / "trl"), per_device_train_batch_size=3, report_to=[], **options),
        train_dataset=Dataset.from_list(chats),
        processing_class=AutoTokenizer.from_pretrained(name),
    )
    assert losses[1] == pytest.approx(trainer.train().training_loss, rel=1e-4)
    found = AutoPeftModelForCausalLM.from_pretrained(project / "second", dtype="float32")
    assert_same_change(copy_of(found), copy_of(model), initial)


def test_distillation_against_plain_pytorch(project):
    from transformers import AutoModelForCausalLM

    texts = [f"Batch number {number} has {'very ' * (number % 4)}many samples." for number in range(12)]
    project.write("\n".join(json.dumps({"text": text}) for text in texts), "texts.jsonl")
    data = ["data.args.path=texts.jsonl", "data.args.pattern='*'", "data.args.val_fraction=0.1"]
    no_dropout = [f"model.args.{key}_pdrop=0" for key in ("resid", "embd", "attn")]
    losses = train(project, "distillation", "batch={size: 3, micro: 2}", *data, *no_dropout)
    project.vbtrain("export", "run", "student")

    student = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    teacher = AutoModelForCausalLM.from_pretrained("openai-community/gpt2").requires_grad_(False)
    initial = copy_of(student)
    expected = []
    for step in (1, 2):
        samples = json.loads(project.vbtrain("show", "run", "--step", step, "--json").stdout)["samples"]
        inputs = [torch.tensor([sample["input_ids"]]) for sample in samples]
        targets = torch.tensor([target for sample in samples for target in sample["targets"]])
        logits = torch.cat([student(tokens).logits[0] for tokens in inputs])[targets >= 0]
        taught = torch.cat([teacher(tokens).logits[0] for tokens in inputs])[targets >= 0].div(2).softmax(1)
        divergence = cross_entropy(logits / 2, taught) - torch.special.entr(taught).sum(1).mean()
        expected.append(sgd_step(student, cross_entropy(logits, targets[targets >= 0]) / 2 + 2 * divergence))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert_same_change(copy_of(AutoModelForCausalLM.from_pretrained(project / "student")), copy_of(student), initial)


def test_grpo_against_plain_pytorch(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    train = runpy.run_path(str(EXAMPLES / "grpo/train.py"))["train"]
    script = train.__globals__
    sample_group = script["sample_group"]
    groups = []

    def record_group(*arguments):
        groups.append(sample_group(*arguments))
        return groups[-1]

    monkeypatch.setitem(script, "sample_group", record_group)
    monkeypatch.setattr(torch.optim, "AdamW", lambda parameters, **_: torch.optim.SGD(parameters, RATE))
    train(tmp_path, steps=2)

    model = AutoModelForCausalLM.from_pretrained(script["NAME"])
    initial = copy_of(model)
    for step_groups, decay in ((groups[-8:-4], 1), (groups[-4:], 0.5)):
        samples = [sample for group in step_groups for sample in group]
        terms = [advantage * model(ids[None], labels=labels[None]).loss for ids, labels, advantage, _ in samples]
        torch.stack(terms).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters(), RATE * decay * (len(samples) / 32) ** 0.5).step()
        model.zero_grad()
    assert_same_change(load_file(tmp_path / "model.safetensors"), copy_of(model), initial)
    for group in filter(None, groups):
        assert_close(sum(advantage for _, _, advantage, _ in group), torch.tensor(0.0))
