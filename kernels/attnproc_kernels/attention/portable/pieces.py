"""Some tokens of one head, as a tuple of one or two tiles that lie side by side along the channels.

A tile's sides are powers of two. Head dim 160 is therefore held as 128 + 32 channels, where one tile would take 256.
"""

import triton
import triton.language as tl

from attnproc_kernels.attention.common import panels
from attnproc_kernels.attention.common.indexing import load_tokens
from attnproc_kernels.runtime.interpreter import score_dot


@triton.jit
def zeros(TOKENS: tl.constexpr, WIDTHS: tl.constexpr):
    pieces = (tl.full([TOKENS, WIDTHS[0]], 0, tl.float32),)
    if WIDTHS[1]:
        pieces += (tl.full([TOKENS, WIDTHS[1]], 0, tl.float32),)
    return pieces


@triton.jit
def load(head, stride, tokens, length, DIM: tl.constexpr, WIDTHS: tl.constexpr, EDGE: tl.constexpr):
    pieces = (load_tokens(head, stride, tokens, length, DIM, WIDTHS[0], EDGE),)
    if WIDTHS[1]:
        pieces += (load_tokens(head + WIDTHS[0], stride, tokens, length, DIM - WIDTHS[0], WIDTHS[1], EDGE),)
    return pieces


@triton.jit
def count_blocks(DIM: tl.constexpr, C: tl.constexpr):
    """Of channels. A tile's blocks are neighbours in the grid, so all but one find what they share in the L2 cache."""
    return (DIM + C.channels - 1) // C.channels


@triton.jit
def load_channels(head, stride, tokens, length, channels, DIM: tl.constexpr):
    """One tile of any channels, for a kernel that takes a wide head a part at a time."""
    inside = (tokens[:, None] < length) & (channels[None, :] < DIM)
    return tl.load(head + tokens.to(tl.int64)[:, None] * stride + channels[None, :], inside, 0.0)


@triton.jit
def store(x, pieces, batch, head, heads, tokens, length, DIM: tl.constexpr):
    """Into a contiguous [batch, length, heads, DIM]."""
    starts = x + (((batch * length + tokens) * heads + head) * DIM)[:, None]
    for i in tl.static_range(len(pieces)):
        channels = i * pieces[0].shape[1] + tl.arange(0, pieces[i].shape[1])[None, :]
        tl.store(starts + channels, pieces[i].to(x.dtype.element_ty), (tokens[:, None] < length) & (channels < DIM))


@triton.jit
def times(pieces, factor):
    return [piece * factor for piece in pieces]


@triton.jit
def add_to(total, pieces, DIM: tl.constexpr):
    for i in tl.static_range(len(pieces)):
        channels = i * pieces[0].shape[1] + tl.arange(0, pieces[i].shape[1])[None, :]
        panels.add_to(total, pieces[i], tl.arange(0, pieces[i].shape[0])[:, None], channels, DIM)


@triton.jit
def _plus_half_an_ulp(x):
    """The bits of x, which round to TF32 once their last 13 are dropped."""
    return x.to(tl.int32, bitcast=True) + 0x1000


@triton.jit
def _split(x):
    """(x rounded to TF32, the rest)"""
    high = (_plus_half_an_ulp(x) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _three_tf32_products(left, right, C: tl.constexpr, TRANSPOSED: tl.constexpr):
    """As Triton's "tf32x3", but with the same bits either way round: one bit of a huge score is a large factor in P."""
    left_high, left_low = _split(left)
    right_high, right_low = _split(right)
    if TRANSPOSED:
        small = tl.dot(left_low, right_high, tl.dot(left_high, right_low, input_precision="tf32"), "tf32")
    else:
        small = tl.dot(left_high, right_low, tl.dot(left_low, right_high, input_precision="tf32"), "tf32")
    if C.mma_sync:
        # The same to the tensor cores, which drop those bits themselves. If two products took one part of `right`,
        # Triton 3.8 would send that part through shared memory a second time.
        right_high = _plus_half_an_ulp(right).to(tl.float32, bitcast=True)
    return tl.dot(left_high, right_high, small, "tf32")


@triton.jit
def dot(left, right, acc, C: tl.constexpr):
    """acc + left @ right. The tensor cores truncate as they add, so float32's long sums stay outside them."""
    if C.in_tf32:
        return acc + _three_tf32_products(left, right, C, False)
    else:
        return tl.dot(left, right, acc, "ieee")


@triton.jit
def dot_all(left, right, C: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """left @ right^T: every token of one with every token of the other. TRANSPOSED says that `left` has the keys."""
    if C.in_tf32:
        products = _three_tf32_products(left[0], tl.trans(right[0]), C, TRANSPOSED)
        if len(left) > 1:
            products += _three_tf32_products(left[1], tl.trans(right[1]), C, TRANSPOSED)
    else:
        products = score_dot(left[0], tl.trans(right[0]), input_precision="ieee")
        if len(left) > 1:
            products = score_dot(left[1], tl.trans(right[1]), products, input_precision="ieee")
    return products


@triton.jit
def accumulate(acc, left, pieces, C: tl.constexpr):
    """acc + left @ pieces"""
    left = left.to(pieces[0].dtype)
    added = (dot(left, pieces[0], acc[0], C),)
    if len(pieces) > 1:
        added += (dot(left, pieces[1], acc[1], C),)
    return added
