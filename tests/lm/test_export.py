"""From a base model to a chat model, and what an export holds."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lab.processes import summary
from tests.lm.architectures import tiny_model
from tests.lm.in_process import export, run, set_up, task_of, validation_loss, write_rows
from vbtrain import InputError
from vbtrain.run import export as exporting
from vbtrain.run import export_settings
from vbtrain.tasks.lm.tokenizer import load_tokenizer

TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role[0] }}{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)
QUESTION = [{"role": "user", "content": "Hi"}]


def set_up_chats(folder, base, **arguments):
    data = {"name": "chat", "args": {"path": "chats.jsonl", "val_path": "chats.jsonl", "context": 32, "cache": "."}}
    data["args"] |= {"tokenizer": "bytes", "chat_template": "chat.jinja", "add_tokens": ["<turn>", "<end>"]} | arguments
    set_up(folder, base, data=data, batch=2)
    write_rows(folder / "chats.jsonl", [{"messages": [*QUESTION, {"role": "assistant", "content": "Yo"}]}] * 4)
    (folder / "chat.jinja").write_text(TEMPLATE)


def answer(model, folder, **options):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=10, **options)[0, prompt["input_ids"].shape[1] :])


@pytest.mark.parametrize(("lora", "tied"), [(False, False), (True, False), (True, True)])
def test_a_base_model_learns_added_tokens_and_stops(tmp_path, lora, tied):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

    set_up_chats(tmp_path, base := tiny_model("llama", tie_word_embeddings=tied, initializer_range=0.2))
    run(tmp_path, f"model.lora={lora}", "stop=30")
    folder = export(tmp_path, "whole", merge=lora)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert answer(model, folder) == "Yo<end>"
    assert (model.generation_config.eos_token_id, model.config.eos_token_id) == ([258, 256], 258)
    assert AutoTokenizer.from_pretrained(folder).eos_token == "<end>" and model.config.tie_word_embeddings == tied
    for layer in ("model.embed_tokens", "lm_head"):
        before, after = base.get_submodule(layer).weight, model.get_submodule(layer).weight
        assert after[:257].equal(before) == lora and (after[257] - before.mean(0)).norm() > 0.01
    if lora:
        adapted = AutoPeftModelForCausalLM.from_pretrained(folder := export(tmp_path, "adapter"))
        tokens = torch.arange(250, 259)[None]
        assert_close(adapted(tokens).logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
        assert answer(adapted, folder, generation_config=GenerationConfig.from_pretrained(folder)) == "Yo<end>"


def test_added_tokens_give_the_same_bits_sharded_and_resumed(project):
    set_up_chats(project.path, tiny_model("llama", tie_word_embeddings=True, num_hidden_layers=2))
    settings = ["model.lora.use_dora=true", "exact=true", "batch.micro=1", "precision=bf16", "model.frozen_dtype=bf16"]
    result = run(project.path, *settings)
    project.run("sharded", *settings, "workers=2", "model.shards=all", "--stop-after", 1)
    project.vbtrain("resume", "sharded", "workers=1", "model.shards=1")
    assert summary(project / "sharded")["weights_sha256"] == result["weights_sha256"]


def test_first_weights_may_lack_the_added_tokens_and_frozen_embeddings_are_refused(tmp_path):
    set_up_chats(tmp_path, tiny_model("llama"))
    expected = task_of(tmp_path).model.state_dict()
    assert_close(task_of(tmp_path, f"model.weights={tmp_path}/base/model.safetensors").model.state_dict(), expected)
    with pytest.raises(InputError, match="could not be learnt"):
        task_of(tmp_path, "model.freeze=[embed_tokens]")


@pytest.mark.parametrize("untrained", [True, False])
def test_lora_trains_the_tokens_of_a_base_models_own_template_if_they_are_untrained(tmp_path, untrained):
    from transformers import AutoTokenizer

    base = tiny_model("llama", vocab_size=259)
    if untrained:
        base.lm_head.weight.data[258] = base.lm_head.weight.data[257]
    set_up_chats(tmp_path, base, tokenizer=str(tmp_path / "base"), chat_template=None, add_tokens=None)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<turn>", "<end>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "base")
    model = task_of(tmp_path, "model.lora=true").model
    shapes = [each.shape for name, each in model.named_parameters() if each.requires_grad and "tokens" in name]
    assert shapes == [(2, 32)] * 2 * untrained


def pretrained(folder, token=None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.config.loaded_with = {"token": token}
    return model


def own_loss(model, batch):
    logits = model(batch["input_ids"]).logits
    total = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    return total, (batch["targets"] != -100).sum()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("gpt_neox", ["model.freeze=[embed_in]", "model.save_frozen=false"]), ("mixtral", []), ("qwen2_moe", [])],
)
def test_an_export_has_the_names_that_save_pretrained_writes(tmp_path, name, settings):
    from transformers import AutoModelForCausalLM

    set_up(tmp_path, tiny_model(name, **({} if settings else {"output_router_logits": False})))
    result = run(tmp_path, *settings)
    folder = export(tmp_path, "out")
    assert load_file(folder / "model.safetensors").keys() == load_file(tmp_path / "base/model.safetensors").keys()
    assert validation_loss(AutoModelForCausalLM.from_pretrained(folder)) == pytest.approx(result["val_loss"], rel=1e-5)


def test_an_export_of_a_function_that_calls_from_pretrained_holds_no_secret(tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    monkeypatch.setenv("HUB_KEY", "made-up-for-this-test")
    model = {"name": f"{__file__}:pretrained", "args": {"folder": str(tmp_path / "base"), "token": "${HUB_KEY}"}}
    set_up(tmp_path, tiny_model("gpt_neox"), model=model, loss=f"{__file__}:own_loss")
    # As many models on the hub have it: transformers loads this, and refuses to save it.
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    result = run(tmp_path)
    folder = export(tmp_path, "out")
    assert validation_loss(AutoModelForCausalLM.from_pretrained(folder)) == pytest.approx(result["val_loss"], rel=1e-5)
    assert not [path for path in folder.iterdir() if b"made-up-for-this-test" in path.read_bytes()]
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.6


def test_an_export_overwrites_no_file_even_one_that_appears_meanwhile(tmp_path, monkeypatch):
    set_up(tmp_path, tiny_model("llama"))
    run(tmp_path)
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(exporting, "remove_secrets", lambda *_: (tmp_path / "out/config.json").write_text("mine"))
    for message in ("Cannot write", "overwrites nothing"):
        with pytest.raises(InputError, match=message):
            export(tmp_path, "out")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]
    assert not list(tmp_path.glob(".export-*"))


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_an_export_says_if_auto_tokenizer_would_give_other_tokens(tmp_path, monkeypatch, name):
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    set_up(tmp_path, tiny_model(name))
    run(tmp_path)
    warnings = []
    monkeypatch.setattr(export_settings.log, "warning", warnings.append)
    folder = export(tmp_path, "out")
    text = "cafe\u0301 123"
    trained_on = load_tokenizer("bytes").encode(text)
    assert PreTrainedTokenizerFast.from_pretrained(folder).encode(text) == trained_on
    assert bool(warnings) == (AutoTokenizer.from_pretrained(folder).encode(text) != trained_on)
