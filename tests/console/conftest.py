import pytest

from muster.console import masking


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    monkeypatch.setattr(masking, "_needles", frozenset())
