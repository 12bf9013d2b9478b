import pytest


@pytest.fixture
def ipu_arithmetic(monkeypatch):
    """The device's arithmetic, with seeds that are forgotten afterwards."""
    from ipu_optim.cpu._engine import system

    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "ipu")
    for name, value in {"rounding": {}, "seeds": None, "identical_replicas": False}.items():
        monkeypatch.setattr(system.state, name, value)
