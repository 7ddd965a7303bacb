import pytest

from packprep import jit


@pytest.fixture
def compiled(monkeypatch):
    """For sweeps over small instances, which would be interpreted."""
    monkeypatch.setattr(jit.Kernel, "__call__", lambda own, *given: own.compiled(*given))
