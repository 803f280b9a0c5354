from dataclasses import replace
from functools import partial

import pytest
import torch

from attnproc.cli.bench import timing
from attnproc.cli.models import MODELS
from attnproc.cli.shapes import SHAPES
from attnproc_kernels.runtime import cards

beside_stock = pytest.mark.skipif(
    torch.cuda.is_available() and cards.is_slowed(torch.device("cuda")), reason="a slowed card times nothing of stock's"
)


@pytest.fixture
def tiny(monkeypatch):
    for name, shape in SHAPES.items():
        small = replace(shape, heads=2, queries=40, keys=50, padding=shape.padding and range(5, 20))
        monkeypatch.setitem(SHAPES, name, small)
    for name, denoiser in MODELS.items():
        monkeypatch.setitem(MODELS, name, denoiser.miniature())
    monkeypatch.setattr(timing, "ROUNDS", 3)
    monkeypatch.setattr(timing, "BURST", 2)
    # Tracing is what could break. Generating code for it takes a minute, and is torch's business.
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
