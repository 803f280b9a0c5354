"""Which weights dropout keeps. `attnproc/ops/attention/dropout.py` is the specification, and gives the reasons.

A tile is given by its first tokens, which are multiples of 16, and by offsets that are shaped to broadcast against it.
The compiler can then tell which of a thread's tokens share a hash, whichever way round the tile lies.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common.indexing import row_offsets
from attnproc_kernels.attention.problem import GENERATOR

_BLOCK_BITS, _MIXERS, _QUERY_STEP, _KEY_STEP = map(tl.constexpr, GENERATOR)
# Given a `where`, the compiler packs the answers into a word, selects after rounding, and so doubles the instructions.
_TEST = "{ .reg .pred kept; setp.gt.s32 kept, $1, $2; "
_ZERO = tl.constexpr(_TEST + "selp.f32 $0, $3, 0f00000000, kept; }")
_NEGATE = tl.constexpr(_TEST + ".reg .f32 less; neg.f32 less, $3; selp.f32 $0, $3, less, kept; }")


@triton.constexpr_function
def _jump(step, bit):
    """step^(2^bit), as an int32."""
    return (pow(step, 1 << bit, 2**32) ^ 2**31) - 2**31


@triton.jit
def _mix(x, MULTIPLIER: tl.constexpr):
    x *= MULTIPLIER
    return x ^ (x >> 16 & 0xFFFF)


@triton.jit
def _words(seed, counters, offsets, STEP: tl.constexpr):
    hashes = _mix(_mix(counters + seed.to(tl.int32), _MIXERS[0]) ^ (seed >> 32).to(tl.int32), _MIXERS[1]) | 1
    powers = 1
    for bit in tl.static_range(_BLOCK_BITS):
        powers *= tl.where(offsets >> bit & 1 != 0, _jump(STEP, bit), 1)
    return hashes * powers


@triton.jit
def apply(p, seed, tile, key, query_offsets, key_offsets, params, C: tl.constexpr, NEGATE: tl.constexpr = False):
    """Zero what is dropped, or NEGATE it. `seed` is the value, and `tile` the `WorkTile` of the queries."""
    m_block, n_block = tl.cast(tile.first, tl.int32) >> _BLOCK_BITS, tl.cast(key, tl.int32) >> _BLOCK_BITS
    m_block = row_offsets(tile.batch, tile.head, m_block, params).to(tl.int32)
    of_queries = _words(seed, m_block + (query_offsets >> _BLOCK_BITS), query_offsets, _QUERY_STEP)
    of_keys = _words(seed, ~(n_block + (key_offsets >> _BLOCK_BITS)), key_offsets, _KEY_STEP)
    draws, threshold = of_queries * of_keys, params.dropout.threshold
    if C.ptx:
        CODE: tl.constexpr = _NEGATE if NEGATE else _ZERO
        return tl.inline_asm_elementwise(CODE, "=f,r,r,f", [draws, threshold, p], tl.float32, True, 1)
    else:
        return tl.where(draws > threshold, p, -p if NEGATE else 0.0)


@triton.jit
def p_and_ds(signed_p, dp, less_delta, params):
    """(dropout(P) but for its scale, dS), from a P that is negated where it is dropped.

    In the sign the mask takes no registers, and so can be drawn while dP is still being made.
    """
    kept = tl.maximum(signed_p, 0.0, tl.PropagateNan.ALL)
    return kept, tl.fma(kept, dp * params.dropout.scale, tl.abs(signed_p) * less_delta)


@triton.jit
def scaled(factor, params, C: tl.constexpr):
    """The factor of a sum over kept weights. It comes last, so that a P of 1 is not rounded."""
    return factor * params.dropout.scale if C.dropout else factor


@triton.jit
def load_seed(seed):
    return () if seed is None else tl.load(seed)
