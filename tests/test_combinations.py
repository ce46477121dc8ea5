"""The short form of `scripts/chaos features`."""

import pytest

from lab.chaos import combine_features
from tests.support.sweeps import sweep


@pytest.mark.slow
@pytest.mark.parametrize("seed", sweep(range(8), in_ci=range(4)))
def test_random_features_are_refused_or_keep_every_promise(project, seed):
    assert combine_features(project.path, runs=1, seed=seed)["trained"] == 1
