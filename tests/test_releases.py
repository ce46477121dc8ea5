"""What a release wrote still opens, and what it computed is still computed."""

import shutil

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from lab.processes import ROOT, rows
from lab.release.cases import RELEASES
from lab.release.compare import compare, has_commit

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize(
    ("name", "workers", "tolerance"),
    [("format-1", 3, 1e-4), ("format-1-sharded", 2, 4e-3), ("format-1-gossip", 3, 1e-4), ("format-2", 1, 1e-4)],
)
def test_a_checkpoint_of_each_format_resumes(project, name, workers, tolerance):
    """The sharded one is in bf16."""
    shutil.copytree(FIXTURES / name, project / "run")
    project.vbtrain("resume", "run", f"workers={workers}")
    assert [row["step"] for row in rows(project / "run")] == list(range(1, 9))
    assert all("tokens" not in row for row in rows(project / "run"))
    expected = load_file(FIXTURES / f"{name}-final.safetensors")
    assert_close(load_file(project / "run/model.safetensors"), expected, rtol=tolerance, atol=1e-4)
    project.vbtrain("report", "run")


def test_format_1_resumes_on_a_sharded_model(project):
    shutil.copytree(FIXTURES / "format-1", project / "run")
    project.vbtrain("resume", "run", "workers=2", "model.shards=all")
    expected = load_file(FIXTURES / "format-1-final.safetensors")
    assert_close(load_file(project / "run/model.safetensors"), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.slow
def test_a_few_cases_give_the_bits_of_each_release(tmp_path, commit):
    """scripts/compare-release runs them all."""
    if not has_commit(commit):
        pytest.skip("needs the git history")
    cases = ["wide", "adascale", "choco", "library"]
    assert {case: problems for case, _, problems in compare(commit, cases, tmp_path)} == {case: [] for case in cases}
