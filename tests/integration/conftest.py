import pytest
import torch


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """TF32 would turn a difference in the last bit into one in the tenth."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(params=["chunked", "triton"])
def backend(request):
    """Chunked math alone would hide the faults of the fused prologue."""
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
