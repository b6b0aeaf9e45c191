import pytest
import torch


@pytest.fixture(autouse=True)
def _on_cuda(monkeypatch):
    if not torch.cuda.is_available():
        pytest.exit("these tests need a GPU, and a CUDA build of torch", 1)
    monkeypatch.setenv("JOB_DEVICE", "cuda")
