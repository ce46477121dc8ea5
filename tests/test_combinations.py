"""The short form of `scripts/chaos features`."""

import pytest

from lab.chaos import combine_features


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_features_are_refused_or_keep_every_promise(project, seed):
    assert combine_features(project.path, runs=1, seed=seed)["trained"] == 1
