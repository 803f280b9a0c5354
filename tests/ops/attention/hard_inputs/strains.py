"""Scores and values that strain a softmax, for the tests of each path through the kernels. Each changes a case."""

import pytest
import torch

from tests.ops.attention.hard_inputs.test_values import lift


def _lifted(keys, by, queries=slice(None)):
    return lambda case: lift(case, keys(case.k.shape[1]), by, queries)


def _sloped(slope):
    def strain(case):
        steps = torch.arange(case.k.shape[1], device=case.k.device)[:, None] * (slope / case.k.shape[1])
        lift(case, slice(None), (steps - steps.min()).to(case.k.dtype))

    return strain


def _large_values(case):
    lift(case, slice(-20, None), by=30)
    large = 2.0**12 if case.v.dtype == torch.float16 else 2.0**90
    case.v *= large
    case.d_out /= large**0.5


def _beyond_float16(case):
    case.q.fill_(100), case.k.fill_(100)


_STRAINS = {
    "a sink": _lifted(lambda keys: 0, 9),
    "a huge first score": _lifted(lambda keys: 0, 200),
    "a huge score in the middle": _lifted(lambda keys: keys // 2, 200),
    "large last scores in some rows": _lifted(lambda keys: slice(-20, None), 90, slice(None, None, 3)),
    "a first tile far below the rest": _lifted(lambda keys: slice(128), -300),
    "all scores far below zero": _lifted(lambda keys: slice(None), -40_000),
    "rising scores": _sloped(150),
    "falling scores": _sloped(-150),
    "large values": _large_values,
    "scores beyond float16": _beyond_float16,
}
on_strained_scores = pytest.mark.parametrize(
    "strain", [lambda case, change=change: change(case) or case for change in _STRAINS.values()], ids=list(_STRAINS)
)
