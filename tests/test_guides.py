"""The guides' commands run, and give what the guides say."""

import json
import re
import shlex

import pytest

from lab.processes import ROOT, rows, summary, wait_until
from tests.support.guides import Guide

pytestmark = pytest.mark.slow


def test_bring_your_own_model(project):
    output = Guide(project, "guides/own-model.md").follow()
    result = summary(project / "runs/tagger")
    assert result["status"] == "finished"
    assert result["val_recall"] > 0.2
    assert "This is a test." in output["python predict.py"]


def test_fine_tune_a_chat_model(project):
    guide = Guide(project, "guides/chat.md")
    guide.link_checkout()
    output = guide.follow()
    assert "«Ave!" in output["vbtrain show chat.yaml"]
    assert re.search(r"Ave! .*<\|im_end\|>\n$", output["python ask.py"])


def test_pre_train_with_a_growing_batch(project):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    guide = Guide(project, "guides/pretrain.md")
    guide.link_checkout()
    for command in guide.commands:
        first_checkpoint = min(project.path.glob("runs/llama/checkpoints/step-*"), default=project.path)
        guide.run(command.replace("step-NNNNNNNN", first_checkpoint.name))
    sizes = [row["batch_tokens"] for row in rows(project / "runs/llama")]
    assert sizes[0] <= 512 and max(sizes) > 1900
    assert summary(project / "runs/longer")["val_loss_prose"] < summary(project / "runs/llama")["val_loss_prose"]
    prompt = AutoTokenizer.from_pretrained(project / "llama")("def ", return_tensors="pt")
    assert AutoModelForCausalLM.from_pretrained(project / "llama")(**prompt).logits.isfinite().all()


def test_train_an_embedding_model(project):
    guide = Guide(project, "guides/embeddings.md", {"output=runs/embeddings": "output=runs/embeddings batch=40 stop=1"})
    guide.link_checkout()
    assert guide.follow()["python search.py"].endswith("Remove this file or link.\n")
    quoted = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", guide.text, re.DOTALL)))  # the first of each language
    assert quoted["python"] in (ROOT / "examples/embeddings/task.py").read_text()
    assert quoted["yaml"] in (ROOT / "examples/embeddings/config.yaml").read_text()


def test_train_on_spot_machines(project, bucket):
    url = str(bucket)
    guide = Guide(project, "guides/spot.md", {"s3://my-bucket/runs/spot": url})
    start, *others = guide.commands

    def status():
        command = project.start("status", url, "--json").wait(None)
        return json.loads(command.stdout) if command.status == 0 else {}

    def wait_for_nodes(count):
        wait_until(lambda: len(status().get("nodes", ())) == count, f"{count} nodes", pause=1)

    nodes = [project.start(*shlex.split(start)[1:]) for _ in range(2)]
    wait_for_nodes(2)
    nodes[0].kill()
    wait_for_nodes(1)
    output = [guide.run(command) for command in others]
    nodes[1].wait()
    assert status()["status"] == "stopped"
    assert "are as logged" in output[-2]


def test_recover_a_run_that_went_wrong(project):
    output = Guide(project, "guides/recover.md").follow()
    losses = {row["step"]: row["loss"] for row in rows(project / "runs/spiked")}
    assert losses[251] > 100 * losses[250]
    assert "position 8000," in output["vbtrain show runs/spiked --step 251"].splitlines()[1]
    for mended in ("skipped", "guarded"):
        assert summary(project / "runs" / mended)["val_loss"] < 0.2
    assert "failed" in output["vbtrain status runs/skipped"]
    assert "are as logged" in output["vbtrain audit runs/skipped"]
