"""The examples."""

import difflib
import json
import runpy

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from lab.processes import ROOT, rows


def test_the_plain_script_and_its_vbtrain_version_give_the_same_weights():
    paths = [ROOT / "examples" / name for name in ("plain.py", "with_vbtrain.py")]
    assert_close(*(runpy.run_path(str(path))["model"].state_dict() for path in paths))
    changes = difflib.ndiff(*(path.read_text().splitlines() for path in paths))
    assert sum(line.startswith("+ ") and "import" not in line and len(line) > 2 for line in changes) == 5


@pytest.mark.slow
def test_the_timm_example_and_scikit_learns_f1_on_its_test_split(project):
    from sklearn.metrics import f1_score

    folder = ROOT / "examples/finetune"
    short = ["stop=3 epochs", "lr.decay=1 epoch", "log.mlflow.uri=sqlite:///tracked.db"]
    project.vbtrain("run", folder / "config.yaml", "output=run", *short)
    row = json.loads(project.vbtrain("eval", "run", "--split", "test", "--json").stdout)
    task = runpy.run_path(str(folder / "task.py"))
    model, (images, labels) = task["model"]().eval(), task["data"]("test").tensors
    for name, file in (("val_f1", "model"), ("val_ema_f1", "ema")):
        model.load_state_dict(load_file(project / f"run/{file}.safetensors"))
        assert row[name] == pytest.approx(f1_score(labels, model(images).argmax(1), average="macro"), abs=1e-6)
    assert row["val_f1"] > 0.6 and (project / "tracked.db").exists()


@pytest.mark.slow
def test_distilgpt2_learns_on_two_shards_as_on_one_worker_and_transformers_loads_it(project):
    from transformers import AutoConfig, AutoModelForCausalLM

    short = [
        "stop=3",
        "batch.ramp.over=3",
        "batch.ramp.end=6",
        "eval.every=1",
        "model.args.dropout=0",
        "data.args={longest: 24, held_out: 4}",
    ]
    for workers in (2, 1):
        project.vbtrain(
            "run", ROOT / "examples/distilgpt2/config.yaml", f"workers={workers}", f"output={workers}", *short
        )
    losses = [[row["val_loss"] for row in rows(project / name, "eval")] for name in "21"]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][-1] < losses[0][0]
    AutoConfig.from_pretrained("distilbert/distilgpt2").save_pretrained(project / "2")
    model = AutoModelForCausalLM.from_pretrained(project / "2")
    assert_close(dict(model.state_dict()), load_file(project / "1/model.safetensors"), rtol=0, atol=1e-4)
    assert torch.equal(model.lm_head.weight, model.transformer.wte.weight)
