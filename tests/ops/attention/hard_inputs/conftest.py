import pytest

from attnproc.ops.attention import reference


@pytest.fixture
def small_tiles(monkeypatch):
    """Make chunked math cut the tests' shapes as the kernels do."""
    for name in "CPU_TILE", "GPU_TILE":
        monkeypatch.setattr(reference, name, (96, 64, 1 << 14))
