"""A wrong turn would hang the card, so the lists are checked here, where no kernel waits."""

import pytest
import torch
from torch.nn.functional import max_pool2d

from attnproc_kernels.attention.common import packing
from attnproc_kernels.attention.common.mask import MaskKind
from attnproc_kernels.attention.common.params import Inputs
from attnproc_kernels.attention.problem import Problem
from tests.reference import DEVICE, ON_GPU

STRIPS, TILES = (70, 40) if ON_GPU else (3, 4)


@pytest.mark.parametrize(
    ("by_query", "causal", "biased"), [(True, False, False), (True, True, True), (False, False, True)]
)
def test_a_tile_lists_the_strips_that_it_sees_and_waits_for_the_tile_before_it_there(by_query, causal, biased):
    queries, keys = 128 * STRIPS - 50, 128 * TILES - 30
    seen = torch.rand(1, 1, STRIPS if by_query else 1, TILES) < 0.6
    keep = torch.zeros(1, 1, queries if by_query else 1, keys, dtype=torch.bool)
    keep[..., 5 if by_query else 0 :: 128, 9::128] = seen
    assert torch.equal(max_pool2d(keep.float(), 128, ceil_mode=True).bool(), seen)
    mask = (torch.ones(keep.shape).where(keep, -torch.inf) if biased else keep).to(DEVICE)
    q, k = (torch.empty(1, tokens, 1, 8, device=DEVICE) for tokens in (queries, keys))
    kind = MaskKind.of(Problem.of(q, k, mask, causal, 1.0, True), packs=True, key_lists=True)
    _, lists = packing.bind(kind, Inputs(q, k, k, mask, 1.0))(mask)

    turns = dict.fromkeys(range(seen.shape[2]), 0)
    for tile, (count, *pairs) in enumerate(lists.tolist()):
        strips = [strip for strip in reversed(turns) if seen[0, 0, strip, tile] and (strip >= tile or not causal)]
        assert pairs[: 2 * count] == [number for strip in strips for number in (strip, turns[strip])]
        turns |= dict.fromkeys(strips, tile + 1)
