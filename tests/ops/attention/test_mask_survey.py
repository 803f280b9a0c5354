"""What the Hopper forward kernel is told of a mask. The survey is plain Triton, so it runs without that card."""

import math

import pytest
import torch
from torch.nn.functional import pad

from attnproc_kernels.attention.problem import Problem
from tests.reference import DEVICE

mask_survey = pytest.importorskip("attnproc_kernels.attention.mask_survey")
INF, MIXED = math.inf, math.nan


def survey(mask, keys=None):
    q = torch.empty(1, 1, 1, 8, dtype=torch.float16)
    return mask_survey.bind(Problem.of(q, q, mask, False, 1.0, False), mask, keys or mask.shape[3])(mask)


def assert_equal(result, expected):
    expected = torch.as_tensor(expected, dtype=result.dtype).flatten()
    torch.testing.assert_close(result.cpu().flatten(), expected, rtol=0, atol=0, equal_nan=True)


def walks(lists):
    """(where the keys end, the keys in a span, the spans) of each"""
    return [(row[1], row[2], row[3 : 3 + row[0]]) for row in lists.tolist()]


def test_a_bool_mask_becomes_levels_bits_and_lists():
    keep = torch.zeros(1, 1, 300, 400, dtype=torch.bool)
    keep[..., :128, :130], keep[..., 256:, 128:] = True, True
    levels, entries, lists = survey(keep.to(DEVICE))
    assert_equal(levels, [[0, MIXED, -INF, -INF], [-INF] * 4, [-INF, 0, 0, MIXED]])
    assert_equal(entries[:, None] >> torch.arange(32, device=DEVICE) & 1, pad(keep, (0, 112)))
    assert walks(lists) == [(256, 128, [1, 0]), (128, 128, [0]), (400, 128, [3, 2, 1])]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_head_of_a_key_bias_has_its_own_plane(dtype):
    bias = torch.randn(2, 1, 1, 384).to(dtype).repeat(1, 2, 1, 1)
    bias[0, 0, 0, 128:], bias[1, 1, 0, :256], bias[1, 1, 0, 5] = -10000, 1, MIXED
    levels, entries, lists = survey(bias.to(DEVICE).expand(2, 2, 50, 384))
    assert_equal(levels, [[MIXED, -10000, -10000], [MIXED] * 3, [MIXED] * 3, [MIXED, 1, MIXED]])
    as_threads_hold_them = bias.view(12, 4, 4, 4, 2).transpose(2, 3)
    assert_equal(entries.view(12, 128)[levels.isnan()], as_threads_hold_them[levels.isnan().cpu()])
    assert lists is None and mask_survey.Planes.of(bias) == (2, 1, 1)


def test_a_mask_that_broadcasts_over_keys_still_ends_with_them():
    assert_equal(survey(torch.ones(1, 1, 1, 1, dtype=torch.bool, device=DEVICE), keys=200).levels, [0, MIXED])
