import pytest


@pytest.fixture(autouse=True)
def _on_cuda(monkeypatch):
    monkeypatch.setenv("JOB_DEVICE", "cuda")
