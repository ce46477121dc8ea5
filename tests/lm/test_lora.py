"""LoRA: which layers get an adapter, peft's options, references and teachers."""

import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from lab.processes import rows, summary
from tests.lm.architectures import tiny_model
from tests.lm.in_process import export, run, set_up, task_of, validation_loss
from vbtrain import InputError, UsageError
from vbtrain.checkpoint.migrate import with_saved_lora_targets

TOKENS = torch.arange(20, 32)[None]


def adapters(folder):
    return {name: each for name, each in load_file(folder / "model.safetensors").items() if "lora_B" in name}


def assert_exports_as_trained(folder, result):
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    adapted = AutoPeftModelForCausalLM.from_pretrained(export(folder, "adapter"))
    merged = AutoModelForCausalLM.from_pretrained(export(folder, "merged", merge=True))
    assert [validation_loss(adapted), validation_loss(merged)] == pytest.approx([result["val_loss"]] * 2, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("llama4_text", "experts.lora_B"), ("mixtral", "experts.lora_B"), ("mamba2", "in_proj"), ("falcon_h1", "in_proj")],
)
def test_the_default_targets_all_learn(tmp_path, name, expected):
    set_up(tmp_path, tiny_model(name, **({"output_router_logits": False} if "experts" in expected else {})))
    result = run(tmp_path, "model.lora.rank=2")
    learnt = adapters(tmp_path / "run")
    assert any(expected in key for key in learnt) and all(each.any() for each in learnt.values())
    assert_exports_as_trained(tmp_path, result)


def test_routed_experts_are_never_passed_over_in_silence(tmp_path, caplog):
    set_up(tmp_path, tiny_model("mixtral"))
    with pytest.raises(InputError, match="`dropout` on routed experts"):
        task_of(tmp_path, "model.lora.dropout=0.1")
    model = task_of(tmp_path, "model.lora={dropout: 0.1, experts: false}").model
    assert not [name for name, each in model.named_parameters() if "experts" in name and each.requires_grad]
    with caplog.at_level("INFO"):
        task_of(tmp_path, "model.lora.targets=[q_proj]")
    assert "No adapter is put on the routed experts" in caplog.text


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "llama",
            {"use_dora": True, "use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 1}},
        ),
        ("gpt2", {"use_dora": True, "bias": "all", "init_lora_weights": "gaussian"}),
        ("opt", {"lora_bias": True, "bias": "lora_only"}),
    ],
)
def test_other_options_reach_peft(tmp_path, name, options):
    set_up(tmp_path, base := tiny_model(name))
    setting = f"model.lora={json.dumps(options)}"
    assert_close(task_of(tmp_path, setting).model.eval()(TOKENS).logits, base.eval()(TOKENS).logits)
    assert_exports_as_trained(tmp_path, run(tmp_path, setting))
    assert options.items() <= json.loads((tmp_path / "adapter/adapter_config.json").read_text()).items()


def test_exclusions_and_patterns_that_match_nothing(tmp_path):
    set_up(tmp_path, tiny_model("llama"))
    model = task_of(tmp_path, "model.lora.exclude_modules=[mlp]").model
    assert {name.split(".")[3] for name, each in model.named_parameters() if each.requires_grad} == {"self_attn"}
    with pytest.raises(InputError, match="did not match"):
        task_of(tmp_path, "model.lora.rank_pattern={qproj: 4}")


def encoder():
    """Its attention reads the weight of `out_proj`, and its fast path in evaluation calls no layer at all."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(24, 2))


def sequences(split):
    inputs = torch.randn(8, 3, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, torch.arange(8) % 2)


@pytest.mark.parametrize("option", ["rank=8", "use_dora=true", "lora_bias=true"])
def test_an_adapter_learns_and_acts_where_a_weight_is_read_and_the_layer_not_called(tmp_path, option):
    set_up(tmp_path, tiny_model("llama"), model={"name": f"{__file__}:encoder"}, data=f"{__file__}:sequences")
    result = run(tmp_path, f"model.lora.{option}")
    learnt = adapters(tmp_path / "run")
    assert any("out_proj" in name for name in learnt) and all(each.any() for each in learnt.values())
    plain = encoder()
    plain.load_state_dict(load_file(export(tmp_path, "merged", merge=True) / "model.safetensors"))
    inputs, targets = sequences("val").tensors
    assert nn.functional.cross_entropy(plain(inputs), targets).item() == pytest.approx(result["val_loss"], rel=1e-4)


def test_an_adapter_that_peft_would_not_apply_must_be_merged(tmp_path):
    set_up(tmp_path, tiny_model("mamba"))
    run(tmp_path, "model.lora.targets=[dt_proj]")
    assert all(each.any() for each in adapters(tmp_path / "run").values())
    with pytest.raises(InputError, match="without calling that layer"):
        export(tmp_path, "adapter")


def summed(logits, batch):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch["targets"].flatten(), reduction="sum")


def against_reference(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "position_ids") if key in batch}
    with torch.no_grad(), model.disable_adapter():
        reference = summed(model(**inputs).logits, batch)
    return summed(model(**inputs).logits, batch), (batch["targets"] != -100).sum(), {"reference": reference}


def test_disable_adapter_gives_the_base_model_in_a_loss_also_when_sharded(project):
    set_up(project.path, base := tiny_model("mixtral", output_router_logits=False), stop=3, exact=True)
    settings = [f"loss={__file__}:against_reference", "model.lora.rank=2", "model.recompute=true", "batch.micro=4"]
    result = run(project.path, *settings)
    project.run("sharded", *settings, "workers=2", "model.shards=all")
    assert summary(project / "sharded")["weights_sha256"] == result["weights_sha256"]
    assert [row["reference"] for row in rows(project / "run")] == pytest.approx([validation_loss(base)] * 3)
    assert result["val_loss"] < result["val_reference"] - 0.05
    model = task_of(project.path, *settings, "model.lora.modules_to_save=[lm_head]").model
    with pytest.raises(UsageError, match="trained in place"), model.disable_adapter():
        pass


def with_teacher(folder):
    from transformers import AutoModelForCausalLM

    student = AutoModelForCausalLM.from_pretrained(folder)
    return nn.ModuleDict({"student": student, "teacher": AutoModelForCausalLM.from_pretrained(folder)})


def distil(model, batch):
    student, teacher = (model[name](batch["input_ids"]).logits for name in ("student", "teacher"))
    return summed(student, batch) + (student - teacher).square().sum(), (batch["targets"] != -100).sum()


def test_a_frozen_teacher_stays_out_of_checkpoints(project):
    model = {"name": f"{__file__}:with_teacher", "args": {"folder": str(project / "base")}, "freeze": ["teacher"]}
    set_up(project.path, tiny_model("llama"), model=model, loss=f"{__file__}:distil", exact=True, stop=4)
    whole = run(project.path, output="whole")
    project.run("run", "model.save_frozen=false", "--stop-after", 2)
    project.vbtrain("resume", "run")
    assert summary(project / "run")["weights_sha256"] == whole["weights_sha256"]
    for output, has_teacher in [("whole", True), ("run", False)]:
        saved = [name for path in (project / output).rglob("*.safetensors") for name in load_file(path)]
        assert any("student" in name for name in saved) and any("teacher" in name for name in saved) == has_teacher


def distil_in_the_right_modes(model, batch):
    assert model["student"].training == model.training and not model["teacher"].training
    return distil(model, batch)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "exclude_modules": ["teacher"]}])
def test_a_student_trains_in_training_mode_and_is_exported_alone(project, lora):
    from transformers import AutoModelForCausalLM

    model = {"name": f"{__file__}:with_teacher", "args": {"folder": str(project / "base")}, "freeze": ["teacher"]}
    model |= {"save_frozen": False, "lora": lora}
    set_up(project.path, tiny_model("llama"), model=model, loss=f"{__file__}:distil_in_the_right_modes", stop=2)
    project.run("run")
    project.vbtrain("export", "run", "student", *(["--merge"] if lora else []))
    exported, base = (AutoModelForCausalLM.from_pretrained(project / name) for name in ("student", "base"))
    assert not any("teacher" in name for name in load_file(project / "student/model.safetensors"))
    assert not exported(TOKENS).logits.equal(base(TOKENS).logits)
    if lora:
        assert not any("lm_head" in name for name in adapters(project / "run"))
        assert "--merge" in project.vbtrain("export", "run", "adapter", status=2).stderr
    else:
        trained = load_file(project / "run/model.safetensors")
        assert all(tensor.equal(trained[f"student.{name}"]) for name, tensor in exported.state_dict().items())


def test_a_released_checkpoint_gets_the_adapters_that_it_holds():
    """Version 0.1.0 had none on routed experts, and no key `experts`."""
    tensors = {"model/layers.0.q_proj.lora_A.default.weight": [], "model/layers.0.q_proj.lora_B.default.weight": []}
    checkpoint = SimpleNamespace(content={"tensors": tensors})
    found = with_saved_lora_targets({"model": {"name": "causal-lm", "lora": {"targets": []}}}, checkpoint)
    assert found["model"]["lora"] == {"targets": ["layers.0.q_proj"], "experts": False, "template_tokens": False}
    todays = {"model": {"name": "causal-lm", "lora": {"targets": [], "experts": True}}}
    assert with_saved_lora_targets(todays, checkpoint) == todays


def own_peft_model(folder):
    import peft
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder).train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_peft_model_of_the_users_own_on_packed_rows(tmp_path):
    from peft import AutoPeftModelForCausalLM

    model = {"name": f"{__file__}:own_peft_model", "args": {"folder": str(tmp_path / "base")}, "save_frozen": False}
    set_up(tmp_path, base := tiny_model("llama"), model=model, loss=f"{__file__}:against_reference")
    result = run(tmp_path, "data.args.pack=true")
    assert all(each.any() for each in adapters(tmp_path / "run").values())
    assert result["val_reference"] == pytest.approx(validation_loss(base))
    exported = AutoPeftModelForCausalLM.from_pretrained(export(tmp_path, "adapter"))
    assert validation_loss(exported) == pytest.approx(result["val_loss"], rel=1e-5)
