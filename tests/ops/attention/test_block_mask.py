"""What the Gluon kernels are told of a mask. The packer is plain Triton, so it runs without their cards."""

import math

import pytest
import torch
from torch.nn.functional import pad

from attnproc_kernels.attention.common import packing
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.params import Inputs, MaskShape
from attnproc_kernels.attention.problem import Problem
from tests.reference import DEVICE

FULL, EMPTY, PARTIAL_BITS, PARTIAL_BIAS = -1, 0, 1, math.nan


def pack(mask, tiles, keys=None):
    """(entries, levels, lists) of a mask that has so many tiles."""
    q, k = (torch.empty(1, n, 1, 8, device=DEVICE) for n in (mask.shape[2], keys or mask.shape[3]))
    kind = MaskKind.of(Problem.of(q, k, mask, False, 1.0, False), packs=True)
    packed, *lists = packing.bind(kind, Inputs(q, k, k, mask, 1.0))(mask)
    return packed[:-tiles], packed[-tiles:], [read(row) for each in lists for row in each.tolist()]


def read(row):
    """(where the keys end, the keys in a span, the spans)"""
    return row[1], row[2], row[3 : 3 + row[0]]


def assert_equal(result, expected):
    expected = torch.as_tensor(expected, dtype=result.dtype).flatten()
    torch.testing.assert_close(result.cpu().flatten(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_bool_mask_becomes_bits_levels_and_lists():
    keep = torch.zeros(1, 1, 300, 400, dtype=torch.bool)
    keep[..., :128, :130], keep[..., 256:, 128:] = True, True
    entries, levels, lists = pack(keep.to(DEVICE), 12)
    assert_equal(levels, [[FULL, PARTIAL_BITS, EMPTY, EMPTY], [EMPTY] * 4, [EMPTY, FULL, FULL, PARTIAL_BITS]])
    assert_equal(entries[:, None] >> torch.arange(32, device=DEVICE) & 1, pad(keep, (0, 112)))
    assert lists == [(256, 128, [1, 0]), (128, 128, [0]), (400, 128, [3, 2, 1])]


def test_equal_words_make_a_tile_neither_full_nor_empty():
    _, levels, lists = pack((torch.arange(256, device=DEVICE) % 2 == 0).repeat(1, 1, 2, 1), 2)
    assert not {FULL, EMPTY} & set(levels.tolist()) and lists == [(256, 128, [1, 0])]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_head_of_a_key_bias_has_its_own_plane(dtype):
    bias = torch.randn(2, 1, 1, 384).to(dtype).repeat(1, 2, 1, 1)
    bias[0, 0, 0, 128:], bias[1, 1, 0, :256], bias[1, 1, 0, 5] = -10000, 1, math.nan
    entries, levels, lists = pack(bias.to(DEVICE).expand(2, 2, 50, 384), 12)
    partial = [PARTIAL_BIAS] * 3
    assert_equal(levels, [[PARTIAL_BIAS, -10000, -10000], partial, partial, [PARTIAL_BIAS, 1, PARTIAL_BIAS]])
    as_threads_hold_them = bias.view(12, 4, 4, 4, 2).transpose(2, 3)
    assert_equal(entries.view(12, 128)[levels.isnan()], as_threads_hold_them[levels.isnan().cpu()])
    assert not lists and MaskShape.of(bias) == (2, 2, 1)


def test_a_bias_is_listed_without_its_tiles_of_minus_infinity():
    bias = torch.zeros(1, 1, 2, 384, device=DEVICE)
    bias[..., 128:256] = -math.inf
    assert pack(bias, 3)[2] == [(384, 128, [2, 0])]


@pytest.mark.gpu
def test_a_list_too_long_for_its_room_has_wider_spans():
    keep = torch.zeros(1, 1, 2, 128 * 1025, dtype=torch.bool, device=DEVICE)
    keep[..., 128 * 7], keep[..., -1] = True, True
    assert pack(keep, 1025)[2] == [(128 * 1025, 256, [512, 3])]


def test_a_mask_that_broadcasts_over_keys_still_ends_with_them():
    assert_equal(pack(torch.ones(1, 1, 1, 1, dtype=torch.bool, device=DEVICE), 2, keys=200)[1], [FULL, PARTIAL_BITS])
