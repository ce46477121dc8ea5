import sys

import pytest


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    """For this process. Commands are given `data.args.cache`."""
    monkeypatch.setattr("vbtrain.tasks.lm.data.cache_folder", lambda: tmp_path)


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's file puts its folder on `sys.path`, where a later test's `task` would be found instead."""
    monkeypatch.setattr(sys, "path", list(sys.path))
