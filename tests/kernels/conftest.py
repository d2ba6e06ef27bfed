import pytest

from tests.support.backends import BackendUnderTest


@pytest.fixture
def use_backend(monkeypatch, same_start):
    """Routes the test's calls to a backend that it names itself."""
    return lambda name: BackendUnderTest(name).install(monkeypatch)
