import pytest


@pytest.fixture
def ipu_arithmetic(monkeypatch):
    """The default, whatever the environment says."""
    monkeypatch.delenv("IPU_OPTIM_ARITHMETIC", raising=False)
