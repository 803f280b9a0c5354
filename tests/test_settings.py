import math
from fractions import Fraction

import numpy as np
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


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("tolerance", [-0.01, math.nan, 1, 1.0, 5, math.inf, True])
def test_a_tolerance_lies_from_0_to_below_1(edge, tolerance):
    with pytest.raises(ValueError, match="tolerance must be at least 0 and below 1"):
        EDGES[edge](tolerance=tolerance)


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("tolerance", ["0.05", None, torch.tensor(0.05)])
def test_a_tolerance_is_a_number(edge, tolerance):
    with pytest.raises(TypeError, match="tolerance must be a number"):
        EDGES[edge](tolerance=tolerance)


def test_any_real_number_will_do():
    for tolerance in np.float32(0.25), np.float64(0.25), Fraction(1, 4):
        assert type(attnproc.EffAttnProcessor(tolerance=tolerance).tolerance) is float
        assert attnproc.attention(*QKV, tolerance=tolerance).equal(attnproc.attention(*QKV))


def test_every_backend_can_be_named():
    assert ("auto", "fastest", *BACKENDS, "torch", "chunked") == BACKEND_NAMES
