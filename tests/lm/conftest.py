import pytest


@pytest.fixture(autouse=True)
def token_cache(tmp_path, monkeypatch):
    """For this process. Commands are given `data.args.cache`."""
    monkeypatch.setattr("vbtrain.tasks.lm.data.cache_folder", lambda: tmp_path)
