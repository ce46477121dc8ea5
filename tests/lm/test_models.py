"""causal-lm against transformers and peft themselves."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lab.processes import ROOT, last_step, rows, summary, wait_until
from tests.lm.test_data import SMOL, TEXTS, documents, write_rows
from vbtrain import InputError
from vbtrain.config.schema import Optimizer
from vbtrain.params.blocks import find_blocks, recompute
from vbtrain.run.optimizers import build_optimizers
from vbtrain.tasks.lm import head, next_token
from vbtrain.tasks.lm import model as lm
from vbtrain.tasks.lm.packed_attention import keep_documents_apart
from vbtrain.tasks.losses import language_loss

TINY = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
LLAMA = TINY | {"model_type": "llama", "num_key_value_heads": 2}


def built(config, data=None):
    torch.manual_seed(0)
    model = lm.causal_lm("bytes", False, config=config)
    if data and data.packed:
        keep_documents_apart(model)
    next_token.add_token_losses(model)
    return model


def gradient(model, total):
    return torch.cat([each.flatten() for each in torch.autograd.grad(total, list(model.parameters()))])


@pytest.mark.parametrize(
    "config",
    [
        LLAMA,
        {
            "model_type": "gpt2",
            "n_layer": 2,
            "n_embd": 32,
            "n_head": 2,
            "resid_pdrop": 0,
            "embd_pdrop": 0,
            "attn_pdrop": 0,
        },
        LLAMA | {"model_type": "gemma2", "head_dim": 16},  # it caps its logits
    ],
)
def test_packed_recomputed_and_in_chunks_the_loss_is_transformers_own(tmp_path, monkeypatch, config):
    path = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS[:20]])
    loose, packed = documents(path), documents(path, pack=True)
    model, theirs = built(config, packed), 0
    for sample in map(loose.__getitem__, range(len(loose))):
        tokens = torch.tensor([[*sample["input_ids"], sample["targets"][-1]]])
        theirs += model(input_ids=tokens, labels=tokens).loss * len(sample["targets"])
    expected = theirs, gradient(model, theirs)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 257 * 50)
    recompute(model, [])
    for data in (loose, packed):
        total, _, _ = language_loss(model, data.get_batch(torch.arange(len(data)).numpy(), None))
        assert_close((total, gradient(model, total)), expected, rtol=1e-4, atol=1e-3)


def test_a_model_that_would_mix_packed_documents_is_refused(tmp_path):
    packed = documents(write_rows(tmp_path / "a.jsonl", [{"text": "abc"}]), pack=True)
    with pytest.raises(InputError, match="across packed documents"):
        built({"model_type": "mamba", "hidden_size": 16, "num_hidden_layers": 1}, packed)


def test_recomputing_moves_batch_norm_once():
    def stepped(again):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()) for _ in range(2)))
        assert list(find_blocks(model)) == ["0", "1"] and list(find_blocks(model, ["Linear"])) == ["0.0", "1.0"]
        if again:
            recompute(model, [])
        return gradient(model, model(torch.randn(5, 3)).square().sum()), model.state_dict()

    assert_close(stepped(True), stepped(False), rtol=0, atol=0)


def test_muon_takes_the_hidden_matrices_and_adamw_the_rest():
    model = built(LLAMA)
    (muon, adamw), _ = build_optimizers(Optimizer(name="muon", lr=0.02, betas=[0.8, 0.9]), model, "root")
    names = {id(each): name for name, each in model.named_parameters()}
    assert {names[id(each)] for each in muon.param_groups[0]["params"]} == {n for n in names.values() if "proj" in n}
    assert (type(muon), type(adamw), len(adamw.param_groups[0]["params"])) == (torch.optim.Muon, torch.optim.AdamW, 7)
    assert (adamw.param_groups[0]["lr"], adamw.param_groups[0]["betas"]) == (0.02, (0.8, 0.9))


@pytest.fixture
def pretrained(project):
    """A folder as a hub has it, and a config that trains on from there."""
    from vbtrain.tasks.lm.tokenizer import load_tokenizer

    built(LLAMA).save_pretrained(project / "base")
    load_tokenizer("bytes").save_pretrained(project / "base")
    write_rows(project / "a.jsonl", [{"text": text} for text in TEXTS])
    config = {
        "model": {"name": "causal-lm", "args": {"pretrained": "base"}},
        "batch": {"size": 6, "micro": "64 tokens"},
    }
    config["data"] = {"name": "documents", "args": {"path": "a.jsonl", "context": 32, "val_fraction": 0, "cache": "."}}
    project.write(config | {"stop": 8, "optimizer": {"name": "adamw", "lr": 0.01, "weight_decay": 0, "clip_norm": 1}})
    return project


def test_the_losses_of_transformers_trainer_and_an_export(pretrained):
    import transformers

    pretrained.run("run", "data.shuffle=false", "lr.schedule=constant", "workers=2")
    pretrained.vbtrain("export", "run", "out")
    data = documents(pretrained / "a.jsonl")
    tokens = [[*data[index]["input_ids"], data[index]["targets"][-1]] for index in range(48)]

    def collate(texts):
        labels = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return range(48)

    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "max_steps": 8, "logging_steps": 1}
    settings |= {"learning_rate": 0.01, "lr_scheduler_type": "constant", "save_strategy": "no", "use_cpu": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained / "base")
    trainer = InOrder(model, transformers.TrainingArguments(pretrained / "hf", **settings), collate, tokens)
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history[:8]]
    assert [row["loss"] for row in rows(pretrained / "run")] == pytest.approx(theirs, rel=1e-4)
    exported = transformers.AutoModelForCausalLM.from_pretrained(pretrained / "out")
    assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=2e-3)
    assert transformers.AutoTokenizer.from_pretrained(pretrained / "out").eos_token == "<|endoftext|>"


def test_lora_saves_the_adapter_alone_merges_and_notices_another_base(pretrained):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    settings = ["model.lora.rank=2", "model.recompute=true", "precision=bf16", "model.frozen_dtype=bf16"]
    pretrained.run("run", *settings, "--stop-after", 4)
    pretrained.vbtrain("resume", "run")
    manifest = json.loads((pretrained / "run/checkpoints/step-00000008/manifest.json").read_text())
    saved = [*load_file(pretrained / "run/model.safetensors"), *(n for n in manifest["tensors"] if "model/" in n)]
    assert len(saved) == 56 and all("lora_" in name for name in saved)
    pretrained.vbtrain("export", "run", "adapter")
    pretrained.vbtrain("export", "run", "merged", "--merge")
    base, merged = (AutoModelForCausalLM.from_pretrained(pretrained / name) for name in ("base", "merged"))
    tokens = torch.arange(20)[None]
    before, after = base(tokens).logits, PeftModel.from_pretrained(base, pretrained / "adapter")(tokens).logits
    assert (after - merged(tokens).logits).norm() < 0.02 * (after - before).norm()
    other = built(LLAMA)
    other.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1
    other.save_pretrained(pretrained / "base")
    assert "up_proj.base_layer.weight' is no longer" in pretrained.vbtrain("resume", "run", "stop=9", status=2).stderr


def test_an_adapter_on_a_tied_head_merges_into_the_head_alone(pretrained):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = built(LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True})
    base.save_pretrained(pretrained / "base")
    assert len(AutoTokenizer.from_pretrained(pretrained / "base")) == 257
    said = pretrained.run("run", "model.lora.targets=[lm_head]", "batch.size=20 tokens").stderr
    assert said.count("more tokens than the batch") == 1 and "ensure_weight_tying" not in said
    pretrained.vbtrain("export", "run", "merged", "--merge")
    merged = AutoModelForCausalLM.from_pretrained(pretrained / "merged")
    down, up = (each for _, each in sorted(load_file(pretrained / "run/model.safetensors").items()))
    assert_close(merged.model.embed_tokens.weight, base.lm_head.weight)
    assert_close(merged.lm_head.weight, base.lm_head.weight + 2 * up @ down)
    assert len({each.stat().st_mode for each in (pretrained / "merged").iterdir()}) == 1


def classifier(folder):
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(folder)


def translator(folder):
    from transformers import AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM.from_pretrained(folder)


def pairs(split):
    tokens = torch.randint(1, 11, (16, 5), generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(tokens, tokens[:, :1] % 2)


def own_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[1].contiguous()).loss * len(batch[0]), len(batch[0])


def adapt(project, function, base):
    base.save_pretrained(project / "base")
    model = {"name": f"{__file__}:{function}", "args": {"folder": str(project / "base")}, "lora": {"rank": 2}}
    config = {"model": model, "data": f"{__file__}:pairs", "loss": f"{__file__}:own_loss"}
    project.write(config | {"batch": 8, "stop": 6, "optimizer": {"name": "adamw", "lr": 0.05}})


def assert_loads_as_trained(kind, project, export):
    with torch.no_grad():
        total, count = own_loss(kind.from_pretrained(project / export).eval(), pairs("val").tensors)
    assert total / count == pytest.approx(summary(project / "run")["val_loss"], rel=1e-5)


def test_a_new_head_is_trained_whole_and_goes_with_the_adapter(project):
    import peft
    import transformers

    settings = transformers.DistilBertConfig(vocab_size=11, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    adapt(project, "classifier", transformers.DistilBertModel(settings))
    project.run("run", "workers=2")
    assert {"classifier.weight", "pre_classifier.bias"} < load_file(project / "run/model.safetensors").keys()
    assert "names no tokenizer" in project.vbtrain("export", "run", "adapter").stderr
    project.vbtrain("export", "run", "merged", "--merge")
    assert_loads_as_trained(peft.AutoPeftModel, project, "adapter")
    assert_loads_as_trained(peft.AutoPeftModelForSequenceClassification, project, "adapter")
    assert_loads_as_trained(transformers.AutoModelForSequenceClassification, project, "merged")
    frozen = ["model.lora={targets: [q_lin], modules_to_save: []}", "optimizer.groups=[{match: classifier, lr: 1}]"]
    assert project.run("frozen", *frozen).stderr.count("is all frozen") == 1
    assert "drawn at random" in project.vbtrain("export", "frozen", "nothing", status=2).stderr


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_of_t5_with_its_tied_embeddings(project):
    import peft
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    settings = transformers.T5Config(vocab_size=11, decoder_start_token_id=0, **sizes)
    adapt(project, "translator", transformers.T5ForConditionalGeneration(settings))
    project.run("run", "model.lora.modules_to_save=[lm_head]")
    project.vbtrain("export", "run", "adapter")
    assert_loads_as_trained(peft.AutoPeftModelForSeq2SeqLM, project, "adapter")


def killed_and_resumed(project, config, settings, step):
    """The hashes of one worker, and of three that are killed after `step`."""
    settings = [*settings, "data.args.cache=.", "checkpoint.every=1"]
    project.vbtrain("run", config, "output=one", "workers=1", *settings)
    command = project.start("run", config, "output=three", "workers=3", *settings)
    wait_until(lambda: last_step(project / "three") >= step, "a step")
    command.kill()
    project.vbtrain("resume", "three", "workers=2")
    return {summary(project / name)["weights_sha256"] for name in ("one", "three")}


@pytest.mark.slow
def test_the_llama_config(project):
    short = ["stop=20k tokens", "lr.warmup=2k tokens", "lr.decay=5k tokens", "data.args.val_fraction=0.06"]
    assert len(killed_and_resumed(project, ROOT / "configs/llama.yaml", short, 3)) == 1
    assert max(summary(project / "one")[f"val_loss_{name}"] for name in ("code", "prose")) < 4.5


@pytest.mark.slow
def test_the_chat_config_on_two_of_its_layers(project):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    short = ["model.args.config={num_hidden_layers: 2}", "stop=250 tokens"]
    assert len(killed_and_resumed(project, ROOT / "configs/chat-lora.yaml", short, 2)) == 1
    project.vbtrain("export", "one", "adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(project / "adapter", num_hidden_layers=2)
    prompt = AutoTokenizer.from_pretrained(project / "adapter")("Write 7", return_tensors="pt")
    assert model.peft_config["default"].base_model_name_or_path == SMOL
    assert model.generate(**prompt, min_new_tokens=3, max_new_tokens=3).shape[1] == prompt["input_ids"].shape[1] + 3
