"""`causal-lm` on a GPU."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("program", ["passes_without_a_wait", "head_in_large_chunks"])
def test_the_fast_path_gives_transformers_result(python, program):
    assert "as transformers" in python(Path(__file__).with_name("language_programs.py"), program)
