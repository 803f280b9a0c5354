import pytest
import torch

import attnproc
from attnproc.ops.attention.backends import BACKENDS
from attnproc.settings import BACKEND_NAMES, Settings

QKV = torch.zeros(3, 1, 2, 2, 8)
EDGES = {
    "patch": lambda **settings: attnproc.patch(torch.nn.Identity(), **settings),
    "EffAttnProcessor": attnproc.EffAttnProcessor,
    "attention": lambda **settings: attnproc.attention(*QKV, **settings),
    "explain": lambda **settings: attnproc.explain(*QKV, **settings),
    "scaled_dot_product_attention": lambda **settings: attnproc.scaled_dot_product_attention(*QKV, **settings),
}


def test_settings_are_a_frozen_value():
    assert len({Settings(), Settings("auto"), Settings("chunked")}) == 2
    with pytest.raises(AttributeError):
        Settings().backend = "chunked"


@pytest.mark.parametrize("edge", EDGES)
def test_every_public_edge_checks_them(edge):
    with pytest.raises(ValueError, match="backend must be one of 'auto', .* not 'flash'"):
        EDGES[edge](backend="flash")


def test_every_backend_can_be_named():
    assert ("auto", "fastest", *BACKENDS, "torch", "chunked") == BACKEND_NAMES
