import pytest
import torch

from attnproc.ops.attention import reference


@pytest.fixture
def small_tiles(monkeypatch):
    """Make chunked math cut the tests' shapes as the kernels do."""
    for name in "CPU_TILE", "GPU_TILE":
        monkeypatch.setattr(reference, name, (96, 64, 1 << 14))


@pytest.fixture
def panels_of(monkeypatch, fresh_dispatch):
    """Give the calls that follow this panel, and a workspace full of NaN."""

    from attnproc_kernels.attention.common import panel_sizes
    from attnproc_kernels.attention.common.params import Panel

    def panels_of(panel, splits=1):
        def choose(params, problem, grid, workspace):
            sides = map(min, panel, (params.batch * params.kv_heads, params.keys, params.queries))
            return params._replace(panel=Panel(*sides), splits=1 if grid.stores_p or not workspace else splits)

        def poisoned(allocate):
            def new(*arguments, **options):
                x = allocate(*arguments, **options)
                return x.fill_(torch.nan) if x.is_floating_point() else x

            return new

        monkeypatch.setattr(panel_sizes, "choose", choose)
        monkeypatch.setattr(torch.Tensor, "new_empty", poisoned(torch.Tensor.new_empty))
        monkeypatch.setattr(torch, "empty_like", poisoned(torch.empty_like))

    return panels_of
