"""Each loss across samples ends in one hash in exact mode, also on other workers and over a kill."""

import json
import random

import pytest

from lab.processes import last_step, rows, summary, wait_until
from tests.support import whole_batch_losses as losses

pytestmark = pytest.mark.slow

COMMON = {"exact": True, "optimizer": {"name": "adamw", "lr": 0.001}, "checkpoint": {"every": 2}}
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16}
MIXTRAL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 257, "num_local_experts": 4}
MIXTRAL |= {"output_router_logits": True, "router_aux_loss_coef": 0.5, "attention_dropout": 0.1}
TEXTS = {"path": "a.jsonl", "tokenizer": "bytes", "context": 32, "cache": "."}


def config(name):
    if name == "mixtral":
        return COMMON | {
            "stop": 60,
            "model": {"name": "causal-lm", "args": {"config": MIXTRAL}},
            "data": {
                "name": "documents",
                "args": TEXTS,
            },
            "batch": {"size": "120 tokens", "micro": "48 tokens"},
        }
    return COMMON | {
        "stop": 150,
        "loss": f"{losses.__file__}:{name}",
        "model": {"name": f"{losses.__file__}:Towers", "args": {"dropout": 0.2}},
        "data": {"name": f"{losses.__file__}:data"},
        "batch": {"steps": [[13, 1], [3, 1], [22, 1]], "micro": 4, "trace_end": "repeat"},
    }


@pytest.mark.parametrize("name", ["dice", "cox", "mixtral"])
def test_one_hash_over_a_kill(project, name):
    chance = random.Random(0)
    texts = ["".join(chance.choices("abc de", k=chance.randint(3, 30))) for _ in range(200)]
    (project / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    project.write(config(name))
    project.run("alone", "workers=1")

    command = project.start("run", "config.yaml", "output=killed", "workers=3")
    wait_until(lambda: last_step(project / "killed") >= 3, "a step", pause=0.002)
    command.workers()[1].kill()
    command.wait()
    assert rows(project / "killed", "restart", "events.jsonl")
    assert summary(project / "killed")["weights_sha256"] == summary(project / "alone")["weights_sha256"]
