"""`causal-lm` on every causal architecture in transformers that can be built tiny, against transformers and peft."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.lm import architectures
from tests.lm.in_process import export, run, set_up, task_of
from tests.support.sweeps import sweep
from vbtrain import InputError
from vbtrain.engine.losses import unpack
from vbtrain.run import prepare_model
from vbtrain.tasks.lm import head

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# The exceptions, each with the words of its refusal.
REFUSED = {
    "cpmant": "lets a token see later ones",
    "emu3": "Unrecognized configuration class",  # transformers cannot load what it has saved
    "mllama": "Unrecognized configuration class",
    "gemma4_unified_assistant": "inputs_embeds and shared_kv_states cannot be None",
    "git": "fails on a trial row",
    "prophetnet": "is not the cross-entropy of the next token",
    "xlm": "lets a token see later ones",
    "xlnet": "lets a token see later ones",
    "xmod": "Input language unknown",
}
# peft garbles some keys of these adapters as it loads them.
MERGED_ONLY = {"inkling2_loop_text", "inkling2_text", "laguna"}
# These take labels that are already shifted.
SHIFTED = {"bart", "bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "mbart", "mvp", "pegasus", "plbart"}
SHIFTED |= {"trocr", "whisper"}
# Shrinking the default config does not give a small, valid model of these.
NOT_TINY = {"blt", "cohere_compass_text", "dory", "dots3_note", "dots3_note_text", "gemma3n", "gemma4_assistant"}
NOT_TINY |= {"kolibri1_1", "musicgen", "musicgen_melody", "phi4_multimodal", "qwen4_exp", "qwen4_exp_text"}
COMMON = {"llama", "mistral", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "mixtral", "qwen3_moe", "llama4_text"}
COMMON |= {"mamba2", "falcon_h1"}
NAMES = [name for name in architectures.names() if name not in NOT_TINY]


def test_there_are_enough_architectures():
    assert len(NAMES) - len(REFUSED) >= 40 and {"mixtral", "qwen3_moe", "llama4_text", "mamba2"} <= set(NAMES)


def gradients(model, loss):
    loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None and each.grad.any()])


@pytest.mark.parametrize("name", sweep(NAMES, in_ci={*NAMES[::8], *COMMON, *REFUSED}))
def test_the_loss_is_the_models_own_and_lora_trains_and_exports(name, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    set_up(tmp_path, architectures.tiny_model(name), batch=2)
    if name in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name]):
            task_of(tmp_path)
        return
    monkeypatch.setattr(head, "CHUNK_LOGITS", architectures.VOCABULARY * 8)
    task = task_of(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base").train()
    tokens = torch.randint(2, 250, (2, 12), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(12) < 3, -100)
    own_labels = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if name in SHIFTED else labels
    torch.manual_seed(0)
    expected = base(input_ids=tokens, labels=own_labels, use_cache=False).loss
    torch.manual_seed(0)
    total, count, _ = unpack(task.loss(task.model, {"input_ids": tokens, "labels": labels}))
    assert_close(total / count, expected, rtol=1e-5, atol=0)
    ours, theirs = gradients(task.model, total / count), gradients(base, expected)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()

    tasks = []
    monkeypatch.setattr(prepare_model, "choose_memory_format", lambda task, _: tasks.append(task))  # the trained one
    run(tmp_path, "model.lora.rank=2", "data.args.val_path=null", "data.args.val_fraction=0")
    adapters = {key: each for key, each in load_file(tmp_path / "run/model.safetensors").items() if "lora_B" in key}
    idle = [key.partition(".lora_B")[0] for key, each in adapters.items() if not each.any()]
    # A gate that starts at zero gives the layer before it a gradient of zeros, with or without an adapter.
    assert len(idle) < len(adapters) and all(base.get_submodule(key).weight.grad.count_nonzero() == 0 for key in idle)
    with torch.no_grad():
        trained = tasks[0].model.eval()(input_ids=tokens, use_cache=False).logits
        change = (trained - base.eval()(input_ids=tokens, use_cache=False).logits).norm()
        merged = AutoModelForCausalLM.from_pretrained(export(tmp_path, "merged", merge=True))
        assert (merged(input_ids=tokens, use_cache=False).logits - trained).norm() < 1e-3 * change
        if name in MERGED_ONLY:
            with pytest.raises(InputError, match="peft would not load"):
                export(tmp_path, "adapter")
        else:
            adapted = PeftModel.from_pretrained(base, export(tmp_path, "adapter"))
            assert (adapted(input_ids=tokens, use_cache=False).logits - trained).norm() < 1e-3 * change
    saved, exported = (load_file(tmp_path / folder / "model.safetensors").keys() for folder in ("base", "merged"))
    assert exported == saved or (name == "zamba" and exported > saved)  # its tied layers have adapters of their own
