"""The code and the tables in the docs."""

import math
import re
import shlex

import pytest
from torch.testing import assert_close

from lab.processes import ROOT, on_ranks, summary
from tests.support.oracle import TRACE, dataset, network, plain, sgd, train, weights
from tests.support.sweeps import sweep
from vbtrain import Engine, InputError
from vbtrain.run.check_config import check_job
from vbtrain.run.job import new_job


def run_page(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(block, names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/library.md", "docs/whole-batch.md", "docs/data.md"])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(page)
    assert names["engine"].step > 0 and names["report"].loss < 1


def test_the_tutorial(project):
    blocks, said = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL), []
    for kind, text in blocks:
        if kind == "sh":
            said += [project.vbtrain(*shlex.split(line)[1:]).stdout for line in text.splitlines()]
        else:
            project.write(text, {"python": "task.py", "yaml": "own.yaml"}[kind])
    assert summary(project / "runs/first")["weights_sha256"] == summary(project / "runs/unbroken")["weights_sha256"]
    assert "val_ema_loss" in said[-1] and summary(project / "runs/own")["val_loss"] < 0.05


def extended(group):
    names, model = run_page("docs/extending.md"), network()
    backend = names["Backend"](names["LocalSGD"](every=1), names["FixedMembership"]())
    with Engine(model, sgd(model), TRACE, rule="capped", reference_batch=2, backend=backend, group=group) as engine:
        return [report.lr for report in train(engine, model, dataset())], weights(model)


def test_the_rule_and_the_strategy_that_the_docs_add():
    """Local SGD that averages in every step is synchronous SGD."""
    model, factors = network(), [min(size / 2, 4) for size in TRACE]
    optimizer, data, start = sgd(model), dataset(), 0
    for size, factor in zip(TRACE, factors, strict=True):
        for group, rate in zip(optimizer.param_groups, (0.01, 0.02), strict=True):
            group["lr"] = rate * factor
        rolled = type(data)(*(tensor.roll(-start, 0) for tensor in data.tensors))
        expected, start = plain(model, optimizer, rolled, [size]), start + size
    assert_close(on_ranks(extended, 2)[1], ([0.01 * factor for factor in factors], expected))


COMBINED = {"model": "mlp", "data": "digits", "batch": 64, "stop": "300 samples", "lr": {"reference_batch": 64}}

MODEL_WITH_A_BUFFER = """
import torch

def model():
    made = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    made.register_buffer("seen", torch.zeros(()))
    for parameter in made.parameters():
        torch.nn.init.constant_(parameter, 0.1)  # so that the loss starts at log(10)
    return made
"""


def table_of_what_combines():
    section = (ROOT / "docs/config.md").read_text().partition("## What combines")[2].partition("\n## ")[0]
    lines = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("| ")]
    (_, *columns), *table = [[cell.strip(" `") for cell in line] for line in lines]
    return columns, table


def test_the_table_of_what_combines_is_true(project):
    project.write(COMBINED)
    columns, table = table_of_what_combines()

    def accepted(*overrides):
        try:
            for order in (overrides, overrides[::-1]):  # a new backend drops the keys of the old one
                check_job(new_job(project / "config.yaml", order), 2)
        except InputError:
            return "no"
        return "yes"

    assert len(table) > 10 and table == [[row[0], *(accepted(row[0], column) for column in columns)] for row in table]


@pytest.mark.slow
@pytest.mark.parametrize("column", sweep(table_of_what_combines()[0], in_ci=["exact=true", "model.shards=all"]))
def test_every_yes_in_the_table_of_what_combines_trains(project, column):
    model = {"name": "task.py:model"}  # with the buffer that one row names
    project.write(COMBINED | {"model": model, "workers": 2, "optimizer": {"name": "adamw", "lr": 0.01}})
    project.write(MODEL_WITH_A_BUFFER, "task.py")
    columns, table = table_of_what_combines()
    for number, (setting, *answers) in enumerate(table):
        if answers[columns.index(column)] == "yes":
            project.run(number, column, setting.replace("seconds=2", "seconds=0.05"))
            result = summary(project / str(number))
            assert result["status"] == "finished" and result["val_loss"] < math.log(10) - 1e-3, setting


def anchors(page):
    """Return the anchors that GitHub gives to a page's headings."""
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
