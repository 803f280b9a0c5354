"""How the work is dealt out so that the card stays full.

Under a causal mask main loops differ in length. A long one that starts last leaves the card idle, so the longest go
first. Sorted across all heads, though, the running tiles would share no keys in the L2 cache. So heads are taken in
sections, and each section is sorted by itself.

Where the tiles are too few, several programs split the main loop of each.
"""

import math

import triton
import triton.language as tl

from attnproc_kernels.attention.common.indexing import WorkTile, locate

# For each head of a group. That is four waves, and keys and values of 32 MB at head dim 128.
_TILES_A_SECTION = tl.constexpr(512)
# What it costs to start and end a program, and to add up the splits, in the tokens that take as long to stream.
_PROGRAM_COST, _COMBINING_COST = 96, 96


@triton.jit
def longest_first(index, heads, per_head, per_section):
    """(the head of the `index`th tile, how many of that head's are shorter)

    Every other section before the last goes the other way, so that lengths never jump. `snake` relies on that.
    """
    from_end = heads * per_head - 1 - index
    section, within = from_end // (per_section * per_head), from_end % (per_section * per_head)
    first_head = section * per_section
    its_heads = tl.minimum(per_section, heads - first_head)
    rank = within // its_heads
    return first_head + within % its_heads, tl.where(section % 2 == 0, rank, per_head - 1 - rank)


@triton.jit
def snake(item, items):
    """The tile for a persistent block's item, which is its own number plus whole waves.

    Every other wave before the last goes backward, so a block with a wave's longest tile gets the next one's shortest.
    Tickets would balance no better, and would make the bits depend on timing.
    """
    blocks, block = tl.num_programs(0), tl.program_id(0)
    waves_left = (items - 1 - (item - block)) // blocks
    return tl.where(waves_left % 2 == 0, item, item + (blocks - 1 - 2 * block))


@triton.jit
def tile_of_queries(index, params, C: tl.constexpr, INDEX_TYPE: tl.constexpr = tl.int64):
    """The `index`th tile of a forward pass. Where a mask lets it skip keys, later queries are taken to see more."""
    if C.mask.uneven:
        per_head, group = tl.cdiv(params.queries, C.tile_m), params.heads // params.kv_heads
        per_section = group * tl.cdiv(_TILES_A_SECTION.value, per_head)
        head, m_block = longest_first(index, params.batch * params.heads, per_head, per_section)
        return WorkTile((head // params.heads).to(INDEX_TYPE), (head % params.heads).to(INDEX_TYPE), m_block * C.tile_m)
    else:
        return locate(index, params.queries, params.heads, C.tile_m, INDEX_TYPE)


def count_splits(tiles: int, tokens: int, step: int, slots: int) -> int:
    """The number that ends soonest, where the card runs `slots` programs at once, and `tokens` stream past a tile."""

    def cost(splits: int) -> float:
        share = triton.cdiv(tokens, splits * step) * step
        waves = tiles * splits / slots
        return math.ceil(waves) * (share + _PROGRAM_COST) + (splits > 1) * (1 + waves) * _COMBINING_COST

    return min(range(1, 3 * slots // tiles + 1), key=cost) if tiles < slots else 1


@triton.jit
def share_of(split, steps, params):
    """(first, end) of one split's steps. There may be none."""
    share = tl.cdiv(steps, params.splits)
    return split * share, tl.minimum((split + 1) * share, steps)
