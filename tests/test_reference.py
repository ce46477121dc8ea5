"""The reference has an entry for everything, and its generated pages are up to date."""

import json
import re

import pytest

import vbtrain
from lab.processes import ROOT, summary
from lab.reference import PAGES
from lab.reference.python import MEMBERS

REFERENCE = ROOT / "docs/reference"


@pytest.mark.parametrize("name", PAGES)
def test_a_generated_page_is_up_to_date(name):
    assert (REFERENCE / name).read_text() == PAGES[name](), "Run scripts/reference."


def test_every_public_name_has_an_entry():
    assert sorted(MEMBERS) == sorted(vbtrain.__all__)


def listed_fields(heading):
    section = (REFERENCE / "outputs.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return set(re.findall(r"\*\*`(\w+)`\*\*", section))


def test_every_field_of_a_run_with_many_features_has_an_entry(project):
    config = {"model": {"name": "gpt", "args": {"layers": 1, "width": 16}}, "exact": True, "precision": "fp16"}
    config |= {"data": {"name": "text", "args": {"path": str(ROOT / "README.md"), "context": 16, "val_fraction": 0.1}}}
    config |= {"batch": {"size": "64 tokens", "micro": 2}, "stop": 3, "optimizer": {"clip_norm": 1}}
    project.write(config | {"lr": {"rule": "adascale", "clock": "samples"}, "callbacks": [{"name": "rollback"}]})
    project.write("batchsize\n4\n8\n", "trace.csv")
    project.run("run", "--stop-after", 1)
    project.vbtrain("resume", "run")

    def fields_in(file):
        return {field for line in (project / "run" / file).read_text().splitlines() for field in json.loads(line)}

    def printed(*arguments):
        return json.loads(project.vbtrain(*arguments, "--json").stdout)

    shown = printed("show", "run")
    written = {
        "metrics.jsonl": fields_in("metrics.jsonl"),
        "events.jsonl": fields_in("events.jsonl"),
        "summary.json": summary(project / "run"),
        "status --json": printed("status", "run"),
        "show --json": [*shown["samples"][0]],
        "validate-trace --json": printed("validate-trace", "trace.csv", "--config", ROOT / "configs/digits.yaml"),
    }
    of_evaluations = {field for field in listed_fields("metrics.jsonl") if field.startswith("val_")}
    for heading, fields in written.items():
        assert set(fields) - listed_fields(heading) - of_evaluations == set(), heading
