"""Causal calls: their band, the order of their tiles, and what transformers puts beside them."""

import pytest
import torch

from tests.ops.attention.hard_inputs.strains import on_strained_scores
from tests.ops.attention.hard_inputs.test_masks import regions, spelled
from tests.reference import (
    DEVICE,
    KERNELS,
    KEYS,
    ON_GPU,
    assert_rounds_to,
    check,
    in_half_precision,
    largest,
    on,
    on_every_backend,
    once_a_backend,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


@on_every_backend
@pytest.mark.parametrize(("queries", "keys"), [(KEYS, KEYS), (37, KEYS), (KEYS, 37), (1, KEYS)])
def test_causal_aligns_top_left(target, queries, keys):
    case = target.case(queries=queries, keys=keys, causal=True)
    results = check(case)
    assert_rounds_to(results["out"][:, 0], case.v[:, 0])
    assert not results["dv"][:, queries:].any()


@once_a_backend
@pytest.mark.parametrize("spelling", ["bool", "-inf"])
def test_causal_with_left_padding(target, spelling):
    keep = torch.arange(KEYS, device=DEVICE) >= 70
    out = check(target.case(mask=spelled(keep, spelling, target.dtype), causal=True))["out"]
    assert largest(out[:, :70]) == 0


@pytest.mark.gpu
@in_half_precision
@pytest.mark.parametrize("dim", [64, 128])
def test_causal_tiles_of_unequal_length_share_a_block(target, dim):
    """There are several tiles for each multiprocessor, so a persistent block's pipelines carry over between them."""
    case = target.case(2, 1300, 1100, heads=24, kv_heads=6, dim=dim, causal=True)
    case.k[:, 650] *= 60  # Some tiles are redone.
    check(case)


@pytest.mark.gpu
@once_a_backend
def test_causal_with_regions(target):
    check(target.case(2, 1000, 900, heads=2, mask=regions(1000, 900), causal=True))


@pytest.mark.gpu
@in_half_precision
@on_strained_scores
def test_causal_calls_with_strained_scores(target, strain):
    case = strain(target.case(queries=700, keys=700, heads=2, kv_heads=1, causal=True))
    check(case)
    check(case.but(grads=()))


@pytest.mark.gpu
@in_half_precision
def test_a_later_key_does_not_reach_an_earlier_query(target):
    """Not as a softmax's reference either, although it shares their tile."""
    case = target.case(queries=700, keys=700, causal=True)
    case.q[..., 0], case.k[..., 0], case.k[:, 333, :, 0] = 8, 0, 3000
    check(case)


@on(*KERNELS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(40, 40), (70, 35)] if ON_GPU else [(2, 1)])
def test_every_tile_is_computed_in_whatever_section_it_lies(target, heads, kv_heads):
    """On a GPU there are three sections of heads, the first of them smaller, and the last wave is ragged."""
    batch, tokens = (3, 1300) if ON_GPU else (2, 130)
    check(target.case(batch, tokens, tokens, heads, kv_heads=kv_heads, causal=True, grads=("q", "k", "v") * ON_GPU))


@pytest.mark.gpu
@in_half_precision
def test_a_prompt_in_a_static_cache(target):
    """The cache is longer than the prompt, holds heads before tokens, and its tail is left from an earlier prompt."""
    case = target.case(2, 300, 1024, heads=4, kv_heads=2, causal=True, grads=())
    case.k, case.v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (case.k, case.v))
    case.k[:, 300:], case.v[:, 300:] = 1000, 1000
    check(case.but(k=case.k[:, :300], v=case.v[:, :300]), check(case))


@pytest.mark.gpu
@on(*KERNELS)
def test_a_left_padded_batch_as_transformers_masks_it(target):
    token, padding = torch.arange(900, device=DEVICE), torch.tensor([0, 130, 899], device=DEVICE).view(3, 1, 1, 1)
    case = target.case(3, 900, 900, heads=24, kv_heads=6, mask=(token <= token[:, None]) & (token >= padding))
    out = check(case)["out"]
    assert not out[1, :130].any() and not out[2, :899].any()
