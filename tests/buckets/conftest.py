import pytest

from lab.proxy import Proxy


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def proxy(bucket, moto_variables):
    with Proxy(moto_variables) as running:
        yield running


@pytest.fixture
def machine(project):
    """Return the variables of a machine with a disk of its own."""
    return lambda name, **more: {"XDG_CACHE_HOME": str(project / name), **more}


@pytest.fixture
def proxied(proxy, monkeypatch):
    """The proxy, which this process now goes through."""
    for name, value in proxy.variables.items():
        monkeypatch.setenv(name, value)
    return proxy
